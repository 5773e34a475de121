"""An engine that is handed a prompt's KV cache."""

import pickle
import random

import pytest
import torch

from agentsched.core.errors import LlmError
from agentsched.llm.engine import Engine
from agentsched.llm.messages import Prompt


def prompt(length, max_tokens=8, **params):
    words = random.Random(length).choices(range(96), k=length)
    return Prompt([{"role": "user", "content": " ".join(f"w{w}" for w in words)}], max_tokens, params=params)


def test_sampling_and_penalties_see_the_same_prompt(llama, drain, prefiller):
    engine = Engine(llama, prefill_tokens=16)
    prompts = [prompt(30, temperature=1.5, seed=3), prompt(40, repetition_penalty=3.0), prompt(2), prompt(50)]
    caches = [pickle.loads(pickle.dumps(prefiller(engine).whole(each))) for each in prompts[:3]]
    assert drain(engine, prompts, gap=1, caches=caches) == drain(engine, prompts)


def test_the_engine_reads_the_cache_and_does_not_recompute_it(llama, drain, prefiller):
    engine = Engine(llama)
    cache = prefiller(engine).whole(prompt(30))
    for _, values in cache.layers:
        values[:] = 0
    assert drain(engine, [prompt(30)], caches=[cache]) != drain(engine, [prompt(30)])


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_a_cache_travels_in_the_type_of_the_engine(llama, prefiller, dtype):
    engine = Engine(llama)
    exact, rounded = (prefiller(engine, dtype=name).whole(prompt(30)) for name in ("float32", dtype))
    assert 2 * rounded.layers[0][0].nbytes == exact.layers[0][0].nbytes
    assert torch.equal(rounded.tensors()[1][1], exact.tensors()[1][1].to(getattr(torch, dtype)))


def first_steps(engine):
    """The step at which each completion got its first token."""
    firsts, count = {}, 0
    while engine.busy:
        count += 1
        firsts = {entry.id: count for entry in engine.step().progress if entry.tokens} | firsts
    return firsts


@pytest.mark.parametrize(("kv_tokens", "passes"), [(400, True), (110, False)])
def test_it_passes_the_queue_unless_that_takes_the_room_of_the_first(llama, prefiller, kv_tokens, passes):
    engine = Engine(llama, prefill_tokens=16, kv_tokens=kv_tokens)
    engine.add(0, prompt(90))
    engine.add(1, prompt(20), prefiller(engine).whole(prompt(20)))
    firsts = first_steps(engine)
    assert firsts[1] == 2 if passes else firsts[1] > firsts[0]


def test_an_abort_drops_a_cache_that_waits(llama, prefiller):
    engine = Engine(llama, max_seqs=1)
    for id in range(2):
        engine.add(id, prompt(20), prefiller(engine).whole(prompt(20)))
    engine.step()
    engine.abort(1)
    assert list(first_steps(engine)) == [0] and engine.kv_used == 0


def test_a_cache_of_another_model_is_refused(llama, tiny, prefiller):
    cache = prefiller(Engine(tiny(num_key_value_heads=4))).whole(prompt(20))
    with pytest.raises(LlmError, match="another shape"):
        Engine(llama).add(0, prompt(20), cache)

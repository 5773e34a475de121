"""A prefill in one process and its decode in another, behind the scheduler."""

import asyncio
import random

import psutil
import pytest

import agentsched as ags
from agentsched.host.processes.trees import mentions

pytestmark = pytest.mark.usefixtures("cluster")


def words(count, seed=0):
    rng = random.Random(seed)
    return " ".join(f"w{rng.randrange(1, 96)}" for _ in range(count))


async def asks(text):
    return await ags.generate(text, max_tokens=6)


async def gives_up(text):
    call = asyncio.create_task(asks(text))
    await asyncio.sleep(0)
    call.cancel()
    await asyncio.wait([call])


async def loses_the_cache(text):
    from agentsched.runtime.embedded_backend import LocalLlm

    complete = LocalLlm.complete

    async def too_late(*arguments):
        (worker,) = (each for each in psutil.Process().children(True) if mentions(each, "ray::_Prefiller"))
        worker.kill()
        await asyncio.sleep(1)
        return await complete(*arguments)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(LocalLlm, "complete", too_late)
        return await asks(text)


async def misspells(text):
    return await ags.generate(text, temprature=1)


async def sends_two(text):
    return await asyncio.gather(asks(text), asks(text))


STEPS = [
    (asks, words(700)),
    (asks, words(1)),
    (gives_up, words(2000)),
    (misspells, words(5)),
    (asks, words(3500)),
    (sends_two, words(2500)),
    (loses_the_cache, words(700)),
]


@pytest.fixture(scope="module")
def folder(tiny):
    return tiny(max_position_embeddings=4096)


@pytest.fixture(scope="module")
def result(folder):
    from agentsched.features.prefill.runtime import prefill_hook

    with pytest.MonkeyPatch.context() as patch:
        # Room for 3,000 tokens of this model.
        share = 3000 * 1024 / prefill_hook.state.store_bytes()
        patch.setattr(prefill_hook, "_STORE_SHARE", share)
        options = {"model": str(folder), "prefill": "cpu", "prefill_cap": 1, "prefill_threads": 1}
        return ags.run(lambda step: step[0](step[1]), STEPS, concurrency=1, policy="per-core", **options)


def spans_of(result, request):
    return [span for span in result.spans if span.request == request]


def test_the_tokens_are_those_of_a_plain_run(result, folder, drain):
    from agentsched.llm.engine import Engine
    from agentsched.llm.messages import Prompt

    prompts = [Prompt([{"role": "user", "content": text}], 6) for _, text in STEPS]
    plain = [reply.text for reply in drain(Engine(folder), prompts)]
    assert len(set(plain)) > 4
    assert result.outputs == [*plain[:2], None, None, plain[4], [plain[5]] * 2, *plain[6:]]


def test_one_prefill_span_runs_from_the_call_to_the_first_token(result):
    prefill, decode = spans_of(result, 0)
    assert (prefill.kind, prefill.name, prefill.threads) == ("prefill", "cpu-prefill", 1)
    assert (prefill.input_tokens, decode.output_tokens, decode.after) == (700, 6, (prefill.id,))
    assert (
        result.requests[0].admitted_s <= prefill.ready_s <= prefill.start_s < prefill.end_s == decode.start_s
    )
    assert prefill.cpu_s > 0 and result.requests[0].marks == ("cpu-prefill", "truncated")


def test_a_job_waits_for_its_turn_in_the_scheduler(result):
    first, second = (span for span in spans_of(result, 5) if span.kind == "prefill")
    assert second.ready_s < second.start_s and second.start_s - first.start_s > first.cpu_s / 2


def test_a_cancelled_job_stops_early_and_leaves_a_span(result):
    (span,) = spans_of(result, 2)
    assert (span.kind, span.name, span.status) == ("prefill", "cpu-prefill", "cancelled")
    assert spans_of(result, 3)[0].start_s >= span.end_s and not result.requests[2].marks


def test_a_bad_prompt_gets_the_engines_own_error(result):
    assert "LlmError" in result.requests[3].error and "temprature" in result.requests[3].error


def test_the_engine_does_what_the_cpu_cannot(result):
    assert "cpu-prefill" not in result.requests[4].marks
    assert [span.name for request in (4, 6) for span in spans_of(result, request)] == ["llm"] * 4
    notes = " ".join(result.summary["notes"])
    assert "over the 3 MB" in notes and "lost with its worker" in notes and "Workers limited" not in notes
    assert result.summary["prefill"]["left_to_engine"] == 3


def test_a_replay_has_one_llm_call_for_each(result):
    replayed = ags.simulate(result)
    assert [span.input_tokens for span in spans_of(replayed, 0)] == [700, 700]

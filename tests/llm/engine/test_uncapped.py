"""Calls with no `max_tokens`. The tiny models have no end token, so they write until they are cut."""

import asyncio

import openai
import pytest

import agentsched as ags
from agentsched import transport
from agentsched.llm.engine import Engine
from agentsched.llm.messages import Prompt


@pytest.fixture(scope="module")
def folder(tiny):
    return tiny(max_position_embeddings=600)


def turns(text):
    return [{"role": "user", "content": text}]


def test_replies_fill_the_context_side_by_side_and_are_marked(folder, cluster):
    client = openai.AsyncOpenAI(http_client=transport.async_client(), api_key="unused")
    writers = []

    async def write(text):
        reply = await ags.chat(turns(text), on_text=lambda _: writers.append(text))
        return reply.finish_reason, reply.input_tokens + reply.output_tokens, reply.model

    async def agent(_):
        stream = await client.chat.completions.create(
            model="small", messages=turns("w1"), max_tokens=2, stream=True, user="ann"
        )
        return {chunk.model async for chunk in stream}, await asyncio.gather(write("w2 w3"), write("w4"))

    result = ags.run(agent, [None], model=str(folder), kv_tokens=700)
    assert result.outputs == [({str(folder)}, [("length", 600, str(folder))] * 2)]
    assert len(set(writers[:200])) == 2
    assert result.summary["marks"] == {"truncated": 1}


@pytest.mark.parametrize("options", [{}, {"prefix_cache": False}, {"kv": "ttl"}])
def test_growth_and_preemption_change_no_token(llama, monkeypatch, options):
    monkeypatch.setattr("agentsched.llm.engine.continuous_batching.RESERVE_TOKENS", 16)
    texts = ["w5 w6 w7", "w8", "w9 w10"]

    def replies(engine, caps):
        begun, ended = [], {}
        for id, (text, cap) in enumerate(zip(texts, caps, strict=True)):
            engine.add(id, Prompt(turns(text), cap), program=id)
        while engine.busy:
            step = engine.step()
            assert step.progress and engine.kv_used <= engine.info.kv_tokens
            begun += [each.id for each in step.begun]
            ended |= {each.id: each.reply for each in step.progress if each.reply}
        assert (sorted(begun), engine.kv_used) == ([0, 1, 2], 0)
        return ended

    crowded = replies(Engine(llama, device="cpu", kv_tokens=80, prefill_tokens=16, **options), [None] * 3)
    assert crowded == replies(Engine(llama, device="cpu"), [77, 79, 78])

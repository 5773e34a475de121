"""The embedded engine behind the scheduler, with the default model."""

import asyncio

import psutil
import pytest

import agentsched as ags
from agentsched.host.processes.trees import kill_all, mentions

pytestmark = pytest.mark.usefixtures("cluster")
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


async def streams(_):
    pieces = []
    reply = await ags.chat(QUESTION, max_tokens=12, on_text=pieces.append)
    return reply, pieces


async def gives_up(_):
    began = asyncio.Event()
    call = asyncio.create_task(
        ags.chat(QUESTION, max_tokens=2000, ignore_eos=True, on_text=lambda _: began.set())
    )
    await began.wait()
    call.cancel()


def kill_the_engine():
    engines = [each for each in psutil.Process().children(True) if mentions(each, "ray::EngineProcess")]
    kill_all(engines)
    return engines


async def loses_the_engine(_):
    return await ags.chat(QUESTION, max_tokens=50, ignore_eos=True, on_text=lambda _: kill_the_engine())


async def finds_it_dead(_):
    assert kill_the_engine()
    return await streams(None)


async def misspells(_):
    return await ags.generate("Hello", temprature=1)


@pytest.fixture(scope="module")
def result():
    steps = [streams, gives_up, misspells, loses_the_engine, streams, finds_it_dead]
    return ags.run(lambda step: step(None), steps, concurrency=1, policy=ags.Comb(b_cap=1), llm="local")


def test_a_reply_streams_and_leaves_a_prefill_and_a_decode_span(result):
    reply, pieces = result.outputs[0]
    assert "Paris" in reply.text and len(pieces) > 1 and "".join(pieces) == reply.text
    prefill, decode = (span for span in result.spans if span.request == 0)
    assert (prefill.kind, decode.kind, decode.after) == ("prefill", "decode", (prefill.id,))
    assert (prefill.input_tokens, decode.output_tokens) == (reply.input_tokens, reply.output_tokens)
    assert prefill.end_s == decode.start_s and prefill.cpu_s > 0


def test_a_cancelled_call_stops_before_its_slot_is_reused(result):
    decode = [span for span in result.spans if span.request == 1][-1]
    assert decode.status == "cancelled" and decode.output_tokens < 10
    assert result.requests[2].admitted_s >= decode.end_s


def test_a_refused_prompt_fails_only_its_request(result):
    assert "LlmError" in result.requests[2].error and "temprature" in result.requests[2].error


def test_an_engine_that_dies_is_replaced(result):
    assert "its process died" in result.requests[3].error
    assert result.outputs[4] == result.outputs[0]


def test_an_engine_that_died_while_idle_costs_no_request(result):
    assert result.outputs[5] == result.outputs[0]

import asyncio
import copy
import json

import pytest

import agentsched as ags
from agentsched.workloads.tool_loop import Action, LoopCall, ToolLoop

DONE = ags.Reply("Done.", "stop", 1, 1)


async def shout(text):
    if not text:
        raise ValueError("nothing to shout")
    return text.upper()


def loop_of(run=shout, **options):
    return ToolLoop(system="Be loud.", actions=[Action("shout", "Shout.", {"text": "what"}, run)], **options)


def calling(*calls):
    return ags.Reply("", "tool_calls", 1, 1, tuple(ags.ToolCall(f"id{i}", *c) for i, c in enumerate(calls)))


@pytest.fixture
def model(monkeypatch):
    """Stands in for the LLM with the given replies, and returns the list of what it was asked."""

    def install(*replies):
        asked = []

        async def chat(messages, **options):
            asked.append({"messages": copy.deepcopy(messages), **options})
            return replies[len(asked) - 1]

        monkeypatch.setattr(ags, "chat", chat)
        return asked

    return install


def test_the_models_calls_run_in_parallel_and_their_results_go_back(model):
    barrier = asyncio.Barrier(2)

    async def together(text):
        await asyncio.wait_for(barrier.wait(), 5)
        return {"said": text}

    reply = calling(("shout", '{"text": "a"}'), ("shout", '{"text": "b"}'))
    asked = model(reply, DONE)
    transcript = asyncio.run(loop_of(together).run("Go."))
    assert (transcript.answer, transcript.scripted) == ("Done.", False)
    assert asked[0]["tools"][0]["function"]["parameters"]["required"] == ["text"]
    assert asked[1]["messages"][2:] == [
        reply.message,
        {"role": "tool", "tool_call_id": "id0", "content": '{"said": "a"}'},
        {"role": "tool", "tool_call_id": "id1", "content": '{"said": "b"}'},
    ]


@pytest.mark.parametrize(
    ("call", "reason"),
    [
        (("whisper", "{}"), "no tool 'whisper'; the tools are shout"),
        (("shout", '{"text": '), "not a JSON object"),
        (("shout", "[1]"), "not a JSON object"),
        (("shout", '{"words": "a"}'), "exactly these strings: text"),
        (("shout", '{"text": 1}'), "exactly these strings: text"),
        (("shout", '{"text": ""}'), "nothing to shout"),
    ],
)
def test_a_mistake_goes_back_to_the_model_and_spares_the_other_call(model, call, reason):
    asked = model(calling(call, ("shout", '{"text": "a"}')), DONE)
    bad, good = asyncio.run(loop_of().run("Go.")).as_dict()["calls"]
    assert reason in bad["error"]
    assert good == {"tool": "shout", "arguments": {"text": "a"}, "result": "A"}
    turn, told, _ = asked[1]["messages"][2:]
    assert told["content"] == f"Error: {bad['error']}"
    assert isinstance(json.loads(turn["tool_calls"][0]["function"]["arguments"]), dict)


def test_a_model_that_never_answers_fails_at_the_turn_limit(model):
    asked = model(*[calling(("shout", '{"text": "a"}'))] * 9)
    with pytest.raises(ags.LlmError, match="after 3 turns"):
        asyncio.run(loop_of(max_turns=3).run("Go."))
    assert len(asked) == 3


def test_a_script_replaces_the_models_calls_but_not_its_turns(model):
    asked = model(calling(("shout", '{"text": "mine"}')), DONE, DONE)
    script = [[LoopCall("shout", {"text": "a"})], [LoopCall("shout", {"text": "b" * 400})]]
    transcript = asyncio.run(loop_of(answer_tokens=9).run("Go.", script))
    assert [outcome.result for outcome in transcript.outcomes] == ["A", "B" * 400]
    assert (transcript.answer, transcript.scripted) == ("Done.", True)
    assert [(len(call["messages"]), call["max_tokens"]) for call in asked] == [(2, 5), (4, 105), (6, 9)]
    assert asked[1]["messages"][-1]["content"] == "A"


def test_an_error_in_a_script_fails_the_request_and_stops_the_other_call(model):
    stopped = []

    async def slow_or_bad(text):
        try:
            return await (asyncio.sleep(60) if text else shout(text))
        except asyncio.CancelledError:
            stopped.append(text)
            raise

    async def main():
        script = [[LoopCall("shout", {"text": "slow"}), LoopCall("shout", {"text": ""})]]
        with pytest.raises(ValueError, match="nothing to shout"):
            await loop_of(slow_or_bad).run("Go.", script)
        assert stopped == ["slow"]

    model(DONE)
    asyncio.run(main())

"""Calls that run as one, in real Ray workers."""

import asyncio
import os
import time

import pytest

import agentsched as ags
from agentsched.llm.messages import Prompt
from agentsched.policies.per_core import OnePerCore
from agentsched.profiling.measure import Together

real = pytest.mark.usefixtures("cluster")


@ags.tool
def hold(seconds):
    time.sleep(seconds)


async def queued(*calls):
    """Calls that are made at one instant are seen together, even if a core is idle."""
    return await asyncio.gather(*calls, return_exceptions=True)


def sizes(result, name):
    return [(span.together, span.status) for span in result.spans if span.name == name]


@real
@pytest.mark.parametrize("releases_gil", [False, True])
def test_waiting_calls_run_as_one_and_a_lone_call_does_not(releases_gil):
    def one(base, x, scale=1, *, unit="m"):
        return f"one {base + x * scale}{unit}"

    async def many(base, xs, scales, *, unit):
        start_s = time.thread_time()
        while time.thread_time() - start_s < 0.09:
            pass
        return ["many" + one(base, x, s, unit=u)[3:] for x, s, u in zip(xs, scales, unit, strict=True)]

    tool = ags.tool(
        one, setup=lambda: 100, idempotent=True, releases_gil=releases_gil, batch=many, max_batch=3
    )

    async def agent(_):
        return await queued(tool(1), tool(2, 10), tool(unit="s", x=3), tool(4))

    result = ags.run(agent, [0], policy=Together())
    assert result.outputs == [["many 101m", "many 120m", "many 103s", "one 104m"]]
    assert sizes(result, "one") == [(3, "completed")] * 3 + [(1, "completed")]
    batch = [span for span in result.spans if span.together == 3]
    assert len({(span.start_s, span.end_s, span.cpu_s) for span in batch}) == 1
    assert 0.09 <= 3 * batch[0].cpu_s <= batch[0].end_s - batch[0].start_s


def misbehave(word):
    if word == "raise":
        raise KeyError(word)
    if word == "crash":
        os._exit(1)
    if word == "hang":
        time.sleep(60)
    return (lambda: (yield))() if word == "unpicklable" else word


@real
@pytest.mark.parametrize(
    ("word", "error", "releases_gil"),
    [
        ("raise", KeyError, False),
        ("unpicklable", ags.ToolError, False),
        ("hang", ags.ToolError, False),
        ("crash", ags.ToolError, True),
    ],
)
def test_only_the_guilty_call_of_a_batch_fails(word, error, releases_gil, caplog):
    tool = ags.tool(
        misbehave,
        idempotent=True,
        releases_gil=releases_gil,
        timeout_s=0.5 if word == "hang" else None,
        batch=lambda words: [misbehave(each) for each in words],
    )

    async def agent(_):
        return [answer if type(answer) is str else type(answer) for answer in await queued(*calls())]

    def calls():
        return map(tool, ["a", "b", word])

    result = ags.run(agent, [0], policy=Together())
    assert result.outputs == [["a", "b", error]]
    assert sizes(result, "misbehave")[:3] == [(3, "failed")] * 3
    assert {together for together, _ in sizes(result, "misbehave")[3:]} == {1}
    assert caplog.text.count("A batch of misbehave failed") == 1


@real
def test_a_wrong_answer_from_a_batch_reaches_no_call():
    wrong = {"short": ["x"], "long": ["x"] * 3, "keys": {"a": 1, "b": 2}, "text": "ab", "none": None}
    tool = ags.tool(lambda word: word, name="t", idempotent=True, batch=lambda words: wrong[words[0]])

    async def agent(_):
        answers = [await queued(tool(word), tool(word)) for word in wrong]
        return answers, [type(answer) for answer in await queued(tool("fine"), tool(wrong=1))]

    result = ags.run(agent, [0], policy=Together())
    assert result.outputs == [([[word, word] for word in wrong], [str, TypeError])]
    assert sizes(result, "t").count((2, "failed")) == 12


@real
def test_a_batch_stops_only_when_none_of_its_calls_is_wanted():
    def many(seconds):
        time.sleep(max(seconds))
        return seconds

    tool = ags.tool(lambda seconds: None, name="t", idempotent=True, batch=many)

    async def batch_of_two(seconds):
        held, *tasks = map(asyncio.ensure_future, [hold(0), tool(seconds), tool(seconds)])
        await held
        return tasks

    async def agent(_):
        await tool(0)
        leader, batched_call = await batch_of_two(1.3)  # longer than an unwanted call may run on
        leader.cancel()
        survivor = await batched_call
        for task in await batch_of_two(60):
            task.cancel()
        await hold(0)
        return survivor

    result = ags.run(agent, [0], policy=Together())
    assert result.outputs == [1.3]
    assert sizes(result, "t")[1:] == [(2, "cancelled"), (2, "completed"), (2, "cancelled"), (2, "cancelled")]
    *_, stopped, last = result.spans
    assert stopped.end_s - stopped.start_s < 30
    assert last.name == "hold" and last.start_s >= stopped.end_s


@real
def test_an_llm_call_tells_the_policy_about_how_long_its_prompt_is(monkeypatch):
    tokens, add = [], OnePerCore.add
    monkeypatch.setattr(OnePerCore, "add", lambda self, call: tokens.append(call.tokens) or add(self, call))
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64," + "A" * 100_000}}

    async def agent(_):
        await ags.generate("word" * 500, max_tokens=1)

    ags.run(agent, [0], policy="per-core", llm="emulated")
    assert tokens == [pytest.approx(500, abs=10)]
    assert Prompt([{"role": "user", "content": [image]}], 1).rough_tokens() == pytest.approx(1000, abs=20)


def plain(x, *, k=1):
    return x


@pytest.mark.parametrize(
    ("function", "options", "message"),
    [
        (plain, {"batch": plain, "idempotent": False}, "only with idempotent=True"),
        (plain, {"max_batch": 4}, "no effect without batch="),
        (plain, {"batch": plain, "max_batch": 1}, "max_batch of plain must be a whole number of at least 2"),
        (plain, {"batch": True}, "must be functions"),
        (plain, {"batch": hold}, "must be a plain function"),
        (plain, {"batch": lambda xs: xs}, r"must take the same parameters \(x, k\)"),
        (lambda *xs: xs, {"batch": plain}, r"no \*args"),
        (lambda state: 1, {"batch": plain, "setup": dict}, "only if it has a parameter"),
    ],
)
def test_a_batch_form_that_cannot_work_is_refused(function, options, message):
    with pytest.raises(ags.InputError, match=message):
        ags.tool(function, **{"idempotent": True} | options)

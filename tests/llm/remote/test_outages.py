"""A server's faults under the scheduler."""

import asyncio
import time

import pytest
from aiohttp import web

import agentsched as ags


async def test_each_fault_returns_its_slot_and_a_restart_costs_only_the_stream_that_it_cut(bench, cluster):
    never = asyncio.Event()
    stub = await bench.stub(
        web.Response(status=503, headers={"Retry-After": "0.01"}),
        ["after a 503"],
        ["a", b'data: {"error": {"message": "out of memory"}}\n\n'],
        ["a", never],
        ["cut by the restart", never],
    )
    pieces = []

    async def agent(_):
        return await ags.generate("Hi", on_text=pieces.append)

    async with ags.Runtime(ags.Comb(b_cap=1), llm=stub.url, llm_timeout_s=1.5) as runtime:
        outcomes = asyncio.gather(*(runtime.submit(agent, n) for n in range(6)), return_exceptions=True)
        await bench.until(lambda: "cut by the restart" in pieces)
        await stub.stop()
        await asyncio.sleep(0.3)
        await stub.start()
        retried, inside_200, stalled, cut, *later = await outcomes
        stats = runtime.stats()
    assert retried == "after a 503" and later == ["ok", "ok"]
    for error, cause in ((inside_200, "out of memory"), (stalled, "sent no token"), (cut, "cut the")):
        assert isinstance(error, ags.LlmError) and cause in str(error)
    assert stats["counts"] == {"offered": 6, "completed": 3, "failed": 3, "rejected": 0, "cancelled": 0}
    assert (stats["waiting"], stats["in_service"], stub.active) == (0, 0, 0)


def failing(status):
    return lambda request: web.json_response({"error": {"message": "engine died"}}, status=status)


async def replies(count, **options):
    async with ags.Runtime("fcfs", **options) as runtime:
        hello = [{"role": "user", "content": "Hi"}]
        return await asyncio.gather(*(runtime.submit(ags.chat, hello) for _ in range(count)))


async def test_what_the_official_client_retries_is_retried(bench, cluster):
    stub = await bench.stub(*map(failing, (408, 409, 429, 500, 501, 529)))
    assert [reply.text for reply in await replies(6, llm=stub.url)] == ["ok"] * 6


async def test_a_replica_that_answers_500_rests(bench, cluster):
    bad, good = await bench.stub(usual=failing(500)), await bench.stub(usual=[0.01, "ok"])
    result = await asyncio.to_thread(
        ags.run, ags.generate, ["Hi"] * 40, llm=f"{bad.url},{good.url}", concurrency=4
    )
    assert result.outputs == ["ok"] * 40 and len(bad.bodies) < 20


@pytest.mark.parametrize("retries", [0, 7])
async def test_the_fallback_serves_while_the_first_answers_500(bench, cluster, retries):
    bad, good = await bench.stub(usual=failing(500)), await bench.stub()
    answered = await replies(8, llm=bad.url, fallback_llm=good.url, llm_retries=retries)
    assert [(reply.text, reply.fallback) for reply in answered] == [("ok", True)] * 8
    records = []
    async with ags.Runtime(llm=bad.url, fallback_llm=good.url, llm_retries=retries) as runtime:
        assert await runtime.submit(ags.generate, "Hi", on_end=records.append) == "ok"
        assert runtime.stats()["marks"] == {"fallback": 1}
    assert [record.marks for record in records] == [("fallback",)]


async def test_a_request_that_fails_everywhere_fails_alone(bench, cluster):
    def allergic(request):
        return failing(500)(request) if "poison" in str(request.fields) else ["ok"]

    one, two, fallback = [await bench.stub(usual=allergic) for _ in range(3)]
    options = {"llm": f"{one.url},{two.url}", "fallback_llm": fallback.url, "llm_retries": 1}
    async with ags.Runtime("fcfs", **options) as runtime:
        with pytest.raises(ags.LlmError, match="500: engine died"):
            await runtime.submit(ags.generate, "poison")
        for stub in (one, two, fallback):
            assert 1 <= len(stub.bodies) <= 2
            stub.bodies.clear()
        await asyncio.gather(*(runtime.submit(ags.generate, "Hi") for _ in range(8)))
    assert one.bodies and two.bodies and not fallback.bodies


async def test_an_agent_that_blocks_the_loop_is_no_fault_of_the_server(bench, cluster):
    first, second = await bench.stub([0.1, "a", 0.1, "b"]), await bench.stub(usual=["fallback"])

    async def agent(_):
        call = asyncio.ensure_future(ags.generate("Hi", on_text=lambda text: time.sleep(0.7 * (text == "a"))))
        await bench.until(lambda: first.active)
        time.sleep(0.7)
        return await call, await ags.generate("Hi")

    options = {"llm_timeout_s": 0.6, "fallback_llm": second.url, "fallback_after_s": 0.6}
    async with ags.Runtime(llm=first.url, **options) as runtime:
        assert await runtime.submit(agent, None) == ("ab", "ok")

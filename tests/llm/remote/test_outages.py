"""A server's faults under the scheduler, with one slot: if a fault kept it, nothing would follow."""

import asyncio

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

import asyncio

import pytest
from aiohttp import web

from agentsched.core.errors import InputError, LlmError
from agentsched.gpu.server import Server
from agentsched.llm.backend import CallMeter
from agentsched.llm.emulated import EmulatedLlm
from agentsched.llm.messages import Prompt
from agentsched.llm.remote.fallback import FallbackLlm


async def join(bench, first, second, **rule):
    backend = FallbackLlm(bench.client(first), bench.client(second, retries=2), **rule)
    backend.begin(None)
    await backend.open()
    return backend


async def test_a_queue_diverts_calls_and_they_come_back(bench):
    gate = asyncio.Event()
    first, second = await bench.stub([gate, "late"]), await bench.stub(usual=["small"])
    backend = await join(bench, first, second, after_s=0.3, probe_s=0.3)
    queued = asyncio.create_task(bench.call(backend))
    await asyncio.sleep(0.35)
    diverted = await bench.call(backend)
    assert (diverted.reply.text, diverted.meter.marks) == ("small", ("fallback",))
    assert diverted.meter.node == second.name
    gate.set()
    assert (await queued).meter.marks == ()
    await asyncio.sleep(0.3)
    assert [(await bench.call(backend)).reply.text for _ in range(3)] == ["ok"] * 3
    assert "The fallback took 1 of 5 LLM calls" in backend.notes()[0]


async def test_long_reasoning_is_no_queue(bench):
    first, second = await bench.stub([{"reasoning": "hm"}, 60.0]), await bench.stub()
    backend = await join(bench, first, second, after_s=0.3)
    thinking = asyncio.create_task(bench.call(backend))
    await asyncio.sleep(0.4)
    assert (await bench.call(backend)).meter.marks == ()
    thinking.cancel()


async def test_a_long_reply_of_the_emulated_gpu_is_no_queue(bench):
    first = EmulatedLlm(Server.of(None, None).profile)
    backend = FallbackLlm(first, bench.client(await bench.stub()), after_s=0.5)
    prompt = Prompt([{"role": "user", "content": "Hi"}], 4000)
    writing = asyncio.create_task(backend.complete(prompt, lambda text: None, CallMeter()))
    await asyncio.sleep(0.6)
    assert (await bench.call(backend)).meter.marks == () and not writing.done()
    writing.cancel()


async def test_with_the_first_down_the_cap_holds_and_every_call_is_served(bench):
    first, second = await bench.stub(), await bench.stub(usual=[0.02, "small"])
    backend = await join(bench, first, second, cap=3, probe_s=0.05)
    await first.stop()
    done = await asyncio.gather(*(bench.call(backend) for _ in range(30)))
    assert {(each.reply.text, each.meter.marks) for each in done} == {("small", ("fallback",))}
    assert second.most_active == 3
    assert "took 30 of 30" in " ".join(backend.notes())


async def test_waiting_calls_can_be_cancelled_and_move_to_a_first_that_comes_up(bench):
    first, second = await bench.stub(up=False), await bench.stub([60.0])
    backend = await join(bench, first, second, cap=1, probe_s=0.2)
    holder, quitter, *waiters = (asyncio.create_task(bench.call(backend)) for _ in range(5))
    await bench.until(lambda: second.active)
    quitter.cancel()
    await first.start()
    assert [done.meter.node for done in await asyncio.gather(*waiters)] == [first.name] * 3
    holder.cancel()
    await bench.until(lambda: not second.active)
    await first.stop()
    assert (await bench.call(backend)).meter.node == second.name, "the slot was returned"


async def test_a_bad_call_is_not_the_server_being_down(bench):
    first, second = await bench.stub(web.Response(status=400, text="too long")), await bench.stub()
    backend = await join(bench, first, second)
    with pytest.raises(LlmError, match="too long"):
        await bench.call(backend)
    assert (await bench.call(backend)).meter.node == first.name and not second.bodies


async def test_a_dead_fallback_fails_no_call_while_the_first_is_only_slow(bench):
    first, second = await bench.stub([0.1, "late"]), await bench.stub()
    backend = await join(bench, first, second, after_s=0.05)
    await bench.call(backend)
    await second.stop()
    done = await bench.call(backend)
    assert (done.meter.node, done.meter.marks, done.waits_s) == (first.name, (), [0])
    await first.stop()
    with pytest.raises(LlmError, match="cannot be reached"):
        await bench.call(backend)


async def test_open_needs_the_fallback_but_not_the_first(bench):
    locked, down, up = await bench.stub(key="other"), await bench.stub(up=False), await bench.stub()
    backend = await join(bench, locked, up)
    assert (await bench.call(backend)).meter.node == up.name
    assert "pass --api-key-env NAME" in backend.notes()[0]
    with pytest.raises(InputError, match=r"^the fallback cannot serve: .* refused"):
        await join(bench, up, down)
    with pytest.raises(InputError, match=r"no key.*; and the fallback cannot serve"):
        await join(bench, locked, down)

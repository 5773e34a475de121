import asyncio

import pytest
from aiohttp import web

import agentsched as ags

pytestmark = pytest.mark.usefixtures("cluster")


async def test_one_sample_widens_the_window_of_auto_once(bench):
    gates, polls = [asyncio.Event() for _ in range(9)], []

    def metrics(request):
        polls.append(request)
        return web.Response(text="vllm:num_requests_waiting 0\n")

    stub = await bench.stub(*([gate, "ok"] for gate in gates), usual=[60.0], metrics=metrics)

    async def agent(_):
        await asyncio.gather(*(ags.generate("Hi") for _ in range(2000)))

    async with ags.Runtime(llm=stub.url) as runtime:
        request = asyncio.ensure_future(runtime.submit(agent, None))
        await bench.until(lambda: stub.active >= 256)
        for gate in gates:
            sent = len(stub.bodies)
            gate.set()
            await bench.until(lambda sent=sent: len(stub.bodies) > sent)
        await asyncio.sleep(0.3)
        assert stub.most_active <= 256 * 1.25 ** (len(polls) - 1)
        request.cancel()


async def test_polling_outlives_bad_answers_and_counts_a_queue_once(bench):
    queue = [f'sglang:num_queue_reqs{{priority="{name}"}} {n}.0' for name, n in (("", 7), (0, 4), (1, 3))]
    answers = [web.Response(text="sglang:num_queue_reqs 0"), web.Response(status=404), web.Response(text="")]
    gate = asyncio.Event()

    def metrics(request):
        if answers:
            return answers.pop(0)
        asyncio.get_running_loop().call_later(1.0, gate.set)
        return web.Response(text="\n".join(queue))

    stub = await bench.stub([gate, "ok"], metrics=metrics)
    result = await asyncio.to_thread(ags.run, ags.generate, ["Hi"], llm=stub.url, llm_timeout_s=20)
    assert f"At most, {stub.name} reported 7 calls waiting." in result.summary["notes"]


async def test_auto_sees_the_first_servers_load_when_there_is_a_fallback(bench):
    size = 'vllm:cache_config_info{block_size="16",num_gpu_blocks="256"} 1.0'
    first = await bench.stub(usual=[0.05, "ok"], metrics=f"vllm:kv_cache_usage_perc 0.5\n{size}\n")
    second = await bench.stub()
    options = {"llm": first.url, "fallback_llm": second.url}
    result = await asyncio.to_thread(ags.run, ags.generate, ["word " * 2000] * 3, **options)
    assert result.outputs == ["ok"] * 3 and first.most_active == 1, "the cache has room for one such prompt"

"""What a request carried is freed when it ends, without the cycle collector."""

import asyncio
import gc
import os
import sys
import time
import tracemalloc

import pytest

import agentsched as ags

SIZE = 1 << 20


@ags.tool(idempotent=True, batch=lambda data, fails: data, effects="none")
def echo(data, fails):
    if fails:
        raise ValueError(data)
    return data


@ags.tool
def wait(data):
    time.sleep(0.05)
    return data


async def plain(data):
    return await echo(data, False)


async def parallel(data):
    return await asyncio.gather(*(echo(data, False) for _ in range(3)))


async def failing(data):
    await echo(data, True)


async def recovering(data):
    try:
        await echo(data, True)
    except ValueError:
        return data


async def impatient(data):
    await asyncio.wait_for(wait(data), 0.01)


async def talking(data):
    await ags.generate("Hello", max_tokens=1, metadata=data)
    return data


async def refused(data):
    await ags.generate(data.decode(), max_tokens=1)


@pytest.mark.usefixtures("cluster")
@pytest.mark.parametrize("speculate", [False, True])
def test_memory_stays_flat(speculate):
    agents, kept = [plain, parallel, failing, recovering, impatient, talking, refused], {}

    async def serve(runtime, agent, requests):
        for number in range(requests):
            try:
                await runtime.submit(agent, b"%d" % number * SIZE, deadline_s=600)
            except (ValueError, TimeoutError, ags.LlmError):
                continue
        await asyncio.sleep(0.3)

    async def main():
        options = {"llm": "emulated", "kv_tokens": 1000, "cores": 1, "speculate": speculate}
        async with ags.Runtime(agents=agents, **options) as runtime:
            for agent in agents:
                before = tracemalloc.get_traced_memory()[0]
                await serve(runtime, agent, 8)
                kept[agent.__name__] = (tracemalloc.get_traced_memory()[0] - before) // SIZE

    gc.disable()
    tracemalloc.start()
    try:
        asyncio.run(main())
    finally:
        tracemalloc.stop()
        gc.enable()
    assert {name: payloads for name, payloads in kept.items() if payloads > 1} == {}


@ags.tool
def crash(really):
    if really:
        os._exit(1)
    return os.getpid(), sys.modules["ray"].get_runtime_context().get_actor_id()


@pytest.mark.usefixtures("cluster")
def test_a_replaced_worker_is_a_new_process_of_the_same_actor():
    """Ray never frees what the driver holds for an actor."""

    async def agent(_):
        workers = []
        for _ in range(3):
            workers.append(await crash(False))
            with pytest.raises(ags.ToolError, match="died"):
                await crash(True)
        return workers

    (workers,) = ags.run(agent, [0], policy="per-core", cores=1).outputs
    assert [len(set(column)) for column in zip(*workers, strict=True)] == [3, 1]

"""A long-lived `Runtime`."""

import asyncio
import contextvars
import os
import signal
import time

import psutil
import pytest

import agentsched as ags

pytestmark = pytest.mark.usefixtures("cluster")
ONE_AT_A_TIME = ags.Comb(b_cap=1)


def serve(scenario, policy=ONE_AT_A_TIME, **options):
    async def main():
        async with ags.Runtime(policy, **options) as runtime:
            return await scenario(runtime)

    return asyncio.run(main())


@ags.tool
def worker_pid(marker=None):
    if marker:
        marker.write_text(str(os.getpid()))
        time.sleep(600)
    return os.getpid()


def test_a_full_queue_and_a_deadline_reject():
    async def scenario(runtime):
        return await asyncio.gather(
            runtime.submit(asyncio.sleep, 600, deadline_s=0.4),
            runtime.submit(asyncio.sleep, 0, deadline_s=0.1),
            runtime.submit(asyncio.sleep, 0),
            runtime.submit(asyncio.sleep, 0),
            return_exceptions=True,
        )

    overdue, late, served, surplus = serve(scenario, max_queue=2)
    assert isinstance(overdue, TimeoutError) and served is None
    assert isinstance(late, ags.Rejected) and "deadline" in str(late)
    assert isinstance(surplus, ags.Rejected) and "queue is full" in str(surplus)


def test_a_sub_agent_inherits_its_parents_admission():
    async def scenario(runtime):
        async def count_down(n):
            return n and 1 + await runtime.submit(count_down, n - 1)

        return await runtime.submit(count_down, 3)

    assert serve(scenario) == 3


def test_an_agent_runs_in_its_submitters_context():
    user = contextvars.ContextVar("user")

    async def who(_):
        await asyncio.sleep(0.01)
        return user.get()

    async def scenario(runtime):
        async def handle(name):
            user.set(name)
            return await runtime.submit(who, None)

        return await asyncio.gather(handle("first"), handle("second"))

    assert serve(scenario) == ["first", "second"]


def test_a_cancelled_request_keeps_its_slot_until_its_tool_has_stopped(tmp_path):
    marker = tmp_path / "pid"

    async def is_still_running(_):
        pid = int(marker.read_text())
        return psutil.pid_exists(pid) and psutil.Process(pid).status() != psutil.STATUS_ZOMBIE

    async def scenario(runtime):
        stuck = asyncio.create_task(runtime.submit(worker_pid, marker))
        while not (marker.exists() and marker.read_text()):
            await asyncio.sleep(0.01)
        stuck.cancel()
        return await runtime.submit(is_still_running, None)

    assert serve(scenario, agents=[worker_pid]) is False


def test_a_worker_that_died_while_idle_costs_no_request():
    async def scenario(runtime):
        first = await runtime.submit(worker_pid, None)
        os.kill(first, signal.SIGKILL)
        while psutil.pid_exists(first):
            await asyncio.sleep(0.01)
        return first, await runtime.submit(worker_pid, None)

    first, second = serve(scenario, agents=[worker_pid])
    assert first != second


def test_leaving_the_block_cancels_what_is_left():
    async def main():
        async with ags.Runtime(ONE_AT_A_TIME) as runtime:
            tasks = [asyncio.create_task(runtime.submit(asyncio.sleep, 600)) for _ in range(2)]
            await asyncio.sleep(0.05)
        await asyncio.wait(tasks)
        with pytest.raises(RuntimeError, match="not open"):
            await runtime.submit(asyncio.sleep, 0)
        return ["Runtime closed" in str(task.exception()) for task in tasks]

    assert asyncio.run(main()) == [True, True]

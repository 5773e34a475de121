"""Makes asyncio's subprocesses, and so anyio's, await their leases without blocking the event loop."""

from __future__ import annotations

import _thread
import asyncio
import functools
import select
import sys

from .lease import BOUNDED_WAIT_S, Lease
from .popen_patch import awaited, lease_for

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

SHARE_OF_TIMEOUT = 0.25  # The most that a wait may take of what is left of the caller's time-out.


def patch(unix_events: Any) -> None:
    loop_class = unix_events._UnixSelectorEventLoop
    original = loop_class._make_subprocess_transport

    @functools.wraps(original)
    async def make_transport(loop: Any, *positional: Any, **keywords: Any) -> Any:
        names = ("protocol", "args", "shell", "stdin", "stdout", "stderr")
        lease = lease_for({**dict(zip(names, positional)), **keywords}, _max_wait_s(loop))
        if lease:
            await _acquire(loop, lease)
        # The original creates its Popen before its first await, so no other task can take this entry.
        awaited[_thread.get_ident()] = lease
        try:
            return await original(loop, *positional, **keywords)
        finally:
            awaited.pop(_thread.get_ident(), None)
            if lease and not lease.pid and not lease.problem:
                lease.close()

    loop_class._make_subprocess_transport = make_transport


async def _acquire(loop: Any, lease: Lease) -> None:
    try:
        for event, timeout_s in lease.negotiate():
            ready, descriptor = asyncio.Event(), lease.fileno()
            reading = event == select.POLLIN
            (loop.add_reader if reading else loop.add_writer)(descriptor, ready.set)
            timer = loop.call_later(timeout_s, ready.set)
            try:
                await ready.wait()
            finally:
                timer.cancel()
                (loop.remove_reader if reading else loop.remove_writer)(descriptor)
    except BaseException:
        lease.close()
        raise


def _max_wait_s(loop: Any) -> float | None:
    """A bound for the wait if the current task is inside a time-out, and otherwise None."""
    try:
        deadline = min([*_asyncio_deadlines(loop), _anyio_deadline()])
    except Exception:  # These read private attributes, which another version may lack.
        return BOUNDED_WAIT_S
    if deadline == float("inf"):
        return None
    return max(0.0, min(BOUNDED_WAIT_S, float(deadline - loop.time()) * SHARE_OF_TIMEOUT))


def _anyio_deadline() -> float:
    if "anyio._backends._asyncio" not in sys.modules:
        return float("inf")
    return float(sys.modules["anyio"].current_effective_deadline())


def _asyncio_deadlines(loop: Any) -> list[float]:
    """When `timeout` or `wait_for` would cancel the current task. Only the loop's timers show that."""
    task: Any = asyncio.current_task()
    # Before Python 3.12, `wait_for` waits on a future that both the task's end and a timer release.
    waiters = {id(arg) for callback, _ in task._callbacks or () for arg in getattr(callback, "args", ())}
    return [
        timer.when()
        for timer in loop._scheduled
        if not timer.cancelled()
        and (
            getattr(getattr(timer._callback, "__self__", None), "_task", None) is task
            or not waiters.isdisjoint(map(id, timer._args))
        )
    ]

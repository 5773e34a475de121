"""Time limits and a clock that leave out the time in which the event loop was blocked.

An agent that blocks the loop keeps the client from reading, which must not count as a server timeout.
"""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

_TICKS = 20
_CLOCK_TICK_S = 0.1


class Countdown:
    """Expires `timeout` after a number of timer ticks. A blocked event loop costs one tick, however long."""

    def __init__(self, timeout: asyncio.Timeout, seconds: float) -> None:
        self._timeout = timeout
        self._tick_s = seconds / _TICKS
        self._left = _TICKS
        self._schedule()

    def restart(self, seconds: float) -> None:
        self._left = _TICKS + 1  # The tick in progress is partly spent.
        if seconds / _TICKS != self._tick_s:
            self._tick_s = seconds / _TICKS
            self.stop()
            self._schedule()

    def stop(self) -> None:
        self._timer.cancel()

    def _schedule(self) -> None:
        self._timer = asyncio.get_running_loop().call_later(self._tick_s, self._tick)

    def _tick(self) -> None:
        self._left -= 1
        if self._left:
            self._schedule()
        else:
            self._timeout.reschedule(asyncio.get_running_loop().time())


@asynccontextmanager
async def time_limit(seconds: float, error: Callable[[], Exception]) -> AsyncIterator[Countdown]:
    timeout = asyncio.timeout(None)
    try:
        async with timeout:
            countdown = Countdown(timeout, seconds)
            try:
                yield countdown
            finally:
                countdown.stop()
    except TimeoutError:
        if not timeout.expired():
            raise
        raise error() from None


class UnblockedClock:
    """`time.monotonic` minus `blocked_s`.

    It detects blocking from a call of `watch`, while `needed` is true.
    """

    def __init__(self, needed: Callable[[], object]) -> None:
        self.blocked_s = 0.0
        self._needed = needed
        self._due_s: float | None = None

    def now_s(self) -> float:
        now_s = time.monotonic()
        if self._due_s is not None and now_s > self._due_s:
            self.blocked_s += now_s - self._due_s
            self._due_s = now_s
        return now_s - self.blocked_s

    def watch(self) -> None:
        if self._due_s is None:
            self._due_s = time.monotonic() + _CLOCK_TICK_S
            asyncio.get_running_loop().call_later(_CLOCK_TICK_S, self._tick)

    def _tick(self) -> None:
        self.now_s()
        self._due_s = None
        if self._needed():
            self.watch()

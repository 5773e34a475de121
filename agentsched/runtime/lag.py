"""Notices when the driver's event loop runs late, which delays every decision and every time stamp."""

import asyncio
import time
from collections.abc import Callable

_TICK_S = 0.1
_USUAL_S = 0.02
_LEAST_S = 0.5
_SUSPECT_SHARE = 0.1
_LONG_S = 2.0
"""One stall this long spoils the tail latencies of a run, however long that run is."""


class LoopLagMonitor:
    """Measures the loop's lag only while `busy`, so an idle service is not woken."""

    def __init__(self, busy: Callable[[], object]) -> None:
        self._busy = busy
        self._timer: asyncio.TimerHandle | None = None
        self._set_s = self._watched_s = self._late_s = self._worst_s = 0.0

    def watch(self, late_s: float = 0.0) -> None:
        """`late_s` is how long ago the request that ends an idle spell was due."""
        if self._timer is None:
            self._add(late_s, late_s)
            self._set_s = time.monotonic()
            self._timer = asyncio.get_running_loop().call_later(_TICK_S, self._tick)

    def stop(self) -> None:
        if self._timer is None:
            return
        self._timer.cancel()
        self._timer = None
        elapsed_s = time.monotonic() - self._set_s
        self._add(elapsed_s, elapsed_s - _TICK_S)

    @property
    def suspect(self) -> bool:
        return self._late_s >= max(_LEAST_S, _SUSPECT_SHARE * self._watched_s) or self._worst_s >= _LONG_S

    def figures(self) -> dict[str, float | bool]:
        return {"total_s": self._late_s, "worst_s": self._worst_s, "suspect": self.suspect}

    def note(self, policy: str) -> str:
        return (
            f"The timings of {policy} are suspect: the driver lagged for {self._late_s:.1f} of "
            f"{self._watched_s:.1f} s, and once by {self._worst_s:.2f} s. An agent may be computing or "
            "blocking outside its tools, or the driver may be short of a core."
        )

    def _add(self, watched_s: float, late_s: float) -> None:
        self._watched_s += max(0.0, watched_s)
        if late_s > _USUAL_S:
            self._late_s += late_s
            self._worst_s = max(self._worst_s, late_s)

    def _tick(self) -> None:
        self.stop()
        if self._busy():
            self.watch()

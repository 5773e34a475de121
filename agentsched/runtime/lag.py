"""Notices when the driver's event loop runs late, which delays every decision and every time stamp."""

import asyncio
import time
from collections.abc import Callable

_TICK_S = 0.1
_USUAL_S = 0.02
_LEAST_S = 0.5
_SUSPECT_SHARE = 0.1


class Lag:
    """It looks only while `busy`, so an idle service is not woken."""

    def __init__(self, busy: Callable[[], object]) -> None:
        self._busy = busy
        self._timer: asyncio.TimerHandle | None = None
        self._set_s = self._watched_s = self._late_s = self._worst_s = 0.0

    def watch(self) -> None:
        if self._timer is None:
            self._set_s = time.monotonic()
            self._timer = asyncio.get_running_loop().call_later(_TICK_S, self._tick)

    def stop(self) -> None:
        if self._timer is None:
            return
        self._timer.cancel()
        self._timer = None
        elapsed_s = time.monotonic() - self._set_s
        self._watched_s += elapsed_s
        if (late_s := elapsed_s - _TICK_S) > _USUAL_S:
            self._late_s += late_s
            self._worst_s = max(self._worst_s, late_s)

    @property
    def suspect(self) -> bool:
        return self._late_s >= max(_LEAST_S, _SUSPECT_SHARE * self._watched_s)

    def figures(self) -> dict[str, float | bool]:
        return {"total_s": self._late_s, "worst_s": self._worst_s, "suspect": self.suspect}

    def note(self, policy: str) -> str:
        return (
            f"The timings of {policy} are suspect: the driver lagged for {self._late_s:.1f} of "
            f"{self._watched_s:.1f} s, and once by {self._worst_s:.2f} s. An agent may be computing or "
            "blocking outside its tools, or the driver may be short of a core."
        )

    def _tick(self) -> None:
        self.stop()
        if self._busy():
            self.watch()

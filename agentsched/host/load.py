"""Measure how busy our cores are, including the load of other processes."""

import time
from collections.abc import Sequence

from agentsched.host.cores import allowed_cpus

_SHORTEST_S = 0.1
"""The kernel counts CPU time in hundredths of a second, so a shorter interval is too coarse."""


class CoreWatch:
    def __init__(self, cpus: Sequence[int] | None = None) -> None:
        self._cpus = cpus or allowed_cpus()
        self._at_s, self._idle_s = time.monotonic(), self._read_idle_s()

    def begin(self) -> None:
        """Start a new interval, unless the current one has only just begun."""
        if time.monotonic() - self._at_s > 2 * _SHORTEST_S:
            self._at_s, self._idle_s = time.monotonic(), self._read_idle_s()

    def busy_cores(self) -> float | None:
        """The mean number of busy cores since `begin`."""
        elapsed_s, idle_s = time.monotonic() - self._at_s, self._read_idle_s()
        if elapsed_s < _SHORTEST_S or idle_s is None or self._idle_s is None:
            return None
        return max(0.0, len(self._cpus) - (idle_s - self._idle_s) / elapsed_s)

    def _read_idle_s(self) -> float | None:
        import psutil

        times = psutil.cpu_times(percpu=True)
        if max(self._cpus) >= len(times):
            return None
        return float(sum(times[cpu].idle + getattr(times[cpu], "iowait", 0.0) for cpu in self._cpus))

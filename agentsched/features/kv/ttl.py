"""Continuum's time to live: the t that maximises P_f(t) * (T * eta + R) - t.

Unlike in Continuum, the tool is the one that the agent calls, not one parsed from the reply. Unpinning evicts
only what is needed, and the wait for a core is forecast apart from the pause.
"""

import math
from bisect import insort
from collections import deque
from statistics import fmean

OWN_SAMPLES = 100
"""A tool with fewer pauses than this is judged by those of all tools."""

_FEWEST_SAMPLES = 8
_MOST_SAMPLES = 256
_MOST_TOOLS = 1024
_RECENT_WAITS = 32


class _Durations:
    """The lengths of the latest pauses, sorted."""

    def __init__(self) -> None:
        self.sorted_s: list[float] = []
        self._latest_s: deque[float] = deque()

    def add(self, seconds: float) -> None:
        if len(self._latest_s) == _MOST_SAMPLES:
            self.sorted_s.remove(self._latest_s.popleft())
        self._latest_s.append(seconds)
        insort(self.sorted_s, seconds)


class Pins:
    """A pause in which no tool is called, such as a person's, counts as the tool None."""

    def __init__(self) -> None:
        self._all = _Durations()
        self._by_tool: dict[str | None, _Durations] = {}
        self._waits_s: deque[float] = deque(maxlen=_RECENT_WAITS)
        self._turns = self._done = self._done_squares = self._products = 0

    def paused(self, tool: str | None, seconds: float) -> None:
        self._all.add(seconds)
        if tool not in self._by_tool and len(self._by_tool) < _MOST_TOOLS:
            self._by_tool[tool] = _Durations()
        if tool in self._by_tool:
            self._by_tool[tool].add(seconds)

    def waited(self, seconds: float) -> None:
        """A program whose cache had been evicted queued for this long."""
        self._waits_s.append(seconds)

    def finished(self, turns: int) -> None:
        """Its pauses came with 1, 2, ... turns done and ..., 2, 1 left, so the two have the same sums."""
        self._turns += max(0, turns - 1)
        self._done += turns * (turns - 1) // 2
        self._done_squares += (turns - 1) * turns * (2 * turns - 1) // 6
        self._products += (turns - 1) * turns * (turns + 1) // 6

    @property
    def eta(self) -> float:
        """Minus the correlation of turns done with turns left: 1 if all programs are equally long."""
        variance = self._turns * self._done_squares - self._done**2
        return (self._done**2 - self._turns * self._products) / variance if variance else 1.0

    def best(self, tool: str | None, rebuild_s: float) -> tuple[float, float]:
        """The time to live, and what it is expected to gain. Both are 0 if no pin pays."""
        benefit_s = (fmean(self._waits_s) * self.eta if self._waits_s else 0.0) + rebuild_s
        own = self._by_tool.get(tool)
        samples_s = own.sorted_s if own and len(own.sorted_s) >= OWN_SAMPLES else self._all.sorted_s
        if len(samples_s) < _FEWEST_SAMPLES:
            # Until there is enough history, pauses are taken to be exponential with a mean of 1 s.
            ttl_s = math.log(max(1.0, benefit_s))
            return ttl_s, max(0.0, benefit_s - 1 - ttl_s)
        each_s = benefit_s / len(samples_s)
        gain_s, ttl_s = max((count * each_s - at_s, at_s) for count, at_s in enumerate(samples_s, 1))
        return (ttl_s, gain_s) if gain_s > 0 else (0.0, 0.0)

"""What a governor of the CPU clock is, and the two that are built in. Experimental, as policies are.

A clock is a share of the full one. A governor reads no time and does no I/O, so both drivers can run it.

`slack` assumes compute-bound work, so a tight target saves nothing on memory-bound tools.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple, Protocol, cast

from agentsched.core.errors import InputError, check_amount, unknown
from agentsched.metrics.summary import nearest_rank

MODES = ("off", "phase", "slack")


class Activity(NamedTuple):
    """What a scheduler can see of the machine, once it has made its decisions."""

    now_s: float
    cores: int
    threads: int
    """Of the calls that run on the CPU. A tool that is waiting for a reply counts too."""
    queued: int
    """Tool calls that wait to start, and requests that wait for admission."""
    llm_calls: int
    """Those that are running."""
    requests: int
    oldest_s: float
    """The age of the oldest request, or 0 with none."""
    cpu_s: float
    """The CPU time of all the tool calls that have ended."""
    latencies_s: Sequence[float]
    """Of the requests that have completed since the last `choose`."""


class Governor(Protocol):
    """Only `choose` is needed."""

    def choose(self, activity: Activity) -> float:
        """The clock from now on. It is rounded up to one that the CPU has. Asked after every event."""

    def begin(self, clocks: Sequence[float]) -> None:
        """A run begins, on a CPU with these clocks, lowest first: forget what earlier runs left."""
        return None

    def wake_s(self) -> float | None:
        """When to ask again even if nothing happens."""
        return None


class PhaseGovernor(Governor):
    """The full clock while anything runs on the CPU, and otherwise the lowest."""

    name = "phase"
    _SETTLE_S = 0.02
    """The gap between two calls of an agent is shorter, and not worth two changes of the clock."""

    def begin(self, clocks: Sequence[float]) -> None:
        self._lowest = clocks[0]
        self._rest_s: float | None = None

    def choose(self, activity: Activity) -> float:
        if activity.threads:
            self._rest_s = None
            return 1.0
        if self._rest_s is None:
            self._rest_s = activity.now_s + self._SETTLE_S
        return self._lowest if activity.now_s >= self._rest_s else 1.0

    def wake_s(self) -> float | None:
        return self._rest_s


class SlackGovernor(PhaseGovernor):
    """As `PhaseGovernor`, but calls run at the lowest clock that keeps the P90 latency within `target_s`.

    It starts at the full clock and judges a window of completed requests at a time. It steps down while the
    latency and the load that it predicts leave room, and steps up as soon as too many requests are late.
    While a queue stands, it runs fast enough to clear it in time. With no target, it takes one from the
    first window.
    """

    name = "slack"
    ALLOWANCE = 1.25
    """The default target, as a multiple of the P90 at the full clock."""
    _FIRST_WINDOW = 8
    _WINDOW = 40
    _LONGEST_WINDOW = 10_000
    _MOST_LATE = 0.05
    """The share of late requests to allow: under P90's tenth, since lateness is seen only afterwards."""
    _MOST_LOAD = 0.85
    """Nearer to saturation, queues grow faster than a window can show."""
    _MOST_STEPS = 3
    _HASTE = 2.0
    """A queue is cleared in half of the time that is left, in case its requests cost more than others."""

    def __init__(self, target_s: float | None) -> None:
        self._asked_s = self.target_s = target_s

    def begin(self, clocks: Sequence[float]) -> None:
        super().begin(clocks)
        self.target_s = self._asked_s
        self._clocks, self._level = clocks, len(clocks) - 1
        self._window: list[float] = []
        self._size, self._late, self._slowest_s = self._FIRST_WINDOW, 0, 0.0
        self._opened: Activity | None = None
        self._base_s = math.inf
        """The lowest P90 of any window."""
        self._working, self._cpu_s, self._work_s, self._request_work_s = 1.0, 0.0, 0.0, 0.0
        """Work is CPU time at the full clock."""

    def choose(self, activity: Activity) -> float:
        self._work_s += (activity.cpu_s - self._cpu_s) * self._working
        self._cpu_s = activity.cpu_s
        if activity.latencies_s:
            self._observe(activity)
        self._working = max(self._clocks[self._level], self._to_clear(activity))
        return min(super().choose(activity), self._working)

    def _to_clear(self, activity: Activity) -> float:
        backlog = activity.queued + max(0, activity.threads - activity.cores)
        if not backlog or self.target_s is None:
            return 0.0
        if 2 * backlog >= activity.cores and self._arrivals(activity):
            return 1.0  # This may be an overload, in which a lower clock only adds to the queue.
        work_s = max(self._request_work_s, self._work_s / max(1, len(self._window)))
        needed_s = self._HASTE * work_s * (1 + backlog / activity.cores)
        left_s = self.target_s - self._base_s - activity.oldest_s
        return needed_s / left_s if left_s > needed_s else 1.0

    def _arrivals(self, activity: Activity) -> int:
        """Since the window opened, less those that failed."""
        return max(0, activity.requests - (self._opened or activity).requests + len(self._window))

    def _observe(self, activity: Activity) -> None:
        opened, window, target_s = self._opened, self._window, self.target_s or math.inf
        if opened is not None:  # Until the first request ended the machine was filling up, and looked idle.
            window += activity.latencies_s
            self._late += sum(latency_s > target_s for latency_s in activity.latencies_s)
            self._slowest_s = max(self._slowest_s, *activity.latencies_s)
            elapsed_s = activity.now_s - opened.now_s
            arrivals = self._arrivals(activity)
            # A shorter window would hold only the quick requests. A batch's oldest is there to its end.
            span_s = max(self._slowest_s, activity.oldest_s) if arrivals else self._slowest_s / 2
            whole = elapsed_s > min(span_s, target_s) or len(window) >= self._LONGEST_WINDOW
            if self._late > self._MOST_LATE * max(self._size, len(window)):
                self._level = min(self._level + 1, len(self._clocks) - 1)
            elif whole and len(window) >= self._size:
                self._step_down(arrivals / elapsed_s / activity.cores)
            else:
                return
            self._size = min(2 * self._size, self._WINDOW)
        self._window, self._late, self._slowest_s, self._work_s, self._opened = [], 0, 0.0, 0.0, activity

    def _step_down(self, rate_a_core: float) -> None:
        count, seen = len(self._window), self._clocks[self._level]
        p90_s = nearest_rank(sorted(self._window), 90)
        self._base_s, self._request_work_s = min(self._base_s, p90_s), self._work_s / count
        if self.target_s is None:
            if count >= self._WINDOW:
                self.target_s = self.ALLOWANCE * p90_s
            return
        mean_s = math.fsum(self._window) / count
        on_cpu = min(1.0, self._request_work_s / seen / mean_s) if mean_s else 0.0
        margin = 1 - 2 / count  # The P90 of a few requests is a rough one.
        steps = min(self._MOST_STEPS, self._size // self._FIRST_WINDOW)
        for level in range(max(0, self._level - steps), self._level):
            clock = self._clocks[level]
            in_time = p90_s * (1 + on_cpu * (seen / clock - 1)) <= margin * self.target_s
            if in_time and rate_a_core * self._request_work_s <= self._MOST_LOAD * clock:
                self._level = level
                return


def governor_for(dvfs: object, target_s: float | None) -> Governor | None:
    """The governor that a user's options name, or None for "off"."""
    check_amount("dvfs_target_s", target_s)
    if isinstance(dvfs, str) and dvfs not in MODES:
        raise unknown("dvfs mode", dvfs, MODES)
    if dvfs == "slack":
        return SlackGovernor(target_s)
    if target_s is not None:
        raise InputError("dvfs_target_s has no effect without --dvfs slack")
    if isinstance(dvfs, str):
        return PhaseGovernor() if dvfs == "phase" else None
    if isinstance(dvfs, type) or not callable(getattr(dvfs, "choose", None)):
        raise InputError(
            f"dvfs must be {', '.join(MODES)} or an object with a method choose(activity), not {dvfs!r:.60}"
        )
    return cast(Governor, dvfs)


def name_of(dvfs: object) -> str:
    return dvfs if isinstance(dvfs, str) else str(getattr(dvfs, "name", type(dvfs).__name__))


def clocks_from(lowest: float) -> list[float]:
    """The clocks that a governor can have: the lowest, and each tenth above it."""
    return [lowest, *(tenths / 10 for tenths in range(1, 11) if tenths / 10 > lowest)]

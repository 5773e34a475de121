"""DVFS: an observer of the scheduler that asks a governor for a CPU clock after each round of decisions."""

import math
from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Sequence
from numbers import Real
from typing import Any, Protocol

from agentsched.core.errors import InputError
from agentsched.core.events import Cost, Observer, Occupancy
from agentsched.core.work import Call, Request, Status
from agentsched.features.power.governors import Activity, Governor, SlackGovernor, name_of
from agentsched.features.power.power_model import TimeAtClock


class ClockControl(Protocol):
    """The CPU's clock, as a driver offers it."""

    @property
    def clocks(self) -> Sequence[float]:
        """Lowest first. The last is 1."""

    @property
    def applied(self) -> bool:
        """False in a dry run, where `turn` changes nothing."""

    def turn(self, now_s: float, clock: float) -> None: ...

    def busy_s(self, now_s: float) -> float | None:
        """The core-seconds that calls have had, running ones included, if that can be seen."""

    def llm_on_cpu(self) -> bool: ...

    def failed(self, error: Exception) -> None:
        """The governor or `turn` raised. Raise it again, or go back to the full clock and carry on."""


class Dvfs(Observer):
    """`stays` has the time at each clock, from the first arrival with at least `first_id` and `first_s`."""

    def __init__(
        self, governor: Governor, control: ClockControl, first_id: int = 0, first_s: float = 0.0
    ) -> None:
        self.clock = 1.0
        self.stays: dict[float, TimeAtClock] = {}
        self._governor: Governor | None = governor
        self._name = name_of(governor)
        self._slack = governor if isinstance(governor, SlackGovernor) else None
        self._since_last: dict[float, TimeAtClock] = {}
        """The time since the machine emptied, which is part of the run only if another request comes."""
        self._empty, self._begun = True, False
        self._control = control
        self._first: tuple[int, float] | None = first_id, first_s
        self._changes = 0
        self._arrivals_s: OrderedDict[int, float] = OrderedDict()
        self._completed_s: list[float] = []
        self._queued_tools = self._llm_calls = 0
        self._cpu_s = 0.0
        self._booked_s = self._booked_busy_s = 0.0
        self._llm_ran = False
        self._turned_s = self._lost_s = 0.0
        self._lost_at_start_s: dict[int, float] = {}
        self._alarm_s: float | None = None
        if begin := getattr(governor, "begin", None):
            begin(tuple(control.clocks))

    def figures(self) -> dict[str, Any]:
        seconds = {clock: stay.wall_s for clock, stay in sorted(self.stays.items())}
        total_s = sum(seconds.values())
        return {
            "governor": self._name,
            "target_s": self._slack.target_s if self._slack else None,
            "applied": self._control.applied,
            "changes": self._changes,
            "mean_clock": sum(clock * s for clock, s in seconds.items()) / total_s if total_s else None,
            "clock_s": {f"{clock:.4g}": s for clock, s in seconds.items() if s},
        }

    def request_arrived(self, now_s: float, request: Request) -> None:
        self._arrivals_s[request.id] = request.arrival_s
        for clock, stay in self._since_last.items():
            _add(self.stays, clock, stay)
        self._since_last.clear()
        self._empty, self._begun = False, True
        if self._first is not None and request.id >= self._first[0] and request.arrival_s >= self._first[1]:
            self._book(request.arrival_s)
            self._first, self._changes, self._booked_s = None, 0, request.arrival_s

    def request_left(self, now_s: float, request: Request, status: Status) -> None:
        arrival_s = self._arrivals_s.pop(request.id)
        if status == "completed":
            self._completed_s.append(arrival_s)

    def call_ready(self, now_s: float, call: Call) -> None:
        self._queued_tools += call.kind == "tool"

    def call_withdrawn(self, now_s: float, call: Call) -> None:
        self._queued_tools -= call.kind == "tool"

    def call_started(self, now_s: float, call: Call) -> None:
        self._queued_tools -= call.kind == "tool"
        self._llm_calls += call.kind == "llm"
        self._lost_at_start_s[call.id] = self._lost_by(now_s)

    def corrected_cost(self, now_s: float, call: Call, cost: Cost) -> Cost:
        return _at_full_clock(now_s, call, cost, self._lost_by(now_s) - self._lost_at_start_s[call.id])

    def call_ended(self, now_s: float, call: Call, cost: Cost | None) -> None:
        del self._lost_at_start_s[call.id]
        if call.kind == "llm":
            self._llm_calls -= 1
        elif cost is not None:
            self._cpu_s += cost.cpu_s or 0.0

    def decided(self, now_s: float, occupancy: Occupancy) -> float | None:
        self._book(now_s)
        self._llm_ran, self._empty = self._llm_calls > 0, not self._arrivals_s
        wake_s = None
        # Not before the first request, since a driver starts its time anew once it has warmed up.
        if self._governor is not None and self._begun:
            try:
                wake_s = self._govern(self._governor, now_s, occupancy)
            except Exception as error:
                self.give_up(now_s, error)
        self._completed_s.clear()
        self._alarm_s = wake_s
        return wake_s

    def give_up(self, now_s: float, error: Exception) -> None:
        """The governor or the clock has failed. The run goes on at the full clock."""
        self._governor = None
        self._turned(now_s, 1.0)
        self._control.failed(error)

    def _govern(self, governor: Governor, now_s: float, occupancy: Occupancy) -> float | None:
        """Returns when the governor is to be asked again."""
        engine = occupancy.cores if self._llm_calls and self._control.llm_on_cpu() else 0
        wanted: object = governor.choose(
            Activity(
                now_s,
                occupancy.cores,
                max(occupancy.threads, engine),
                self._queued_tools + occupancy.waiting,
                self._llm_calls,
                len(self._arrivals_s),
                now_s - next(iter(self._arrivals_s.values()), now_s),
                self._cpu_s,
                [now_s - arrival_s for arrival_s in self._completed_s],
            )
        )
        if isinstance(wanted, bool) or not isinstance(wanted, Real) or not 0 <= float(wanted) <= 1:
            raise InputError(f"{self._name}.choose must return a clock from 0 to 1, not {wanted!r:.40}")
        clocks = self._control.clocks
        clock = clocks[bisect_left(clocks, float(wanted) - 1e-9)]
        if clock != self.clock:
            self._control.turn(now_s, clock)
            self._turned(now_s, clock)
            self._changes += 1
        wake_s: float | None = governor.wake_s() if hasattr(governor, "wake_s") else None
        if wake_s is None or not now_s < wake_s < math.inf:
            return None
        # A governor that always asks again would keep an empty machine awake, and a simulation from ending.
        woken = self._alarm_s is not None and self._alarm_s <= now_s
        return None if woken and not self._arrivals_s else wake_s

    def _turned(self, now_s: float, clock: float) -> None:
        self._lost_s, self._turned_s, self.clock = self._lost_by(now_s), now_s, clock

    def _lost_by(self, now_s: float) -> float:
        """How far a busy core has fallen behind one at the full clock."""
        return self._lost_s + (now_s - self._turned_s) * (1 - self.clock) * self._control.applied

    def _book(self, now_s: float) -> None:
        busy_s = self._control.busy_s(now_s)
        busy_s = self._cpu_s if busy_s is None else busy_s
        elapsed_s = now_s - self._booked_s
        if self._first is None and elapsed_s >= 0:
            stay = TimeAtClock(elapsed_s, busy_s - self._booked_busy_s, elapsed_s * self._llm_ran)
            _add(self._since_last if self._empty else self.stays, self.clock, stay)
        self._booked_s, self._booked_busy_s = now_s, busy_s


def _at_full_clock(now_s: float, call: Call, cost: Cost, lost_s: float) -> Cost:
    """The cost without the lowered clock's slowdown, which a learning policy would take for contention."""
    if lost_s <= 0 or not cost.cpu_s or call.start_s is None or now_s <= call.start_s:
        return cost
    excess_s = cost.cpu_s * min(1.0, lost_s / (now_s - call.start_s))
    worked_s = (cost.worked_s or now_s - call.start_s) - excess_s * cost.together / max(1, call.threads)
    return cost._replace(cpu_s=cost.cpu_s - excess_s, worked_s=max(worked_s, 1e-6 + (cost.runqueue_s or 0.0)))


def _add(stays: dict[float, TimeAtClock], clock: float, stay: TimeAtClock) -> None:
    wall_s, busy_s, llm_s = stays.get(clock, TimeAtClock())
    stays[clock] = TimeAtClock(wall_s + stay.wall_s, busy_s + stay.busy_s, llm_s + stay.llm_s)

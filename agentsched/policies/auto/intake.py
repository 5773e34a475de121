"""Admits a class's requests until many of its calls wait. The rest wait here, where they hold nothing.

Each class has its own line, so a flood of one never keeps another out.
"""

import math
from collections import deque

from agentsched.core.lines import RequestLine
from agentsched.core.policy import N_MAX, Admission
from agentsched.core.work import Call, Request
from agentsched.policies.auto.estimates import Mean, Table

_FIRST_CALL_S = 0.02
"""For this long a request that was admitted is expected to make a call, and counts as one that waits."""
_LEAST_ENDINGS = 8


class _Class:
    __slots__ = ("ahead", "calls", "ended_s", "fresh", "gap_s", "line", "paces_s")

    def __init__(self) -> None:
        self.line = RequestLine()
        self.fresh: dict[Request, float] = {}
        self.calls = 0
        self.ahead: dict[Request, int] = {}
        """For each request that is present, how many of the class were waiting when it arrived."""
        self.gap_s = Mean()
        """The time between endings, while some have been waiting."""
        self.paces_s: deque[float] = deque(maxlen=16)
        """The latest latencies, each over the number that were ahead."""
        self.ended_s: float | None = None


class Intake(Admission):
    def __init__(self, cores: int, by_class: bool) -> None:
        self.present = 0
        # Only calls that are ready can be put in order, so there is room for many.
        self._room = max(N_MAX, 2 * cores)
        self._by_class = by_class
        self._classes = Table[str, _Class](_Class, lambda state: state.ahead)
        self._lined: dict[_Class, None] = {}

    @property
    def waiting(self) -> int:
        return sum(len(state.line) for state in self._lined)

    def add(self, request: Request) -> None:
        state = self._of(request)
        self.present += 1
        state.ahead[request] = state.calls + len(state.line)
        state.line.push(request)
        self._lined[state] = None

    def take(self, now_s: float) -> Request | None:
        for state in self._lined:
            fresh = state.fresh
            while fresh and (due := next(iter(fresh.items())))[1] <= now_s:
                del fresh[due[0]]
        with_room = (state for state in self._lined if state.calls + len(state.fresh) < self._room)
        if (first := min(with_room, key=lambda state: next(iter(state.line)), default=None)) is None:
            return None
        request = first.line.pop_first()
        first.fresh[request] = now_s + _FIRST_CALL_S
        if not first.line:
            del self._lined[first]
        return request

    def remove(self, request: Request) -> None:
        state = self._of(request)
        self.present -= 1
        del state.ahead[request]
        state.fresh.pop(request, None)
        if state.line.discard(request) and not state.line:
            del self._lined[state]

    def wake_s(self) -> float | None:
        return min((next(iter(state.fresh.values())) for state in self._lined if state.fresh), default=None)

    def hopeless(self, now_s: float, request: Request) -> str | None:
        """It errs towards admitting. If some of a class have lately overtaken the rest, this one may too."""
        state = self._of(request)
        gap_s, ahead = state.gap_s, state.ahead[request]
        if request.deadline_s is None or gap_s.count < _LEAST_ENDINGS or not state.paces_s:
            return None
        wait_s = ahead * min(gap_s.value - gap_s.deviation / math.sqrt(gap_s.weight), *state.paces_s)
        if now_s + wait_s <= request.deadline_s:
            return None
        return f"it would wait about {wait_s:.3g} s behind {ahead} others, which is past its deadline"

    def waits(self, call: Call, change: int) -> None:
        """A call has begun (1) or ceased (-1) to wait."""
        state = self._of(call.request)
        state.fresh.pop(call.request, None)
        state.calls += change
        if not (state.calls or state.line):
            state.ended_s = None

    def completed(self, now_s: float, request: Request) -> None:
        state = self._of(request)
        if state.ended_s is not None:
            state.gap_s.add(now_s - state.ended_s)
        state.ended_s = now_s if state.calls or state.line else None
        if ahead := state.ahead[request]:
            state.paces_s.append((now_s - request.arrival_s) / ahead)

    def _of(self, request: Request) -> _Class:
        return self._classes[request.name if self._by_class else ""]

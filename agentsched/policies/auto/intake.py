"""Admits a class's requests while few of its calls wait. The rest wait here, where they hold nothing.

Each class has its own line, so a flood of one never keeps another out.
"""

from agentsched.core.lines import RequestLine
from agentsched.core.policy import Admission
from agentsched.core.work import Call, Request
from agentsched.policies.auto.estimates import Mean, Table

_FIRST_CALL_S = 0.02
"""For this long a request that was admitted is expected to make a call, and counts as one that waits."""
_LEAST_ENDINGS = 8
_DOUBT = 0.8


class _Class:
    __slots__ = ("calls", "ended_s", "fresh", "gap_s", "line", "present", "weight")

    def __init__(self) -> None:
        self.line = RequestLine()
        self.fresh: dict[Request, float] = {}
        self.present = self.calls = 0
        self.weight = 0.0
        self.gap_s = Mean()
        """The time between endings while some have been waiting."""
        self.ended_s: float | None = None


class Intake(Admission):
    def __init__(self, cores: int, by_class: bool) -> None:
        self._room = max(8, 2 * cores)
        self._by_class = by_class
        self._classes = Table[str, _Class](_Class, lambda state: state.present)
        self._lined: dict[_Class, None] = {}

    def add(self, request: Request) -> None:
        state = self._of(request)
        state.present += 1
        state.line.push(request)
        self._lined[state] = None

    def take(self, now_s: float) -> Request | None:
        for state in self._lined:
            fresh = state.fresh
            while fresh and (due := next(iter(fresh.items())))[1] <= now_s:
                del fresh[due[0]]
            if state.weight + len(fresh) < self._room:
                request = state.line.pop_first()
                fresh[request] = now_s + _FIRST_CALL_S
                del self._lined[state]
                if state.line:
                    self._lined[state] = None
                return request
        return None

    def remove(self, request: Request) -> None:
        state = self._of(request)
        state.present -= 1
        state.fresh.pop(request, None)
        if state.line.discard(request) and not state.line:
            del self._lined[state]

    def wake_s(self) -> float | None:
        return min((next(iter(state.fresh.values())) for state in self._lined if state.fresh), default=None)

    def hopeless(self, now_s: float, request: Request) -> str | None:
        state = self._of(request)
        if request.deadline_s is None or state.gap_s.count < _LEAST_ENDINGS:
            return None
        ahead = state.calls + sum(other < request.id for other in state.line)
        wait_s = ahead * max(0.0, state.gap_s.value - state.gap_s.margin)
        if now_s + _DOUBT * wait_s <= request.deadline_s:
            return None
        return f"it would wait about {wait_s:.3g} s behind {ahead} others, which is past its deadline"

    def waits(self, call: Call, change: int) -> None:
        """A call has begun (1) or ceased (-1) to wait. Calls that can run as one weigh as one."""
        state = self._of(call.request)
        state.fresh.pop(call.request, None)
        state.calls += change
        state.weight = state.weight + change / call.most_together if state.calls else 0.0
        if not (state.calls or state.line):
            state.ended_s = None

    def ended(self, now_s: float, request: Request) -> None:
        state = self._of(request)
        if state.ended_s is not None:
            state.gap_s.add(now_s - state.ended_s)
        state.ended_s = now_s if state.calls or state.line else None

    def _of(self, request: Request) -> _Class:
        return self._classes[request.name if self._by_class else ""]

"""Time in the simulator."""

from collections.abc import Callable
from typing import Any

import simpy
from simpy.events import NORMAL


class _Appointment(simpy.Event):
    """An event that is triggered from birth, as a `simpy.Timeout` is, and is cheaper to make."""

    _ok = True
    _value = None

    def __init__(
        self, callbacks: list[Any], at_s: float, callback: Callable[[Any], None], argument: object
    ) -> None:
        self.callbacks = callbacks
        self.at_s = at_s
        self.callback = callback
        self.argument = argument


class SimClock:
    """SimPy's event queue, used through callbacks: a process for each request would cost far more."""

    def __init__(self) -> None:
        self._environment = simpy.Environment()
        self._callbacks = [self._fire]
        self.now_s = 0.0

    def at(self, at_s: float, callback: Callable[[Any], None], argument: object = None) -> None:
        delay_s = at_s - self._environment.now
        event = _Appointment(self._callbacks, at_s, callback, argument)
        self._environment.schedule(event, NORMAL, delay_s if delay_s > 0 else 0.0)

    def run(self) -> None:
        self._environment.run()

    def _fire(self, event: _Appointment) -> None:
        # SimPy adds a delay to its own time, which can miss the time that was asked for by a rounding error.
        if event.at_s > self.now_s:
            self.now_s = event.at_s
        event.callback(event.argument)


class Alarm:
    """One timer that can be moved. SimPy cannot cancel an event, so one that rings early is set again."""

    def __init__(self, clock: SimClock, callback: Callable[[], None]) -> None:
        self._clock = clock
        self._callback = callback
        self._at_s: float | None = None
        self._rings_s: list[float] = []  # The earliest is last.

    def set(self, at_s: float | None) -> None:
        self._at_s = at_s
        if at_s is not None and (not self._rings_s or at_s < self._rings_s[-1]):
            self._rings_s.append(at_s)
            self._clock.at(at_s, self._ring)

    def _ring(self, _: object) -> None:
        self._rings_s.pop()
        if self._at_s is not None and self._at_s <= self._clock.now_s:
            self._at_s = None
            self._callback()
        else:
            self.set(self._at_s)

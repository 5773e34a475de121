"""Time in the simulator."""

from collections.abc import Callable
from typing import Any

import simpy


class Clock:
    """SimPy's event queue, used through callbacks: a process for each request would cost far more."""

    def __init__(self) -> None:
        self._environment = simpy.Environment()
        self.now_s = 0.0

    def at(self, at_s: float, callback: Callable[[Any], None], argument: object = None) -> None:
        event = simpy.Timeout(
            self._environment, max(0.0, at_s - self._environment.now), (at_s, callback, argument)
        )
        event.callbacks.append(self._fire)

    def run(self) -> None:
        self._environment.run()

    def _fire(self, event: simpy.Event) -> None:
        # SimPy adds a delay to its own time, which can miss the time that was asked for by a rounding error.
        at_s, callback, argument = event._value
        if at_s > self.now_s:
            self.now_s = at_s
        callback(argument)


class Alarm:
    """One timer that can be moved. SimPy cannot cancel an event, so an outdated one rings unheard."""

    def __init__(self, clock: Clock, callback: Callable[[], None]) -> None:
        self._clock = clock
        self._callback = callback
        self._at_s: float | None = None

    def set(self, at_s: float | None) -> None:
        if at_s != self._at_s:
            self._at_s = at_s
            if at_s is not None:
                self._clock.at(at_s, self._ring, at_s)

    def _ring(self, at_s: float) -> None:
        if at_s == self._at_s:
            self._at_s = None
            self._callback()

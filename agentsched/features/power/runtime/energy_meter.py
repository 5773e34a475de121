"""Follows an energy counter through a run."""

import threading
import time

from agentsched.features.power.power_model import Energy
from agentsched.host.energy_counters import CounterUnavailable, EnergyCounter

IDLE_S = 1.0
"""For how long idle power is measured."""
_IDLE_STEP_S = 0.01
_POLL_S = 5.0


class EnergyMeter:
    """Call `measure_idle` while nothing runs, then `start`. A counter that fails leaves a `fault`."""

    def __init__(self, counter: EnergyCounter) -> None:
        self.names = counter.names
        self.idle_w = 0.0
        self.fault: str | None = None
        self._counter = counter
        self._lock = threading.Lock()
        self._closed = threading.Event()
        self._start = time.monotonic(), 0.0
        self._end: tuple[float, float] | None = None
        # Poll on a thread, so that an agent which blocks the event loop cannot hide a counter's wrap-around.
        self._poller = threading.Thread(target=self._poll, name="agentsched-energy", daemon=True)
        self._poller.start()

    def measure_idle(self) -> None:
        """Blocks. It times the counter from one update to another, since NVML's come 100 ms apart."""
        (began_s, last_j), updates = self._read(), []
        while time.monotonic() < began_s + IDLE_S and not self._closed.wait(_IDLE_STEP_S):
            if (reading := self._read())[1] != last_j:
                updates.append(reading)
                last_j = reading[1]
        if len(updates) < 2:
            self.fault = self.fault or "its counter does not move"  # As in some virtual machines.
        else:
            self.idle_w = (updates[-1][1] - updates[0][1]) / (updates[-1][0] - updates[0][0])

    def start(self) -> None:
        self._start = self._read()

    def energy(self, wall_s: float) -> Energy | None:
        """For a run that took `wall_s` of the time since `start`. The rest is taken to have been idle."""
        now_s, now_j = self._end or self._read()
        if self.fault is not None:
            return None
        above_j = now_j - self._start[1] - self.idle_w * (now_s - self._start[0])
        return Energy(max(0.0, self.idle_w * wall_s + above_j), max(0.0, above_j), "measured")

    def close(self) -> None:
        """`energy` can still be asked for afterwards."""
        self._closed.set()
        self._poller.join()
        self._end = self._read()
        with self._lock:
            self._counter.close()

    def _poll(self) -> None:
        while not self._closed.wait(_POLL_S):
            self._read()

    def _read(self) -> tuple[float, float]:
        with self._lock:
            try:
                joules = self._counter.joules()
            except CounterUnavailable as error:
                self.fault, joules = self.fault or str(error), 0.0
            return time.monotonic(), joules

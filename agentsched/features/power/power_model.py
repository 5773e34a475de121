"""The power model that stands in for energy counters, and a run's energy figures. See docs/simulate.md."""

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from agentsched.core.errors import InputError, check_amount, unknown

_MOST_W = 1e6


class TimeAtClock(NamedTuple):
    """The time at one clock: in all, summed over the cores that ran calls, and with an LLM call running."""

    wall_s: float = 0.0
    busy_s: float = 0.0
    llm_s: float = 0.0


class Energy(NamedTuple):
    """What one device used. `dynamic_j` is the part above its idle power."""

    total_j: float
    dynamic_j: float
    basis: Literal["measured", "modelled"]


@dataclass(frozen=True, kw_only=True)
class PowerModel:
    """A clock is a share of the full one. The idle watts are those of Raj et al.; the rest is assumed."""

    core_idle_w: float = 140 / 72
    core_busy_w: float = 3.5
    gpu_idle_w: float = 142.0
    gpu_busy_w: float = 450.0
    min_clock: float = 0.4
    min_voltage: float = 0.7
    idle_scaling: float = 0.3
    memory_stall: float = 0.6

    def __post_init__(self) -> None:
        for name, value in list(vars(self).items()):
            check_amount(name, value, zero=not name.startswith("min_"))
            if value > (most := _MOST_W if name.endswith("_w") else 1):
                raise InputError(f"{name} must be at most {most:,.0f}, not {value!r}")
            object.__setattr__(self, name, float(value))

    def changed(self, values: Mapping[str, Any] | None) -> "PowerModel":
        """This model with a user's values in place of its own. None changes nothing."""
        if values is None:
            return self
        if not isinstance(values, Mapping):
            raise InputError(f"power must be a table such as {{'gpu_idle_w': 60}}, not {values!r:.60}")
        for name in values:
            if name not in vars(self):
                raise unknown("power setting", str(name), vars(self))
        return dataclasses.replace(self, **{name: v for name, v in values.items() if v is not None})

    def pace(self, clock: float, saturation: float) -> float:
        """The speed of work at a clock, against the full one. Waiting for memory takes no longer.

        `saturation` is the share of the memory bandwidth that this work would ask for on every core.
        """
        stalled = self.memory_stall * min(1.0, saturation)
        return 1 / (stalled + (1 - stalled) / clock)

    def cpu(
        self, cores: float, spent: TimeAtClock, stays: Mapping[float, TimeAtClock], background: float = 0.0
    ) -> Energy:
        """`spent` has the run's seconds, its calls' core-seconds, and those of an LLM server's own cores.

        `stays` says how each of the three was spread over the clocks. Empty, it means the full clock.
        """

        def mean(part: int, frequency: bool) -> float:
            weights = {clock: stay[part] for clock, stay in stays.items()}
            if not any(weights.values()):
                return 1.0
            scaled = (w * self._voltage(c) ** 2 * (c if frequency else 1) for c, w in weights.items())
            return math.fsum(scaled) / math.fsum(weights.values())

        idle_s = cores * spent.wall_s * (1 - self.idle_scaling * (1 - mean(0, False)))
        busy_s = [background * spent.wall_s, spent.busy_s, spent.llm_s]
        # A server may be said to hold more cores than there are.
        room = min(1.0, cores * spent.wall_s / sum(busy_s)) if any(busy_s) else 1.0
        dynamic_j = self.core_busy_w * room * sum(s * mean(part, True) for part, s in enumerate(busy_s))
        return Energy(self.core_idle_w * idle_s + dynamic_j, dynamic_j, "modelled")

    def gpu(self, gpus: int, wall_s: float, busy_s: float) -> Energy:
        dynamic_j = gpus * self.gpu_busy_w * min(busy_s, wall_s)
        return Energy(gpus * self.gpu_idle_w * wall_s + dynamic_j, dynamic_j, "modelled")

    def _voltage(self, clock: float) -> float:
        if clock >= 1 or self.min_clock == 1:
            return 1.0
        return 1 - (1 - self.min_voltage) * min(1.0, (1 - clock) / (1 - self.min_clock))


def worked_s(summary: Mapping[str, Any], device: str) -> float:
    """For how long a run kept the average core, or GPU, at work."""
    return float((summary["utilization"][device] or 0.0) * (summary["makespan_s"] or 0.0))


def figures(summary: Mapping[str, Any], cpu: Energy | None, gpu: Energy | None) -> dict[str, Any]:
    """The keys that energy adds to a summary."""
    # By throughput, which also counts the warm-up's requests that were finished with this energy.
    served = (summary["throughput_rps"] or 0.0) * (summary["makespan_s"] or 0.0)
    parts = {"cpu": cpu, "gpu": gpu}
    both_j = cpu.dynamic_j + gpu.dynamic_j if cpu and gpu else None
    return {
        "energy_j": {name: part and part.total_j for name, part in parts.items()},
        "energy": {
            "basis": {name: part and part.basis for name, part in parts.items()},
            "dynamic_j": {name: part and part.dynamic_j for name, part in parts.items()},
            "per_request_j": {
                name: part.total_j / served if part and served else None for name, part in parts.items()
            },
            "cpu_share_of_dynamic": cpu.dynamic_j / both_j if cpu and both_j else None,
        },
    }

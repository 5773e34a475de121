"""The energy and the CPU clock of a simulated run. Without a governor, nothing here runs before its end."""

import dataclasses
from collections.abc import Mapping
from typing import Any, TypeVar

from agentsched.core.policy import Rules
from agentsched.core.scheduler import Scheduler
from agentsched.features.power import power_model
from agentsched.features.power.dvfs import GovernedScheduler
from agentsched.features.power.governors import clocks_from, governor_for, name_of
from agentsched.gpu.server import Server
from agentsched.scenario.definition import Scenario
from agentsched.sim.cpu import Cpu

T = TypeVar("T")


class ClockedCpu(Cpu[T]):
    """Cores with one clock between them. It is the scheduler's `Dial`."""

    applied = True

    def __init__(self, scenario: Scenario, held: float, workers: int) -> None:
        super().__init__(scenario.system, held, workers)
        self.clocks = clocks_from(scenario.power.min_clock)
        self._model = scenario.power
        self._busy_s = 0.0

    def turn(self, now_s: float, clock: float) -> None:
        self._advance(now_s)
        everywhere = self._system.cores / self._system.memory_bandwidth
        self._pace = lambda bandwidth: self._model.pace(clock, bandwidth * everywhere)
        self._plain_speeds.clear()
        self._plan()

    def busy_s(self, now_s: float) -> float:
        return self._busy_s + (now_s - self._now_s) * self.busy_cores()

    def llm_on_cpu(self) -> bool:
        return False

    def failed(self, error: Exception) -> None:
        raise error

    def _advance(self, now_s: float) -> None:
        self._busy_s = self.busy_s(now_s)
        super()._advance(now_s)


def machine(scenario: Scenario, rules: Rules, held: float, workers: int) -> tuple[Cpu[Any], Scheduler]:
    cores = scenario.system.cores
    if (governor := governor_for(scenario.dvfs, scenario.dvfs_target_s)) is None:
        return Cpu(scenario.system, held, workers), Scheduler(rules, cores)
    cpu = ClockedCpu[Any](scenario, held, workers)
    warmup = scenario.warmup_requests, scenario.warmup_s
    return cpu, GovernedScheduler(rules, cores, None, governor, cpu, *warmup)


def figures(
    scenario: Scenario,
    server: Server | None,
    scheduler: Scheduler,
    summary: Mapping[str, Any],
    size: tuple[float, float] | None = None,
) -> dict[str, Any]:
    """The keys that energy and DVFS add to a summary. A server's own cores are busy while its GPU is.

    A cluster's `size` is its mean number of cores, and of nodes.
    """
    system, model, wall_s = scenario.system, scenario.power, summary["makespan_s"] or 0.0
    cores, nodes = size or (system.cores, 1)
    governed = scheduler if isinstance(scheduler, GovernedScheduler) else None
    gpu_s = power_model.worked_s(summary, "gpu")
    held_s = server.held_cores * gpu_s if server else 0.0
    spent = power_model.Stay(wall_s, cores * power_model.worked_s(summary, "cpu"), held_s)
    cpu = model.cpu(cores, spent, governed.stays if governed else {}, nodes * system.background_cores)
    gpu = model.gpu(server.replicas * server.profile.gpus, wall_s, gpu_s) if server else None
    dvfs = governed.figures() if governed else None
    return power_model.figures(summary, cpu, gpu) | {"dvfs": dvfs}


def settings(scenario: Scenario) -> dict[str, Any]:
    return {
        "dvfs": name_of(scenario.dvfs),
        "dvfs_target_s": scenario.dvfs_target_s,
        "power": dataclasses.asdict(scenario.power),
    }

"""The energy and the CPU clock of a simulated run. Without a governor, nothing here runs before its end."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from agentsched.features.power import power_model
from agentsched.features.power.dvfs import Dvfs
from agentsched.features.power.governors import clocks_from, governor_for, name_of
from agentsched.gpu.server import Server
from agentsched.scenario.definition import Scenario
from agentsched.sim.driver import Simulation
from agentsched.sim.nodes import NodeCpus


class _SimulatedClock:
    """The `ClockControl` of a simulated run. All the cores of all its nodes share one clock."""

    applied = True

    def __init__(self, model: power_model.PowerModel, cpus: NodeCpus) -> None:
        self.clocks = clocks_from(model.min_clock)
        self._model = model
        self._cpus = cpus

    def turn(self, now_s: float, clock: float) -> None:
        self._cpus.set_pace(now_s, lambda saturation: self._model.pace(clock, saturation))

    def busy_s(self, now_s: float) -> float:
        return self._cpus.busy_s(now_s)

    def llm_on_cpu(self) -> bool:
        return False

    def failed(self, error: Exception) -> None:
        raise error


def attach(simulation: Simulation) -> Dvfs | None:
    """Let the scenario's governor, if it has one, set the clock."""
    scenario = simulation.scenario
    if (governor := governor_for(scenario.dvfs, scenario.dvfs_target_s)) is None:
        return None
    control = _SimulatedClock(scenario.power, simulation.cpus)
    dvfs = Dvfs(governor, control, scenario.warmup_requests, scenario.warmup_s)
    simulation.scheduler.observe(dvfs)
    return dvfs


def figures(
    scenario: Scenario,
    server: Server | None,
    dvfs: Dvfs | None,
    summary: Mapping[str, Any],
    cores: float,
    nodes: float,
) -> dict[str, Any]:
    """The keys that energy and DVFS add to a summary. A server's own cores are busy while its GPU is.

    `cores` and `nodes` are means over the run.
    """
    system, model, wall_s = scenario.system, scenario.power, summary["makespan_s"] or 0.0
    gpu_s = power_model.worked_s(summary, "gpu")
    held_s = server.held_cores * gpu_s if server else 0.0
    spent = power_model.TimeAtClock(wall_s, cores * power_model.worked_s(summary, "cpu"), held_s)
    cpu = model.cpu(cores, spent, dvfs.stays if dvfs else {}, nodes * system.background_cores)
    gpu = model.gpu(server.replicas * server.profile.gpus, wall_s, gpu_s) if server else None
    return power_model.figures(summary, cpu, gpu) | {"dvfs": dvfs.figures() if dvfs else None}


def settings(scenario: Scenario) -> dict[str, Any]:
    return {
        "dvfs": name_of(scenario.dvfs),
        "dvfs_target_s": scenario.dvfs_target_s,
        "power": dataclasses.asdict(scenario.power),
    }

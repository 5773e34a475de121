"""A yardstick for the eviction rules: Belady's, which reads each program's future from its steps."""

import math
from collections.abc import Mapping
from typing import Any

from agentsched.core.kv_history import shared
from agentsched.core.policy import Policy, Setting
from agentsched.features.kv import sim as kv
from agentsched.features.kv.eviction import WorkflowShelf
from agentsched.gpu.advised_cache import Kept
from agentsched.gpu.fleet import Fleet
from agentsched.gpu.server import Server
from agentsched.metrics.summary import Tally
from agentsched.scenario.definition import Scenario
from agentsched.scenario.demand import LlmDemand, Pause
from agentsched.sim import sources
from agentsched.sim.driver import Simulation
from agentsched.sim.offering import offer
from agentsched.sim.progress import SimRequest

_A_TURN_S = 1e9
"""A cache that is needed only after another call of its program is needed after all that are not."""

_Places = dict[int, tuple[SimRequest, int, float]]
"""For each program, the step that it has got to and when."""


def summary(scenario: Scenario, policy: Policy) -> dict[str, Any]:
    """It pins nothing and reorders no queue. With a queue in order of arrival, the latest back goes first."""
    scenario, tally = sources.adjust(scenario, kv="workflow"), Tally()
    simulation = _Foreseen(scenario, policy, tally)
    simulation.run()
    return tally.summary(policy.name, "simulated", scenario.system.cores, simulation.gpu_busy_s())


class _Foreseen(Simulation):
    def __init__(self, scenario: Scenario, policy: Policy, tally: Tally) -> None:
        system, offering = scenario.system, offer(scenario)
        server = Server.of(system.gpu, system.gpus, kv_tokens=system.kv_tokens)
        super().__init__(
            scenario, offering, policy.build(Setting(system.cores, offering.batch)), server, [tally]
        )
        self._places: _Places = {}
        self.fleet = Fleet(server.profile, server.replicas, lambda: _FurthestFirst(self._places))
        self._scheduler.watcher = kv.keeper(system, self.fleet, self._clock, self._gpu_alarm)

    def _ready(self, flight: SimRequest, index: int, after: tuple[int, ...]) -> None:
        self._places[flight.request.id] = flight, index, self._clock.now_s
        super()._ready(flight, index, after)


class _FurthestFirst(WorkflowShelf[Kept]):
    def __init__(self, places: _Places) -> None:
        super().__init__()
        self._places = places

    def scores(self, now_s: float) -> Mapping[Kept, float]:
        return {kept: self._next_use_s(program, kept) for program, own in self._live.items() for kept in own}

    def _next_use_s(self, program: int, kept: Kept) -> float:
        flight, index, at_s = self._places[program]
        for step in flight.steps[index:]:
            if isinstance(step, LlmDemand):
                if 2 * shared(kept.prompt, step.blocks) >= len(kept.prompt) > 0:
                    return at_s
                at_s += _A_TURN_S
            else:
                at_s += step.seconds if isinstance(step, Pause) else step.wait_s + step.cpu_s / step.threads
        return math.inf

"""The CPUs of a simulated run: one model for each node, and the nodes on which the LLM servers run."""

import math
from collections import Counter
from collections.abc import Callable, Iterable

from agentsched.config.node_lists import NodeSpec
from agentsched.core.work import HOME
from agentsched.scenario.definition import System
from agentsched.scenario.demand import ToolDemand
from agentsched.sim.cpu import Cpu, Processors
from agentsched.sim.sim_request import Work

_SHORTEST_SAMPLE_S = 0.1
"""As in `host.load`: a real driver cannot measure busy cores over less."""


def nodes_of(system: System) -> list[NodeSpec]:
    """One machine is the single node `HOME`."""
    return system.members or [NodeSpec(HOME, system.cores)]


def hosts(system: System, replicas: int) -> Counter[NodeSpec]:
    """How many LLM servers each node runs. They are dealt in turn over the nodes that stay throughout."""
    lasting = [node for node in nodes_of(system) if node.lasts]
    return Counter(lasting[number % len(lasting)] for number in range(replicas if lasting else 0))


class NodeCpus:
    """A tool call runs on its own node. An LLM call is tokenised and detokenised on a server's node."""

    def __init__(self, system: System, replicas: int, host_cores: float, workers: int = 0) -> None:
        self.nodes = nodes_of(system)
        self.held = {node: count * host_cores for node, count in hosts(system, replicas).items()}
        """The cores that LLM servers use, for each node that has one."""
        self.next_s: float | None = None
        self._system = system
        self._workers_a_core = workers / system.total_cores
        self._hosts = [node.name for node in self.held]
        self._cpus = {node.name: self._cpu(node) for node in self.nodes if not node.joined_s}
        self._pace: Callable[[float], float] | None = None
        self._departed_busy_s = 0.0

    def processors(self) -> Processors[Work]:
        """What to give CPU jobs to. With one node throughout there is no choice of node to pay for."""
        return self._cpus[self.nodes[0].name] if len(self.nodes) == 1 and self.nodes[0].lasts else self

    def reserved(self, node: NodeSpec) -> int:
        """The whole cores of the node that the scheduler is to leave to LLM servers."""
        return math.floor(self.held.get(node, 0.0) + 0.5)

    def join(self, now_s: float, node: NodeSpec) -> None:
        self._cpus[node.name] = cpu = self._cpu(node)
        cpu.set_pace(now_s, self._pace)

    def leave(self, now_s: float, node: NodeSpec) -> None:
        """Remove its calls first."""
        self._departed_busy_s += self._cpus.pop(node.name).busy_s(now_s)

    def add(self, now_s: float, demand: ToolDemand, owner: Work) -> None:
        self._of(owner).add(now_s, demand, owner)
        self._plan()

    def remove(self, now_s: float, owner: Work) -> tuple[float, float]:
        if owner.call.kind == "llm" and not self._hosts:
            return 0.0, 0.0
        spent_s = self._of(owner).remove(now_s, owner)
        self._plan()
        return spent_s

    def finish(self) -> list[tuple[Work, float, float]]:
        ended = [each for cpu in self._cpus.values() if cpu.next_s == self.next_s for each in cpu.finish()]
        self._plan()
        return ended

    def set_pace(self, now_s: float, pace: Callable[[float], float]) -> None:
        """For every node, including those that join later."""
        self._pace = pace
        for cpu in self._cpus.values():
            cpu.set_pace(now_s, pace)
        self._plan()

    def busy_s(self, now_s: float) -> float:
        busy_s = self._departed_busy_s
        for cpu in self._cpus.values():
            busy_s += cpu.busy_s(now_s)
        return busy_s

    def peak_rate(self, nodes: Iterable[NodeSpec] | None = None) -> float:
        """That of these nodes together, by default of those at the start."""
        if nodes is None:
            nodes = (node for node in self.nodes if node.is_there(0.0))
        return sum(self._cpu(node).peak_rate() for node in nodes)

    def _cpu(self, node: NodeSpec) -> Cpu[Work]:
        system = self._system
        own = system.model_copy(
            update={
                "nodes": None,
                "cores": node.cores,
                "cpu_speed": system.cpu_speed * node.speed,
                "memory_bandwidth": system.memory_bandwidth * max(1.0, node.cores / system.cores),
            }
        )
        return Cpu(own, self.held.get(node, 0.0), round(self._workers_a_core * node.cores))

    def _of(self, work: Work) -> Cpu[Work]:
        call = work.call
        return self._cpus[call.node or self._hosts[call.request.id % len(self._hosts)]]

    def _plan(self) -> None:
        self.next_s = min((cpu.next_s for cpu in self._cpus.values() if cpu.next_s is not None), default=None)


class BusyCores:
    """The mean number of busy cores over all nodes, sampled as `host.load.CoreWatch` does on a real host."""

    def __init__(self, cpus: NodeCpus) -> None:
        self._cpus = cpus
        self._at_s = self._busy_s = 0.0

    def begin(self, now_s: float) -> None:
        """Start a new sample, unless the current one has only just begun."""
        if now_s - self._at_s > 2 * _SHORTEST_SAMPLE_S:
            self._at_s, self._busy_s = now_s, self._cpus.busy_s(now_s)

    def mean(self, now_s: float) -> float | None:
        if (elapsed_s := now_s - self._at_s) < _SHORTEST_SAMPLE_S:
            return None
        return (self._cpus.busy_s(now_s) - self._busy_s) / elapsed_s

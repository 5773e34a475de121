"""The CPUs of a cluster: one model for each node, and the nodes on which the LLM servers run."""

from collections import Counter
from collections.abc import Iterable
from heapq import heapify

from agentsched.config.node_lists import NodeSpec
from agentsched.scenario.definition import System
from agentsched.scenario.demand import ToolDemand
from agentsched.sim.cpu import Cpu
from agentsched.sim.progress import Work


def hosts(system: System, replicas: int) -> Counter[NodeSpec]:
    """How many LLM servers each node runs. They are dealt in turn over the nodes that stay throughout."""
    lasting = [node for node in system.members if node.lasts]
    return Counter(lasting[number % len(lasting)] for number in range(replicas if lasting else 0))


class _NodeCpu(Cpu[Work]):
    def remove(self, now_s: float, owner: Work) -> tuple[float, float]:
        self._advance(now_s)
        for group in self._groups.values():
            if mark := next((mark for mark in group.marks if mark[2] is owner), None):
                _, _, _, threads, on_core_s, queued_s = mark
                spent_s = threads * (group.on_core_s - on_core_s), group.queued_s - queued_s
                group.marks.remove(mark)
                heapify(group.marks)
                group.threads -= threads
                if not group.marks:
                    del self._groups[group.key]
                self._plan()
                return spent_s
        return 0.0, 0.0


class NodeCpus:
    """A tool call runs on its own node, and the text of an LLM call is handled beside a server."""

    def __init__(self, system: System, replicas: int, host_cores: float, workers: int = 0) -> None:
        self.held = {node: count * host_cores for node, count in hosts(system, replicas).items()}
        self.next_s: float | None = None
        self._system = system
        self._workers_a_core = workers / system.total_cores
        self._hosts = [node.name for node in self.held]
        self._cpus: dict[str, _NodeCpu] = {}

    def join(self, node: NodeSpec) -> None:
        self._cpus[node.name] = self._cpu(node)

    def leave(self, node: NodeSpec) -> None:
        """Remove its calls first."""
        del self._cpus[node.name]

    def add(self, now_s: float, demand: ToolDemand, owner: Work) -> None:
        self._of(owner).add(now_s, demand, owner)
        self._plan()

    def remove(self, now_s: float, owner: Work) -> tuple[float, float]:
        """Cut its job short. Returns its CPU time and its time in the run queue, which are 0 with no job."""
        if owner.call.node is None and not self._hosts:
            return 0.0, 0.0
        spent_s = self._of(owner).remove(now_s, owner)
        self._plan()
        return spent_s

    def finish(self) -> list[tuple[Work, float, float]]:
        ended = [each for cpu in self._cpus.values() if cpu.next_s == self.next_s for each in cpu.finish()]
        self._plan()
        return ended

    def busy_cores(self) -> float:
        return sum(cpu.busy_cores() for cpu in self._cpus.values())

    def peak_rate(self, nodes: Iterable[NodeSpec] | None = None) -> float:
        """That of these nodes together, by default of those at the start."""
        if nodes is None:
            nodes = (node for node in self._system.members if node.is_there(0.0))
        return sum(self._cpu(node).peak_rate() for node in nodes)

    def _cpu(self, node: NodeSpec) -> _NodeCpu:
        system = self._system
        own = system.model_copy(
            update={
                "nodes": None,
                "cores": node.cores,
                "cpu_speed": system.cpu_speed * node.speed,
                "memory_bandwidth": system.memory_bandwidth * max(1.0, node.cores / system.cores),
            }
        )
        return _NodeCpu(own, self.held.get(node, 0.0), round(self._workers_a_core * node.cores))

    def _of(self, work: Work) -> _NodeCpu:
        call = work.call
        return self._cpus[call.node or self._hosts[call.request.id % len(self._hosts)]]

    def _plan(self) -> None:
        self.next_s = min((cpu.next_s for cpu in self._cpus.values() if cpu.next_s is not None), default=None)

"""What a tool call needs besides the policy's word: a worker, and on a cluster room on a node.

A call that lacks one is parked here, and holds no core. When a worker is free it is recalled: the policy is
asked about it again. One that has closed a node to others starts unasked once there is room, so that its wait
is never in vain.
"""

import sys
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field

from agentsched.core.lines import CallLine
from agentsched.core.placement import Nodes
from agentsched.core.policy import Rules, Usage
from agentsched.core.work import Call
from agentsched.metrics.summary import bounded_name


@dataclass(slots=True)
class _Pool:
    slots: int = 0
    running: int = 0
    recalled: int = 0
    parked: CallLine = field(default_factory=CallLine)


class Resources:
    def __init__(self, rules: Rules, cores: int) -> None:
        self.cores = cores
        self.reserved = 0
        self.usage = Usage(cores)
        self.nodes: Nodes | None = None
        self.pools: dict[str | None, _Pool] = {}
        """Under None are the calls that need no worker and have found no node."""
        self.worker_waits: Counter[str] = Counter()
        """For each call name, how many calls the policy would have started but for a worker."""
        self._rules = rules
        self._counts_cores = rules.tool_threads is not None

    def resize(self, pool: str, slots: int | Mapping[str, int]) -> None:
        """The pool's live workers can now run this many calls at once, the running ones included.

        With nodes, there is a number for each node on which the pool may have workers.
        """
        if not isinstance(slots, int):
            assert self.nodes is not None
            self.nodes.resize(pool, slots)
            slots = sum(slots.values())
        elif self.nodes is not None and not slots:
            self.nodes.resize(pool, {})
        self._pool(pool).slots = slots
        if not slots and not self.demand(pool):
            del self.pools[pool]

    def reserve(self, cores: int, node: str | None = None) -> None:
        """Something else, such as an LLM on the CPU, now holds this many cores. Tools always keep one."""
        if self.nodes is None:
            self.reserved = cores
        else:
            self.nodes.hold(node, cores)
        self._count_cores()

    def set_cores(self, cores: int) -> None:
        """The one machine now gives this run so many cores. Calls that are running go on."""
        if cores != self.cores:
            self.cores = cores
            self._rules.admission.cores_changed(max(1, cores))
        self._count_cores()

    def set_node(self, name: str, cores: int) -> None:
        """A node has joined, or its budget has changed. With 0 it has left: report its calls done.

        From the first of these on, which must come before any call, the nodes' cores are all there are.
        """
        self.nodes = self.nodes or Nodes(self._counts_cores, self._rules.dispatch.weight)
        self.nodes.set(name, cores)
        self.set_cores(self.nodes.cores)

    def demand(self, pool: str) -> int:
        """How many of the pool's slots the policy would use now if there were enough."""
        state = self._pool(pool)
        return state.running + state.recalled + len(state.parked) + len(self._claimants(pool))

    def demand_by_node(self, pool: str, nodes: Collection[str]) -> dict[str, int]:
        """The same for each of these nodes, or nothing if no call is parked."""
        parked, claimants = self._pool(pool).parked, self._claimants(pool)
        if self.nodes is None or (call := claimants[0] if claimants else parked.first()) is None:
            return {}
        return self.nodes.demand(call, len(parked) + len(claimants), nodes)

    def claim(self, call: Call, chosen: bool = True) -> bool:
        """Give the call what it needs, or park it. `chosen` says that the policy has just taken it."""
        pool = self._pool(call.pool)
        if self.nodes is None:
            answer = "placed" if pool.running < pool.slots else "worker"
        else:
            answer = self.nodes.place(call, chosen)
        if answer == "placed":
            pool.running += call.pool is not None
            return True
        call.state = "parked"
        if answer == "claimed":
            self._count_cores()
        else:
            pool.parked.push(call)
        if answer == "worker" and not call.waited_for_worker:
            call.waited_for_worker = True
            self.worker_waits[bounded_name(call.name, self.worker_waits)] += 1
        return False

    def release(self, call: Call) -> None:
        if call.pool is not None:
            self.pools[call.pool].running -= 1
        if self.nodes is not None:
            self.nodes.release(call)

    def forget(self, call: Call) -> None:
        """The call is parked or recalled, and is about to be neither."""
        if call.state == "parked":
            self._pool(call.pool).parked.discard(call)
        else:
            self._pool(call.pool).recalled -= 1

    def due(self, nodes: Nodes) -> Iterator[Call]:
        """The calls that had closed a node and now have their place. Start each before asking for more."""
        nodes.reweigh()
        yield from (call for call in nodes.reopen() if self.claim(call, chosen=False))
        self._count_cores()
        if (homeless := self._pool(None)).parked:
            homeless.slots = self.cores and (nodes.idle() + 1 if self._counts_cores else sys.maxsize)

    def recall(self) -> list[Call]:
        calls = []
        for pool in self.pools.values():
            while pool.running + pool.recalled < pool.slots and (call := pool.parked.pop_first()):
                call.state = "recalled"
                pool.recalled += 1
                calls.append(call)
        return calls

    def _claimants(self, pool: str) -> list[Call]:
        return [] if self.nodes is None else [call for call in self.nodes.claimants() if call.pool == pool]

    def _count_cores(self) -> None:
        self.usage.cores = max(1, self.cores - self.reserved if self.nodes is None else self.nodes.budget())

    def _pool(self, name: str | None) -> _Pool:
        if name not in self.pools:
            self.pools[name] = _Pool()
        return self.pools[name]

"""Which node runs a tool call that the policy has chosen to start.

A policy sees all the cores as one budget. Each call goes to the node that it would fill least, among those
with a free worker. If the policy counts cores, each node also keeps to its own:

- A call waits rather than overfill a node, unless the policy is overfilling the whole cluster on purpose.
- A call of several threads may find its cores scattered. It then reserves one node, which takes no other
  call, and starts as soon as any node has room. The reserved node's idle cores leave the policy's budget, or
  the policy would spend them on other nodes.
- A call with more threads than any node has cores counts as filling one of the largest.
"""

import math
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Literal

from agentsched.core.work import Call

_LEEWAY = 0.499
"""Weights are estimates, so a load that rounds to the node's cores is within its budget."""
_LEAST_WEIGHT = 0.001


@dataclass(slots=True, eq=False)
class _Node:
    name: str
    cores: int = 0
    held: int = 0
    budget: int = 1
    load: float = 0.0
    calls: int = 0
    running: Counter[str | None] = field(default_factory=Counter)

    @property
    def room(self) -> float:
        return self.budget + _LEEWAY - self.load

    def size(self, cores: int, held: int) -> None:
        self.cores, self.held, self.budget = cores, held, max(1, cores - held)


class Placement:
    def __init__(self, strict: bool, weight: Callable[[Call], float]) -> None:
        """`strict` says that the policy counts cores, and `weight` how many it expects a call to use."""
        self._strict = strict
        self._weight = weight
        self._nodes: dict[str, _Node] = {}
        self._slots: dict[str, dict[str, int]] = {}
        self._placed: dict[str, dict[Call, tuple[_Node, float]]] = {}
        """The running calls of each tool, oldest first."""
        self._reserved_by: dict[_Node, Call] = {}

    @property
    def cores(self) -> int:
        return sum(node.cores for node in self._nodes.values())

    @property
    def names(self) -> Collection[str]:
        return self._nodes.keys()

    @property
    def reserved(self) -> int:
        return sum(node.held for node in self._nodes.values())

    def budget(self) -> int:
        """The cores that the policy may use now."""
        reserved_by = self._reserved_by
        return sum(
            min(node.budget, round(node.load)) if node in reserved_by else node.budget
            for node in self._nodes.values()
        )

    def idle(self) -> int:
        return sum(max(0, int(node.room)) for node in self._nodes.values())

    def set(self, name: str, cores: int) -> None:
        if cores:
            node = self._nodes.setdefault(name, _Node(name))
            node.size(cores, node.held)
        else:
            self._nodes.pop(name, None)

    def hold(self, name: str, cores: int) -> None:
        if name in self._nodes:
            self._nodes[name].size(self._nodes[name].cores, cores)

    def resize(self, pool: str, slots: Mapping[str, int]) -> None:
        if any(slots.values()):
            self._slots[pool] = dict(slots)
        else:
            self._slots.pop(pool, None)

    def narrow(self, call: Call) -> None:
        """Cut a call's threads to one node's cores, so that the policy keeps none free on other nodes."""
        if self._strict and len(self._nodes) > 1:
            nodes = self._allowed(call.pool) or self._nodes.values()
            call.threads = min(call.threads, max(node.budget for node in nodes))

    def place(
        self, call: Call, chosen: bool = True, among: Collection[str] | None = None
    ) -> Literal["placed", "claimed", "worker", "room"]:
        """Sets `call.node`, or reserves a node for the call, or says what it lacks.

        Only a call that the policy has just `chosen` may overfill the cluster. `among` limits the nodes.
        """
        allowed, reserved_by, weight = self._allowed(call.pool), self._reserved_by, self._weight(call)
        if among is not None:
            allowed = [node for node in allowed if node.name in among]
        free = others = [node for node in allowed if node not in reserved_by] if reserved_by else allowed
        if call.pool is not None and others:
            slots = self._slots[call.pool]
            free = [node for node in others if node.running[call.pool] < slots[node.name]]
        if not free:
            if call.pool is None or (allowed and not others):
                return "room"
            # A tool that only some nodes can run may find those full while the policy sees idle cores.
            full = self._strict and allowed and all(min(weight, node.budget) > node.room for node in others)
            return "room" if full and not self._overfilled_by(weight) else "worker"
        if self._strict:
            need = weight if weight <= 1 else min(weight, max(node.budget for node in allowed))
            if fitting := [node for node in free if need <= node.room]:
                free = fitting
            elif not (chosen and self._overfilled_by(weight)):
                if call.threads > 1 and (large := [node for node in free if need <= node.budget]):
                    reserved_by[max(large, key=lambda node: node.room)] = call
                    return "claimed"
                return "worker" if any(need <= node.room for node in others) else "room"
        node = min(free, key=lambda node: (node.load + weight) / node.budget)
        node.load += weight
        node.calls += 1
        node.running[call.pool] += 1
        self._placed.setdefault(call.name, {})[call] = node, weight
        call.node = node.name
        return "placed"

    def release(self, call: Call) -> None:
        node, weight = self._placed[call.name].pop(call)
        if not self._placed[call.name]:
            del self._placed[call.name]
        node.calls -= 1
        node.load = node.load - weight if node.calls else 0.0
        node.running[call.pool] -= 1
        if not node.running[call.pool]:
            del node.running[call.pool]

    def reweigh(self) -> None:
        """Update the running calls' weights, since a policy may learn meanwhile that a tool mostly waits."""
        for calls in self._placed.values():
            oldest = next(iter(calls))
            if self._weight(oldest) != calls[oldest][1]:
                for call, (node, before) in calls.items():
                    calls[call] = node, (weight := self._weight(call))
                    node.load += weight - before

    def claimants(self) -> list[Call]:
        """The calls that have reserved a node and are still wanted, in the order in which they first did."""
        return [call for call in self._reserved_by.values() if call.state == "parked"]

    def reopen(self) -> list[Call]:
        """End every reservation. Place the calls that this returns before any other."""
        claimants, self._reserved_by = self.claimants(), {}
        return claimants

    def demand(self, call: Call, calls: int, names: Collection[str]) -> dict[str, int]:
        """The slots of the call's pool that each of these nodes would use, if so many like it could start."""
        nodes = sorted((self._nodes[name] for name in names if name in self._nodes), key=lambda n: -n.room)
        if not nodes:
            return {}
        cores = sum(node.budget for node in nodes)
        need = max(_LEAST_WEIGHT, min(self._weight(call), max(node.budget for node in nodes)))
        more, waiting = dict.fromkeys(nodes, 0), calls
        # A fair share first: one node has room for any number of calls that mostly wait.
        for fair in (True, False):
            for node in nodes:
                share = math.ceil(waiting * node.budget / cores) if fair else calls
                added = max(0, min(calls, share, int(node.room / need) - more[node]))
                more[node], calls = more[node] + added, calls - added
        if calls and not self._strict:
            for node in nodes:
                more[node] += math.ceil(calls * node.budget / cores)
        elif calls:  # One extra worker, to be ready for the next free core or to overtake.
            first = next(node for node in nodes if need <= node.budget)
            more[first] = max(more[first], 1)
        return {node.name: node.running[call.pool] + count for node, count in more.items()}

    def _allowed(self, pool: str | None) -> list[_Node]:
        if pool is None:
            return list(self._nodes.values())
        return [self._nodes[name] for name in self._slots.get(pool, ()) if name in self._nodes]

    def _overfilled_by(self, weight: float) -> bool:
        """Whether the cluster has no room for it, wherever the workers are."""
        rooms = [node.room for node in self._nodes.values() if node not in self._reserved_by]
        if weight <= 1:
            return all(weight > room for room in rooms)
        loaded = any(node.calls for node in self._nodes.values())
        return loaded and weight > sum(room - _LEEWAY for room in rooms) + _LEEWAY

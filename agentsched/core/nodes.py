"""Which node runs a tool call that the policy has chosen to start.

A policy sees all the cores as one budget. Each call goes to the node that it would fill least, among those
with a free worker. If the policy counts cores, each node also keeps to its own:

- A call waits rather than overfill a node, unless the policy is overfilling the whole cluster on purpose.
- A call of several threads may find its cores scattered. It then closes one node to others until that has
  room. The closed node's idle cores leave the budget, or the policy would spend them elsewhere.
"""

import math
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Literal

from agentsched.core.work import Call

_LEEWAY = 0.499
"""Weights are estimates, so a load that rounds to the node's cores is within its budget."""


@dataclass(slots=True, eq=False)
class _Node:
    name: str
    cores: int
    held: int = 0
    load: float = 0.0
    calls: int = 0
    running: Counter[str | None] = field(default_factory=Counter)

    @property
    def budget(self) -> int:
        return max(1, self.cores - self.held)

    @property
    def room(self) -> float:
        return self.budget + _LEEWAY - self.load


class Nodes:
    def __init__(self, strict: bool) -> None:
        """`strict` says that the policy counts cores."""
        self._strict = strict
        self._nodes: dict[str, _Node] = {}
        self._slots: dict[str, Mapping[str, int]] = {}
        self._placed: dict[Call, tuple[_Node, float]] = {}
        self._closed: dict[_Node, tuple[Call, float]] = {}

    @property
    def cores(self) -> int:
        return sum(node.cores for node in self._nodes.values())

    def budget(self) -> int:
        """The cores that the policy may use now."""
        closed = self._closed
        return sum(
            min(node.budget, round(node.load)) if node in closed else node.budget
            for node in self._nodes.values()
        )

    def set(self, name: str, cores: int) -> None:
        if cores:
            self._nodes.setdefault(name, _Node(name, cores)).cores = cores
        elif (node := self._nodes.pop(name, None)) is not None:
            self._closed.pop(node, None)

    def hold(self, name: str | None, cores: int) -> None:
        if name in self._nodes:
            self._nodes[name].held = cores

    def resize(self, pool: str, slots: Mapping[str, int]) -> None:
        if any(slots.values()):
            self._slots[pool] = slots
        else:
            self._slots.pop(pool, None)

    def place(self, call: Call, weight: float) -> Literal["placed", "worker", "room"]:
        """Sets `call.node`, or says what the call lacks."""
        allowed = self._allowed(call.pool)
        closed = self._closed
        others = [node for node in allowed if node not in closed or closed[node][0] is call]
        free = [node for node in others if self._has_worker(node, call.pool)]
        if not free:
            return "worker" if call.pool is not None and (others or not allowed) else "room"
        if self._strict:
            # A call with more threads than any node has cores runs alone on one of the largest.
            need = min(weight, max(node.budget for node in allowed))
            if fitting := [node for node in free if need <= node.room]:
                free = fitting
            elif not self._overfilled_by(weight):
                if weight > 1:
                    self._close_one(call, need, free)
                return "worker" if any(need <= node.room for node in others) else "room"
        node = min(free, key=lambda node: (node.load + weight) / node.budget)
        if closed:
            self._closed = {other: claim for other, claim in closed.items() if claim[0] is not call}
        node.load += weight
        node.calls += 1
        node.running[call.pool] += 1
        self._placed[call], call.node = (node, weight), node.name
        return "placed"

    def release(self, call: Call) -> None:
        node, weight = self._placed.pop(call)
        node.calls -= 1
        node.load = node.load - weight if node.calls else 0.0
        node.running[call.pool] -= 1
        if not node.running[call.pool]:
            del node.running[call.pool]

    def reopen(self) -> None:
        """Open the nodes that now have room for their call, or whose call has gone."""
        self._closed = {
            node: (call, need)
            for node, (call, need) in self._closed.items()
            if call.state != "gone" and node.calls and need > node.room
        }

    def demand(self, pool: str, calls: int, weight: float, names: Collection[str]) -> dict[str, int]:
        """The pool's slots that each of these nodes would use, if `calls` more could start."""
        nodes = sorted((self._nodes[name] for name in names if name in self._nodes), key=lambda n: -n.room)
        if not nodes:
            return {}
        cores, need = sum(node.budget for node in nodes), min(weight, max(node.budget for node in nodes))
        wanted = {}
        for node in nodes:
            more = min(calls, max(0, int(node.room / need)))
            wanted[node.name], calls = node.running[pool] + more, calls - more
        if calls and not self._strict:
            for node in nodes:
                wanted[node.name] += math.ceil(calls * node.budget / cores)
        elif calls:  # One to be ready for the next free core, or to overtake.
            first = next(node for node in nodes if need <= node.budget)
            wanted[first.name] = max(wanted[first.name], first.running[pool] + 1)
        return wanted

    def _allowed(self, pool: str | None) -> list[_Node]:
        if pool is None:
            return list(self._nodes.values())
        return [self._nodes[name] for name in self._slots.get(pool, ()) if name in self._nodes]

    def _has_worker(self, node: _Node, pool: str | None) -> bool:
        return pool is None or node.running[pool] < self._slots[pool][node.name]

    def _overfilled_by(self, weight: float) -> bool:
        """Whether the cluster has no room for it, wherever the workers are."""
        rooms = [node.room for node in self._nodes.values() if node not in self._closed]
        if weight <= 1:
            return all(weight > room for room in rooms)
        loaded = any(node.calls for node in self._nodes.values())
        return loaded and weight > sum(room - _LEEWAY for room in rooms) + _LEEWAY

    def _close_one(self, call: Call, need: float, free: list[_Node]) -> None:
        large = [node for node in free if need <= node.budget]
        if large and all(claimant is not call for claimant, _ in self._closed.values()):
            self._closed[max(large, key=lambda node: node.room)] = call, need

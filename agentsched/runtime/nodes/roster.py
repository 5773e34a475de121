"""Keeps one run's scheduler and pools in step with the nodes, and records when each joined and left."""

import math
import time
from collections import deque
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from agentsched.runtime.leases import LeaseDriver
from agentsched.runtime.nodes.node import Node, NodeSet
from agentsched.runtime.pools.pool_set import Pools

_REMEMBERED = 1000
"""Of the nodes that have left. A service on spot machines would otherwise remember them for ever."""


@dataclass
class _Stay:
    name: str
    label: str
    cores: int
    joined_s: float
    left_s: float = math.inf


class Roster:
    def __init__(self, nodes: NodeSet, driver: LeaseDriver, pools: Pools) -> None:
        self._nodes, self._driver, self._pools = nodes, driver, pools
        self._present = {node: _stay(node) for node in nodes.live}
        self._past: deque[_Stay] = deque(maxlen=_REMEMBERED)
        nodes.listeners.append(self._changed)

    def close(self) -> None:
        with suppress(ValueError):  # The cluster has closed first.
            self._nodes.listeners.remove(self._changed)

    def figures(self, origin_s: float) -> list[dict[str, Any]]:
        """For a summary. `origin_s` is when the run began."""
        return [
            {
                "name": stay.name,
                "cores": stay.cores,
                "joined_s": max(0.0, stay.joined_s - origin_s),
                "left_s": None if stay.left_s == math.inf else stay.left_s - origin_s,
            }
            for stay in self._stays(origin_s)
        ]

    def mean_cores(self, origin_s: float) -> float:
        now_s = time.monotonic()
        stays = self._stays(origin_s)
        core_s = sum(stay.cores * (min(now_s, stay.left_s) - max(origin_s, stay.joined_s)) for stay in stays)
        return max(1e-9, core_s / (now_s - origin_s))

    def notes(self, origin_s: float) -> list[str]:
        notes = list(self._nodes.refused.values())
        for stay in self._stays(origin_s):
            if stay.joined_s > origin_s:
                notes.append(f"The node {stay.label} joined at {stay.joined_s - origin_s:.1f} s.")
            if stay.left_s < math.inf:
                notes.append(f"The node {stay.label} was lost at {stay.left_s - origin_s:.1f} s.")
        return [*notes, *self._pools.refusals()]

    def _stays(self, origin_s: float) -> list[_Stay]:
        stays = (stay for stay in (*self._past, *self._present.values()) if stay.left_s > origin_s)
        return sorted(stays, key=lambda stay: stay.joined_s)

    def _changed(self, node: Node) -> None:
        self._driver.scheduler.resources.set_node(node.name, 0 if node.gone else node.cores)
        if node.gone:
            self._past.append(stay := self._present.pop(node))
            stay.left_s = time.monotonic()
            self._pools.left(node)
        else:
            self._present[node] = _stay(node)
            self._pools.joined()
        self._driver.act()


def _stay(node: Node) -> _Stay:
    return _Stay(node.name, str(node), node.capacity, time.monotonic())

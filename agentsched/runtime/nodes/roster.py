"""Keeps one run's scheduler and pools in step with the cluster, and remembers who took part."""

import math
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from agentsched.core.scheduler import Scheduler
from agentsched.runtime.nodes.membership import Membership
from agentsched.runtime.nodes.remote_node import RemoteNode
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
    def __init__(
        self, cluster: Membership, scheduler: Scheduler, pools: Pools, act: Callable[[], None]
    ) -> None:
        self._cluster, self._scheduler, self._pools, self._act = cluster, scheduler, pools, act
        self._present: dict[RemoteNode, _Stay] = {}
        self._past: deque[_Stay] = deque(maxlen=_REMEMBERED)
        scheduler.resources.set_node("", 0)  # There are nodes, even if none is left.
        for node in cluster.nodes:
            self._enter(node)
        cluster.listener = self._changed

    def close(self) -> None:
        self._cluster.listener = None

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
        notes = list(self._cluster.refused.values())
        for stay in self._stays(origin_s):
            if stay.joined_s > origin_s:
                notes.append(f"The node {stay.label} joined at {stay.joined_s - origin_s:.1f} s.")
            if stay.left_s < math.inf:
                notes.append(f"The node {stay.label} was lost at {stay.left_s - origin_s:.1f} s.")
        return [*notes, *self._pools.refusals()]

    def _stays(self, origin_s: float) -> list[_Stay]:
        stays = (stay for stay in (*self._past, *self._present.values()) if stay.left_s > origin_s)
        return sorted(stays, key=lambda stay: stay.joined_s)

    def _enter(self, node: RemoteNode) -> None:
        self._present[node] = _Stay(node.name, str(node), node.capacity, time.monotonic())
        self._scheduler.resources.set_node(node.name, node.cores)

    def _changed(self, node: RemoteNode) -> None:
        if node.gone:
            self._past.append(stay := self._present.pop(node))
            stay.left_s = time.monotonic()
            self._scheduler.resources.set_node(node.name, 0)
            self._pools.left(node)
        else:
            self._enter(node)
            self._pools.joined()
        self._act()

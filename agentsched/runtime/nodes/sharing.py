"""Keeps a long-lived driver within its share of each node, as `runtime.sharing` does on one machine."""

import asyncio
import math
from collections import deque
from contextlib import suppress

from agentsched.runtime.driver import Driver
from agentsched.runtime.nodes.membership import Membership
from agentsched.runtime.nodes.remote_node import NodeLost, RemoteNode
from agentsched.runtime.sharing import IDLE_WORKER_S

_TICK_S = 0.5
_REMEMBERED_TICKS = 3


class NodeSharing:
    def __init__(self, cluster: Membership, driver: Driver) -> None:
        self._cluster, self._driver = cluster, driver
        self._demands: deque[float] = deque(maxlen=_REMEMBERED_TICKS)
        self._asking: dict[RemoteNode, asyncio.Task[None]] = {}
        self._timer: asyncio.TimerHandle | None = None

    @property
    def tenants(self) -> int:
        return max((node.tenants for node in list(self._cluster.nodes)), default=1)

    async def begin(self) -> None:
        """Until `follow` it wants all the cores, which gets it an even share."""
        await asyncio.gather(*(self._ask_for(node, 1.0) for node in self._cluster.nodes))

    def follow(self) -> None:
        """From now on, ask each node for its part of what the driver could use."""
        self._timer = asyncio.get_running_loop().call_later(_TICK_S, self.follow)
        capacity = sum(node.capacity for node in self._cluster.nodes) or 1
        self._demands.append(self._driver.scheduler.wanted_cores(capacity) / capacity)
        self._asking = {node: task for node, task in self._asking.items() if not task.done()}
        for node in self._cluster.nodes:
            if node not in self._asking:  # A silent node must not hold up the others.
                self._asking[node] = asyncio.create_task(self._ask_for(node, max(self._demands)))

    def close(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        for task in self._asking.values():
            task.cancel()

    async def _ask_for(self, node: RemoteNode, part: float) -> None:
        with suppress(NodeLost):
            demand = math.ceil(part * node.capacity)
            cores, node.tenants = await node.ask("share", node.cpus, node.capacity, demand)
            if cores != node.cores and not node.gone:
                node.cores = cores
                self._driver.scheduler.resources.set_node(node.name, cores)
                self._driver.act()
            if node.tenants > 1:
                self._driver.calls.pools.trim(node, max(cores, node.capacity // node.tenants), IDLE_WORKER_S)

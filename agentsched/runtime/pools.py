"""Which workers run which tool, and how many of them memory allows."""

import asyncio
from collections.abc import Hashable, Iterable
from typing import Any

from agentsched.core.policy import Rules
from agentsched.host import memory
from agentsched.runtime.actors import Surroundings
from agentsched.runtime.pool import Owner, Pool
from agentsched.runtime.tools import Tool

_MEMORY_SHARE = 0.6
"""The share of the available memory that idle workers may take. The rest is for their calls."""
_UNMEASURED_BYTES = 200 << 20


class Pools:
    def __init__(self, surroundings: Surroundings, cores: int, max_workers: int | None, owner: Owner) -> None:
        self._surroundings = surroundings
        self._cores = cores
        self._max_workers = max_workers
        self._owner = owner
        self._pools: dict[Hashable, Pool] = {}
        self._budget_bytes = _MEMORY_SHARE * memory.available_bytes()
        self.workers_at_close = 0
        self.limited_by: str | None = None
        """What kept a pool from growing, if anything has."""

    @property
    def workers(self) -> int:
        return sum(len(pool.members) for pool in list(self._pools.values()))

    def of(self, tool: Tool[..., Any], *, alone: bool = False) -> Pool:
        """The tool's pool. With `alone`, one where the call has a process to itself."""
        threaded = tool.releases_gil and not alone
        key = (tool.setup if isinstance(tool.setup, Hashable) else id(tool.setup), tool.threads, threaded)
        if key not in self._pools:
            name = f"{tool.name}#{len(self._pools)}"
            self._pools[key] = Pool(name, tool, threaded, self._surroundings, self._owner)
        return self._pools[key]

    async def warm(self, tools: Iterable[Tool[..., Any]], rules: Rules, requests: int) -> None:
        """Start the workers that the policy can keep busy with this many requests at once."""
        wanted: dict[Pool, int] = {}
        for tool in tools:
            pool = self.of(tool)
            pool.code(tool)
            wanted[pool] = pool.workers_for(rules.tool_calls(requests, tool.threads))
        # One worker of each kind first, to learn its size. Then in turns, so that all get some memory.
        starts = [pool.spawn() for pool in wanted if not pool.size]
        while True:
            await asyncio.gather(*starts)
            starts = [
                pool.spawn()
                for _ in range(2 * self._cores)
                for pool, workers in wanted.items()
                if pool.size < workers and self._has_room(pool)
            ]
            if not starts:
                return

    def grow(self, pool: Pool, calls: int) -> None:
        """Calls are waiting for this pool. Add a few workers: starting one takes a core for a while."""
        at_once = self._cores if pool.members else 1
        while pool.size < pool.workers_for(calls) and pool.starting < at_once and self._has_room(pool):
            pool.spawn()

    async def close(self) -> None:
        self.workers_at_close = self.workers
        await asyncio.gather(*(pool.close() for pool in self._pools.values()))

    def _has_room(self, pool: Pool) -> bool:
        if not pool.size:
            return True
        if self._max_workers is not None and pool.size >= self._max_workers:
            self.limited_by = "max_workers"
            return False
        used = sum((other.size + (other is pool)) * _size_bytes(other) for other in self._pools.values())
        if used > self._budget_bytes:
            self.limited_by = "memory"
            return False
        return True


def _size_bytes(pool: Pool) -> int:
    return pool.worker_bytes or _UNMEASURED_BYTES

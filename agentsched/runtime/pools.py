"""Which workers run which tool, and how many of them memory allows."""

import asyncio
import itertools
from collections.abc import Hashable, Iterable
from functools import partial
from typing import Any

from agentsched.core.policy import Rules
from agentsched.host import memory
from agentsched.runtime.actors import Surroundings
from agentsched.runtime.pool import Owner, Pool
from agentsched.runtime.tools import Tool

_MEMORY_SHARE = 0.6
"""The share of the available memory that idle workers may take. The rest is for their calls."""
_SPARE_POOLS = 4
_UNMEASURED_BYTES = 200 << 20


class Pools:
    def __init__(self, surroundings: Surroundings, cores: int, max_workers: int | None, owner: Owner) -> None:
        self._surroundings = surroundings
        self._cores = cores
        self._max_workers = max_workers
        self._owner = owner
        self._pools: dict[Hashable, Pool] = {}
        self._numbers = itertools.count()
        self._warmed: set[Pool] = set()
        self._closing: set[asyncio.Task[None]] = set()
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
        key = (_identity(tool.setup), tool.threads, threaded)
        if key not in self._pools:
            self._close_unused()
            name = f"{tool.name}#{next(self._numbers)}"
            self._pools[key] = Pool(name, tool, threaded, self._surroundings, self._owner)
        self._pools[key] = pool = self._pools.pop(key)  # The most recently used is last.
        return pool

    async def warm(self, tools: Iterable[Tool[..., Any]], rules: Rules, requests: int) -> None:
        """Start the workers that the policy can keep busy with this many requests at once."""
        wanted: dict[Pool, int] = {}
        for tool in tools:
            pool = self.of(tool)
            pool.code(tool)
            self._warmed.add(pool)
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
        await asyncio.gather(*self._closing, *(pool.close() for pool in self._pools.values()))

    def _close_unused(self) -> None:
        """An agent that makes a new set-up for each request must not leave a worker behind each time."""
        unused = [key for key, pool in self._pools.items() if not (pool.in_use or pool in self._warmed)]
        for key in unused[:-_SPARE_POOLS]:
            task = asyncio.create_task(self._pools.pop(key).close())
            self._closing.add(task)
            task.add_done_callback(self._closing.discard)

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


def _identity(setup: object) -> Hashable:
    """Equal for set-ups that load the same state, as far as that can be told."""
    key = (setup.func, setup.args, *sorted(setup.keywords.items())) if isinstance(setup, partial) else setup
    try:
        hash(key)
    except TypeError:
        return id(setup)
    return key


def _size_bytes(pool: Pool) -> int:
    return pool.worker_bytes or _UNMEASURED_BYTES

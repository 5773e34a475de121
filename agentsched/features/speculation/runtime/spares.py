"""Workers for guesses. The scheduler does not know of them, so no real call can be waiting for one."""

import asyncio
import os
import signal
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

import psutil

from agentsched.features.speculation.runtime.ledger import Ledger
from agentsched.host import memory
from agentsched.host.processes import trees
from agentsched.runtime.background import Background
from agentsched.runtime.machine import Machine
from agentsched.runtime.pools.pool_set import Pools
from agentsched.runtime.pools.worker_pool import Pool, PoolWorker, WorkerJob
from agentsched.runtime.tools import Tool

_WARM = 2
_MEMORY_SHARE = 0.15
"""Of the available memory. It is apart from the real workers' share, which it must not eat into."""
_UNMEASURED_BYTES = 200 << 20
_MOST_FAILURES = 3


class Spare(Pool):
    """A pool of one worker on the driver's machine, where signals reach it. `beside` is the real pool."""

    def __init__(self, beside: Pool, tool: Tool[..., Any], machine: Machine, owner: "Spares") -> None:
        super().__init__(f"{beside.name} spare", tool, False, [machine.local], owner)
        self.beside = beside
        self.process: psutil.Process | None = None

    def code(self, tool: Tool[..., Any]) -> tuple[int, bytes]:
        """The real workers' pickle. A later one would hold the globals of a script as they are by then."""
        return self._codes.setdefault(tool, self.beside.code(tool))

    def retire(self, worker: PoolWorker, culprit: WorkerJob | None, reason: str) -> None:
        self._closed = True  # Its replacement has to wait for an idle core.
        super().retire(worker, culprit, reason)

    def send(self, number: signal.Signals) -> None:
        """To the worker and the processes that it has started."""
        if self.process is not None and self.process.is_running():
            with suppress(OSError):
                os.killpg(self.process.pid, number)

    def cpu_s(self, *, running_children: bool = False) -> float | None:
        """Since its process began."""
        if self.process is None:
            return None
        try:
            family = trees.family(self.process) if running_children else [self.process]
            return float(sum(sum(process.cpu_times()[:4]) for process in family)) if family else None
        except psutil.Error:
            return None


class Spares:
    def __init__(self, machine: Machine, pools: Pools, ledger: Ledger, ready: Callable[[], None]) -> None:
        """`ready` is called when a new worker is."""
        self._machine, self._pools, self._ledger, self._ready = machine, pools, ledger, ready
        cores = machine.nodes.home.cores if machine.nodes.home else 0
        self._most_each = min(cores, machine.max_workers or cores)
        self._budget_bytes = _MEMORY_SHARE * memory.available_bytes()
        self._spares: dict[Spare, None] = {}
        """The one that was used last is last."""
        self._closing = Background()
        self._failures = 0
        self._warm = False

    @property
    def starting(self) -> int:
        return sum(spare.starting for spare in self._spares)

    async def warm(self, tools: Iterable[Tool[..., Any]]) -> None:
        by_pool: dict[Pool, list[Tool[..., Any]]] = {}
        for tool in tools:
            by_pool.setdefault(self._pools.of(tool), []).append(tool)
        starts = [
            self._start(beside, own)
            for beside, own in by_pool.items()
            for _ in range(1 if beside.threaded else _WARM)
            if self._has_room(beside)
        ]
        await asyncio.gather(*starts, return_exceptions=True)
        self._warm = True

    def idle(self, tool: Tool[..., Any]) -> Spare | None:
        beside = self._pools.of(tool)
        for spare in self._spares:
            if spare.beside is beside and spare.workers and not spare.in_use:
                self._spares[spare] = self._spares.pop(spare)
                return spare
        return None

    def grow(self, tool: Tool[..., Any]) -> None:
        """A core is idle, and a guess has no worker. Starting one takes that core for a while."""
        if self._has_room(beside := self._pools.of(tool)):
            self._start(beside, [tool])

    def discard(self, spare: Spare) -> None:
        if spare in self._spares:
            del self._spares[spare]
            self._closing.start(spare.close())

    async def close(self) -> None:
        self._most_each = 0
        for spare in list(self._spares):
            self.discard(spare)
        await asyncio.gather(*self._closing)

    def resized(self, pool: Pool) -> None:
        assert isinstance(pool, Spare)
        if pool.process is not None or not pool.workers:
            self.discard(pool)  # It died.
        elif (process := pool.workers[0].actor.process) is None:
            self.broken(pool, OSError("its process cannot be signalled from here"))
        else:
            pool.process, self._failures = process, 0
            if self._warm:
                self._ledger.worker_start_cpu_s += pool.cpu_s() or 0.0
            self._ready()

    def broken(self, pool: Pool, error: BaseException) -> None:
        assert isinstance(pool, Spare)
        self._failures += 1
        self._ledger.obstacle = f"a worker for guesses could not start ({type(error).__name__})"
        self.discard(pool)

    def _start(self, beside: Pool, tools: list[Tool[..., Any]]) -> asyncio.Task[None]:
        spare = Spare(beside, tools[0], self._machine, self)
        for tool in tools[1:]:
            spare.code(tool)
        self._spares[spare] = None
        return spare.spawn(self._machine.local)

    def _has_room(self, beside: Pool) -> bool:
        spares = self._spares
        if (
            self._failures >= _MOST_FAILURES
            or sum(each.beside is beside for each in spares) >= self._most_each
        ):
            return False
        # An agent that makes a new set-up for each request must not leave a worker behind each time.
        for spare in [each for each in spares if not (each.beside.size or each.in_use)]:
            self.discard(spare)
        if not beside.workers:  # No real worker has shown that it can start, or how large it is.
            return False
        pools = [beside, *(each.beside for each in spares)]
        if sum(pool.worker_bytes or _UNMEASURED_BYTES for pool in pools) > self._budget_bytes:
            self._ledger.obstacle = "memory allowed no more workers for guesses"
            return False
        return True

"""What tool workers and the engine's process have in common: how they begin, and how they are ended."""

import asyncio
import os
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import psutil

from agentsched.host import cores
from agentsched.host.processes import oversight, trees, warden

_RESTART_POLL_S = 0.05
_THREAD_VARIABLES = (
    "OMP_NUM_THREADS",
    "MKL_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
    "NUMEXPR_NUM_THREADS",
    "RAYON_NUM_THREADS",
)


@dataclass(frozen=True)
class Surroundings:
    """What a new process takes over from the driver. `cpus` is its affinity, if that is restricted."""

    environment: Mapping[str, str | None]
    import_path: Sequence[str]
    cpus: Sequence[int] | None
    cwd: str


class ActorProcess:
    """The base of our actor classes."""

    present = False
    """Whether this process is one of them."""

    def settle(self, surroundings: Surroundings, threads: int, mark: int) -> tuple[int, float, str]:
        """Returns the process id, its start time, and the Ray node."""
        import ray
        import threadpoolctl

        ActorProcess.present = True
        warden.wear(mark)
        # With a group of its own, the children that it leaves can be found after it has died.
        with suppress(OSError):
            os.setpgid(0, 0)
        trees.set_environment({**surroundings.environment, **dict.fromkeys(_THREAD_VARIABLES, str(threads))})
        threadpoolctl.threadpool_limits(threads)  # For the libraries that Ray has loaded already.
        with suppress(OSError):
            os.chdir(surroundings.cwd)
        sys.path[:] = dict.fromkeys([*surroundings.import_path, *sys.path])
        if surroundings.cpus is not None:
            cores.pin(surroundings.cpus)
        return os.getpid(), psutil.Process().create_time(), ray.get_runtime_context().get_node_id()

    def private_bytes(self) -> int:
        """The memory that one more such process would take."""
        return oversight.private_bytes(os.getpid())


def on_node(id: str) -> dict[str, object]:
    """The options that keep an actor on this node."""
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    return {"scheduling_strategy": NodeAffinitySchedulingStrategy(id, soft=False)}


class Actor:
    """The driver's hold on one such process. It runs on the driver's machine unless `options` say where."""

    def __init__(self, remote_class: Any, **options: object) -> None:
        import ray

        options = on_node(ray.get_runtime_context().get_node_id()) | options
        # With num_cpus above 0, Ray would queue work behind the scheduler's back.
        self.handle = remote_class.options(num_cpus=0, enable_task_events=False, **options).remote()
        self.node: str | None = None
        self.identity: tuple[int, float] | None = None
        """Its process id, and when that began."""
        self.process: psutil.Process | None = None
        self.mark = self._new_mark()
        self.ward: oversight.WatchedProcess | None = None
        self.outgrew_bytes: int | None = None
        """Once it is dead: by how much it had grown, if that is why it was killed."""

    async def settle(self, surroundings: Surroundings, threads: int) -> None:
        """Set up its process: the first, or after `kill(restart=True)` the one that Ray starts next."""
        import ray

        self.mark, self.identity, self.process, self.ward = self._new_mark(), None, None, None
        self.outgrew_bytes = None
        while True:
            try:
                pid, created_s, node = await self.handle.settle.remote(surroundings, threads, self.mark)
                break
            except ray.exceptions.ActorUnavailableError:
                await asyncio.sleep(_RESTART_POLL_S)
        self.node, self.identity = node[:8], (pid, created_s)
        self.process = self._find()
        if self.process is not None:
            self.ward = oversight.WatchedProcess(pid, self.mark)
            oversight.watch.add(self.ward)

    @property
    def vanished(self) -> bool:
        """Whether the process is known to be gone. Cheap enough to ask before every call."""
        try:
            if self.process is not None:
                os.kill(self.process.pid, 0)
        except ProcessLookupError:
            return True
        return False

    async def loaded(self) -> int:
        """Its set-up is done, so what it holds beyond this is a call's. Returns its private memory."""
        idle_bytes: int = await self.handle.private_bytes.remote()
        if self.ward is not None:
            self.ward.idle_bytes = idle_bytes
        return idle_bytes

    @property
    def restartable(self) -> bool:
        """Whether its process can be killed without Ray's help, which would end the actor for good."""
        return self.process is not None

    async def kill(self, *, idle: bool = False, restart: bool = False) -> None:
        """Return once the process and what it started have stopped.

        An `idle` one is first left to Ray, which reports any other death at length on a program's own driver.
        With `restart`, an actor that has `max_restarts` gets a new process. Ray never frees what a driver
        holds for an actor, about 10 KB, so a service that made a new one for each crash would grow.
        """
        import ray

        if self.ward is not None:
            oversight.watch.discard(self.ward)
            self.outgrew_bytes = self.ward.outgrew_bytes
        if idle and self.process and self.identity:
            ray.kill(self.handle)
            await asyncio.to_thread(trees.await_exit, *self.identity)
        doomed = trees.kill_group(*self.identity) if self.process and self.identity else []
        if not restart:
            ray.kill(self.handle)
        await asyncio.to_thread(trees.finish_off, doomed, self.mark)

    def _new_mark(self) -> int:
        return oversight.new_mark()

    def _find(self) -> psutil.Process | None:
        """In another container, the same number names some other process, or none."""
        process = trees.find(*self.identity) if self.identity else None
        return process if process and trees.mentions(process, "ray::") else None

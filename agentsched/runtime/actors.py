"""What tool workers and the engine's process have in common: how they begin, and how they are ended."""

import asyncio
import os
import signal
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import psutil

from agentsched.host import cores
from agentsched.runtime import processes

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


class Resident:
    """The base of our actor classes."""

    present = False
    """Whether this process is one of them."""

    def settle(self, surroundings: Surroundings, threads: int) -> tuple[int, float, str]:
        """Returns the process id, its start time, and the Ray node."""
        import ray
        import threadpoolctl

        Resident.present = True
        # With a group of its own, the children that it leaves can be found after it has died.
        with suppress(OSError):
            os.setpgid(0, 0)
        processes.set_environment(
            {**surroundings.environment, **dict.fromkeys(_THREAD_VARIABLES, str(threads))}
        )
        threadpoolctl.threadpool_limits(threads)  # For the libraries that Ray has loaded already.
        sys.path[:] = dict.fromkeys([*surroundings.import_path, *sys.path])
        if surroundings.cpus is not None:
            cores.pin(surroundings.cpus)
        return os.getpid(), psutil.Process().create_time(), ray.get_runtime_context().get_node_id()


class Actor:
    """The driver's hold on one such process."""

    def __init__(self, remote_class: Any, **options: object) -> None:
        # With num_cpus above 0, Ray would queue work behind the scheduler's back.
        self.handle = remote_class.options(num_cpus=0, enable_task_events=False, **options).remote()
        self.node: str | None = None
        self.process: psutil.Process | None = None

    async def settle(self, surroundings: Surroundings, threads: int) -> None:
        pid, created_s, node = await self.handle.settle.remote(surroundings, threads)
        self.node = node[:8]
        with suppress(psutil.Error):
            process = psutil.Process(pid)
            # On another node, the same number names some other process of ours or nobody's.
            if abs(process.create_time() - created_s) < 0.005 and processes.mentions(process, "ray::"):
                self.process = process

    @property
    def vanished(self) -> bool:
        """Whether the process is known to be gone. Cheap enough to ask before every call."""
        try:
            if self.process is not None:
                os.kill(self.process.pid, 0)
        except ProcessLookupError:
            return True
        return False

    def private_bytes(self) -> int | None:
        """The memory that one more such process would take: a mapped index, for one, is shared."""
        if self.process is None:
            return None
        try:
            memory = self.process.memory_info()
        except psutil.Error:
            return None
        return int(memory.rss - getattr(memory, "shared", 0))

    async def kill(self) -> None:
        """Return once the process and what it started have stopped."""
        import ray

        doomed = [] if self.process is None else processes.family(self.process)
        if self.process is not None and (doomed or self.vanished):
            with suppress(OSError):
                os.killpg(self.process.pid, signal.SIGKILL)
        ray.kill(self.handle)
        await asyncio.to_thread(processes.kill_all, doomed)

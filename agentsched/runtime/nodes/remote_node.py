"""Driver-side handle to a cluster node: its core budget, file sync and workers."""

import asyncio
import importlib.metadata
import itertools
import os
import stat
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from typing import Any

from agentsched.core.errors import InputError
from agentsched.host.processes.process_monitor import WatchedProcess
from agentsched.runtime.nodes import mirror
from agentsched.runtime.nodes.manifest import FileEntry, manifest
from agentsched.runtime.nodes.node import Node, NodeLost, T
from agentsched.runtime.nodes.node_agent import CHUNK_BYTES, NodeAgent, NodeInfo
from agentsched.runtime.ray.actors import Actor, ActorFailed, ActorHandle, ProcessEnvironment
from agentsched.runtime.tools import Tool

_START_S = 120.0
_CLOSE_S = 30.0


class RemoteNode(Node):
    def __init__(self, id: str, address: str, home: bool) -> None:
        self.id, self.name, self.address, self.home = id, id[:8], address, home
        self.cores = self.capacity = 0
        self.lost: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        # Its threads keep a beat, a transfer and the ending of workers from waiting for each other.
        self._agent = ActorHandle(NodeAgent, id, max_concurrency=32)
        self._sending = asyncio.Lock()
        self._transfers = itertools.count()
        self._preparing = 0
        self._prepared: dict[frozenset[Tool[..., Any]], ProcessEnvironment] = {}
        self.dead_marks: Collection[int] = ()
        """Those of its workers that had died by the last beat."""
        self._busy: tuple[float, float | None] = 0.0, None
        """When the last beat began, and how many cores were busy during it."""
        self._watched_s = 0.0

    def __str__(self) -> str:
        return f"{self.name} ({self.address})"

    async def open(self, declared: int, most: int | None, reserved: int) -> None:
        """Start the node's agent.

        The core budget is the least of Ray's count, the usable cores and `most`, less `reserved`.
        """
        try:
            async with asyncio.timeout(_START_S):
                self._facts: NodeInfo = await self._agent.ask("facts")
        except TimeoutError:
            raise InputError(f"it started no process within {_START_S:g} s") from None
        except ActorFailed as error:
            raise InputError(f"agentsched does not start there: {_gist(error.__cause__ or error)}") from None
        if self._facts.version != (ours := importlib.metadata.version("agentsched")):
            raise InputError(f"it has agentsched {self._facts.version}, and this process has {ours}")
        cores = min(declared, self._facts.cores, most or declared)
        if cores <= reserved:
            raise InputError(f"reserve_cores is {reserved}, which leaves none of its {cores} cores")
        self.cores = self.capacity = cores - reserved
        self.cpus, self._pinned = self._facts.cpus[:most], most is not None
        self.marks: Iterator[int] = iter(self._facts.marks)

    async def ask(self, method: str, *arguments: object) -> Any:
        """Raises what the agent does, or `NodeLost`."""
        answer = asyncio.ensure_future(self._answer(method, arguments))
        try:
            await asyncio.wait([answer, self.lost], return_when=asyncio.FIRST_COMPLETED)
            if answer.done():
                return answer.result()
        finally:
            answer.cancel()
        raise NodeLost(f"the node {self} was lost")

    async def beat(self, wait_s: float) -> None:
        began_s = time.monotonic()
        self.dead_marks, busy_cores = await self.ask("beat", wait_s, self.cpus)
        self._busy = began_s, busy_cores

    async def run(self, function: Callable[..., T], *arguments: object) -> T:
        result: T = await self.ask("run", function, *arguments)
        return result

    async def share(self, demand: int) -> tuple[int, int, bool]:
        share: tuple[int, int, bool] = await self.ask("share", self.cpus, self.capacity, demand)
        return share

    def watch_cores(self) -> None:
        self._watched_s = time.monotonic()

    def busy_cores(self) -> float | None:
        began_s, busy_cores = self._busy
        return busy_cores if began_s >= self._watched_s else None

    def lose(self) -> None:
        if not self.lost.done():
            self.lost.set_result(None)

    async def close(self) -> str | None:
        """Returns the folder in which tools have left files, if any."""
        try:
            with suppress(NodeLost, OSError, TimeoutError):
                async with asyncio.timeout(_CLOSE_S):
                    folder: str | None = await self.ask("close")
                    return folder
            return None
        finally:
            self._agent.end()

    @property
    def gone(self) -> bool:
        return self.lost.done()

    async def probe(self) -> None:
        with suppress(NodeLost):
            await self.ask("beat", 0.0, self.cpus)

    def available_bytes(self) -> int:
        return self._facts.available_bytes

    def actor(self, process_class: type, **options: object) -> Actor:
        return _RemoteActor(self, process_class, **options)

    async def prepare(self, tools: Collection[Tool[..., Any]]) -> ProcessEnvironment:
        """Send the tools' files.

        Workers that start together share one scan of them, since there may be many.
        """
        self._preparing += 1
        try:
            async with self._sending:
                if (key := frozenset(tools)) not in self._prepared:
                    self._prepared[key] = await self._send(tools)
                return self._prepared[key]
        finally:
            self._preparing -= 1
            if not self._preparing:
                self._prepared.clear()

    async def _send(self, tools: Collection[Tool[..., Any]]) -> ProcessEnvironment:
        transfer = next(self._transfers)
        try:
            needed = await asyncio.to_thread(manifest, tools)
            # On the driver's node, a file that changed after the scan must not cause a mirror.
            root, missing = await self.ask("lacks", transfer, () if self.home else needed.entries, needed.cwd)
            needed.check_sendable(missing)
            loads = _loads(missing)
            while load := await asyncio.to_thread(next, loads, None):
                await self.ask("take", transfer, load)
        except OSError as error:
            raise InputError(f"cannot copy a tool's files to the node {self}: {error}") from None
        under = root or ""
        import_path = [under + folder for folder in needed.import_path]
        return ProcessEnvironment(
            {mirror.VARIABLE: root}, import_path, self.cpus if self._pinned else None, under + needed.cwd
        )

    async def _answer(self, method: str, arguments: Sequence[object]) -> Any:
        try:
            return await self._agent.ask(method, *arguments)
        except ActorFailed as error:
            if error.cause is not None:
                raise error.cause from None
            self.lose()
            raise NodeLost(f"the node {self} was lost") from None


class _RemoteActor(Actor):
    """An actor on another node. Its process id is not valid here, so the node's agent kills it."""

    def __init__(self, node: RemoteNode, process_class: type, **options: object) -> None:
        self._node = node
        super().__init__(process_class, node.id, **options)

    @property
    def restartable(self) -> bool:
        return self.identity is not None

    def _new_mark(self) -> int:
        return next(self._node.marks)

    def _find(self) -> None:
        return None

    @property
    def vanished(self) -> bool:
        return self.mark in self._node.dead_marks

    async def loaded(self) -> int:
        assert self.identity is not None
        idle_bytes = await super().loaded()
        await self._node.ask("watch", WatchedProcess(self.identity[0], self.mark, idle_bytes))
        return idle_bytes

    async def kill(self, *, idle: bool = False, restart: bool = False) -> None:
        try:
            if idle:
                self.end()
            if self.identity is not None:
                with suppress(NodeLost):
                    self.outgrew_bytes = await self._node.ask("end", *self.identity, self.mark, idle)
        finally:
            if not restart or self._node.gone:
                self.end()


def _loads(entries: Sequence[FileEntry]) -> Iterator[list[tuple[FileEntry, int, bytes]]]:
    """Small files travel together, and a large one in pieces."""
    load, size = [], 0
    for entry in entries:
        for piece in _pieces(entry):
            load.append(piece)
            if (size := size + len(piece[2])) >= CHUNK_BYTES:
                yield load
                load, size = [], 0
    if load:
        yield load


def _pieces(entry: FileEntry) -> Iterator[tuple[FileEntry, int, bytes]]:
    if stat.S_ISDIR(entry.mode):
        yield entry, 0, b""
        return
    if entry.size <= CHUNK_BYTES:  # As it is now: a package may hold a log, or a file that comes and goes.
        with suppress(FileNotFoundError), open(entry.path, "rb") as file:
            mtime_ns, data = os.fstat(file.fileno()).st_mtime_ns, file.read()
            yield entry._replace(size=len(data), mtime_ns=mtime_ns), 0, data
        return
    with open(entry.path, "rb") as file:
        for offset in range(0, entry.size, CHUNK_BYTES):
            data = file.read(CHUNK_BYTES)
            if not mirror.matches(entry, entry.path):
                raise OSError(f"{entry.path} changed while it was being sent")
            yield entry, offset, data


def _gist(error: BaseException) -> str:
    """The cause of an error, without the tracebacks that Ray wraps it in."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    return next((line for line in reversed(lines) if "Error: " in line), lines[-1] if lines else "")[:300]

"""Sets one CPU clock on every node, including those that join during the run."""

import asyncio
import uuid
from collections.abc import Callable, Sequence
from contextlib import suppress

from agentsched.core.errors import InputError
from agentsched.features.power.runtime.throttle import Throttle
from agentsched.host.root import host_root
from agentsched.runtime.background import Background
from agentsched.runtime.nodes.node import Node, NodeLost, NodeSet

_throttles: dict[str, Throttle] = {}
"""By run, in the process that acts for the driver on each node."""


def _open(run: str, cpus: Sequence[int]) -> float:
    _throttles[run] = Throttle(host_root(), cpus)
    return _throttles[run].lowest


def _set(run: str, clock: float) -> None:
    _throttles[run].set(clock)


def _close(run: str) -> None:
    if (throttle := _throttles.pop(run, None)) is not None:
        throttle.close()


class NodeClocks:
    def __init__(self, nodes: NodeSet, failed: Callable[[Exception], None]) -> None:
        """`failed` is told when a node's clock cannot be set during the run."""
        self._nodes, self._failed, self._run = nodes, failed, uuid.uuid4().hex
        self._wanted = 1.0
        self._clocks: dict[Node, float] = {}
        """What each node whose throttle is open has been set to."""
        self._writing: set[Node] = set()
        self._tasks = Background()

    async def open(self) -> float:
        """Returns the lowest clock that every node can run at. Raises `InputError`."""
        self._nodes.listeners.append(self._follow)
        lowest = [0.0]
        for node in list(self._nodes.live):
            try:
                lowest.append(await node.run(_open, self._run, node.cpus))
            except NodeLost:
                continue
            except InputError as error:
                raise (
                    InputError(f"on the node {node}, {error}") if self._nodes.is_cluster else error
                ) from None
            self._clocks[node] = 1.0
        return max(lowest)

    def set(self, clock: float) -> None:
        """Does not wait. A node that is slow to answer skips to the latest clock."""
        self._wanted = clock
        for node in self._clocks:
            self._follow(node)

    async def close(self) -> None:
        """Raises `InputError` if a node's old clock cannot be restored."""
        with suppress(ValueError):
            self._nodes.listeners.remove(self._follow)
        while self._tasks:
            await asyncio.wait(self._tasks)
        closing = (node.run(_close, self._run) for node in self._clocks)
        for ending in await asyncio.gather(*closing, return_exceptions=True):
            if isinstance(ending, Exception) and not isinstance(ending, NodeLost):
                raise ending

    def _follow(self, node: Node) -> None:
        if node not in self._writing and not node.gone:
            self._writing.add(node)
            self._tasks.start(self._write(node))

    async def _write(self, node: Node) -> None:
        try:
            if node not in self._clocks:
                await node.run(_open, self._run, node.cpus)
                self._clocks[node] = 1.0
            while self._clocks[node] != self._wanted:
                self._clocks[node] = self._wanted
                try:
                    await node.run(_set, self._run, self._wanted)
                except OSError as error:
                    self._failed(error)
        except NodeLost:
            self._clocks.pop(node, None)
        except InputError as error:
            self._failed(error)
        finally:
            self._writing.discard(node)

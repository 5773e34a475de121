"""The process that acts for the driver on each node: it counts the cores, takes files, and ends workers."""

import importlib.metadata
import os
import socket
import time
from collections.abc import Sequence
from dataclasses import dataclass

from agentsched.host import cores, memory
from agentsched.runtime import processes
from agentsched.runtime.nodes.manifest import Entry
from agentsched.runtime.nodes.mirror import Mirror, matches

CHUNK_BYTES = 8 << 20


@dataclass(frozen=True)
class Facts:
    version: str
    host: str
    cpus: Sequence[int]
    cores: int
    available_bytes: int


class Agent:
    def __init__(self) -> None:
        self._mirror: Mirror | None = None

    def facts(self) -> Facts:
        return Facts(
            importlib.metadata.version("agentsched"),
            socket.gethostname(),
            cores.allowed_cpus(),
            cores.usable_cores(),
            memory.available_bytes(),
        )

    def beat(self, wait_s: float) -> None:
        """One of these is always under way, so the driver hears of the node's death when its calls do."""
        time.sleep(wait_s)

    def lacks(self, entries: Sequence[Entry], cwd: str) -> tuple[str | None, list[Entry]]:
        """The mirror's root and the files to send. There is no mirror if all is here, in its own place."""
        in_place = {entry for entry in entries if matches(entry, entry.path)}
        if len(in_place) == len(entries) and os.path.isdir(cwd):
            return None, []
        self._mirror = mirror = self._mirror or Mirror()
        mirror.folder(cwd)
        for entry in in_place:
            if entry.size > CHUNK_BYTES and not mirror.has(entry):
                mirror.link(entry)
        return mirror.root, [entry for entry in entries if not mirror.has(entry)]

    def take(self, pieces: Sequence[tuple[Entry, int, bytes]]) -> None:
        assert self._mirror is not None
        for piece in pieces:
            self._mirror.write(*piece)

    def end(self, pid: int, created_s: float, mark: int) -> None:
        processes.finish_off(processes.doom(pid, created_s), mark)

    def close(self) -> str | None:
        return self._mirror.close() if self._mirror else None

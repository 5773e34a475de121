"""A machine on which tool workers run: this one, or as a subclass, a node of a cluster."""

from collections.abc import Collection
from typing import Any

from agentsched.host import memory
from agentsched.runtime.nodes.manifest import declared_files
from agentsched.runtime.ray import daemons
from agentsched.runtime.ray.actors import Actor, Surroundings
from agentsched.runtime.tools import Tool


class Site:
    name: str | None = None
    """What the scheduler calls it. A lone machine has no name."""
    home = True
    """Whether the driver runs on it."""
    tenants = 1
    """How many drivers share its cores and its memory. `cores` is then this one's share, and changes."""
    borrowed = False
    """Whether the others use all the cores, so that even the one in `cores` is not idle."""

    def __init__(self, cores: int, surroundings: Surroundings) -> None:
        self.cores = cores
        self._surroundings = surroundings

    @property
    def gone(self) -> bool:
        return False

    async def probe(self) -> None:
        """Bring `gone` up to date."""

    def available_bytes(self) -> int:
        return memory.available_bytes()

    def actor(self, remote_class: Any, **options: object) -> Actor:
        return Actor(remote_class, **options)

    async def prepare(self, tools: Collection[Tool[..., Any]]) -> Surroundings:
        """Make it ready for a worker of these tools."""
        daemons.check()
        for tool in tools:
            declared_files(tool)  # So that what would fail on a cluster fails here too.
        return self._surroundings

"""The `nodes` of a scenario's [system], which are also those of a run's summary."""

import math
from collections.abc import Mapping, Sequence

from agentsched.core.errors import InputError
from agentsched.formats.fields import Fields
from agentsched.scenario.definition import NodeSpec

MAX_NODES = 4096
MAX_CORES = 1_000_000


def read_nodes(system: Fields, key: str) -> int | tuple[NodeSpec, ...]:
    """A number of equal nodes, or a list."""
    if not isinstance(entries := system.raw(key), list | tuple):
        return system.whole(key, most=MAX_NODES)
    nodes = listed_nodes(entries, system.where)
    if all(node.joined_s for node in nodes):
        raise InputError(f"{system.where}: {key} must list at least one that is there from the start")
    return nodes


def listed_nodes(entries: Sequence[object], where: str) -> tuple[NodeSpec, ...]:
    if len(entries) > MAX_NODES:
        raise InputError(f"{where}: there are {len(entries):,} nodes, over the limit of {MAX_NODES:,}")
    nodes = tuple(_node(entry, number, where) for number, entry in enumerate(entries, 1))
    away_s: dict[str, float] = {}
    for node in sorted(nodes, key=lambda node: node.joined_s):
        if node.joined_s < away_s.get(node.name, 0.0):
            raise InputError(f"{where}: two nodes named {node.name!r:.40} are there at the same time")
        away_s[node.name] = math.inf if node.left_s is None else node.left_s
    return nodes


def _node(entry: object, number: int, where: str) -> NodeSpec:
    if isinstance(entry, Mapping):
        entry = {key: value for key, value in entry.items() if value is not None}
    node = Fields(entry, f"{where}, node {number}", ("name", "cores", "speed", "joined_s", "left_s"))
    joined_s = node.number("joined_s") if "joined_s" in node else 0.0
    return NodeSpec(
        node.text("name") if "name" in node else NodeSpec.name_for(number),
        node.whole("cores", most=MAX_CORES) if "cores" in node else 0,
        node.number("speed", least=1e-6, most=1e6) if "speed" in node else 1.0,
        joined_s,
        node.number("left_s", above=joined_s) if "left_s" in node else None,
    )

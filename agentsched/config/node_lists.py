"""The `nodes` of a simulated system, which are also those of a run's summary."""

import math
from collections.abc import Sequence
from typing import Annotated, NamedTuple, Self

from pydantic import ValidationInfo, model_validator

from agentsched.config.shared_options import MAX_CORES
from agentsched.config.validation import LARGEST, CheckedTable, Name, checked, within
from agentsched.core.declarations import Number, Whole
from agentsched.core.errors import InputError

NODE_COUNT = Whole(most=4096)
SPEED = Number(1e-6, 1e6)


class NodeSpec(NamedTuple):
    """One stay of a machine in a cluster. With 0 `cores` it has the system's."""

    name: str
    cores: int = 0
    speed: float = 1.0
    joined_s: float = 0.0
    left_s: float | None = None

    @staticmethod
    def name_for(number: int) -> str:
        return f"node-{number}"

    @property
    def lasts(self) -> bool:
        return not self.joined_s and self.left_s is None

    def is_there(self, at_s: float) -> bool:
        return self.joined_s <= at_s and (self.left_s is None or at_s < self.left_s)


class _NodeTable(CheckedTable):
    name: Name | None = None
    cores: Annotated[int | None, Whole(most=MAX_CORES)] = None
    speed: Annotated[float | None, SPEED] = None
    joined_s: Annotated[float | None, Number(most=LARGEST)] = None
    left_s: object = None

    @model_validator(mode="after")
    def _check_stay(self) -> Self:
        left_s = Number(above=self.joined_s or 0, most=LARGEST).check("left_s", self.left_s)
        return self.model_copy(update={"left_s": left_s})


def read_nodes(entries: object, info: ValidationInfo) -> object:
    """A number of equal nodes, or a list."""
    if not isinstance(entries, list | tuple):
        return NODE_COUNT.convert(entries)
    nodes = listed_nodes(entries, info.context or "nodes")
    if all(node.joined_s for node in nodes):
        raise InputError("nodes must list at least one that is there from the start")
    return nodes


def listed_nodes(entries: Sequence[object], where: str) -> tuple[NodeSpec, ...]:
    if len(entries) > NODE_COUNT.most:
        raise InputError(f"{where}: there are {len(entries):,} nodes, over the limit of {NODE_COUNT.most:,}")
    nodes = tuple(_node(entry, number, where) for number, entry in enumerate(entries, 1))
    away_s: dict[str, float] = {}
    for node in sorted(nodes, key=lambda node: node.joined_s):
        if node.joined_s < away_s.get(node.name, 0.0):
            raise InputError(f"{where}: two nodes named {node.name!r:.40} are there at the same time")
        away_s[node.name] = math.inf if node.left_s is None else node.left_s
    return nodes


def _node(entry: object, number: int, where: str) -> NodeSpec:
    table = checked(_NodeTable, entry, within(where, f"node {number}"))
    return NodeSpec(**{"name": NodeSpec.name_for(number), **table.given()})

"""Outputs with cycles and shared parts are stored small, and ordinary ones whole."""

import json
from types import SimpleNamespace

import pydantic
import pytest

import agentsched as ags


class Node(pydantic.BaseModel):
    children: list["Node"]


def family():
    parent = {"name": "root", "children": []}
    parent["children"] += [{"number": number, "parent": parent} for number in range(4)]
    return parent


def clique():
    nodes = [{"id": id} for id in range(30)]
    for node in nodes:
        node["peers"] = nodes[:]
    return nodes


def doubled(wrap):
    value = wrap([])
    for _ in range(40):
        value = wrap([value, value])
    return value


ORDINARY = {
    "grid": [[[0] * 50] * 50] * 50,
    "pages": ["word " * 2000] * 300,
    "deep": json.loads("[" * 90 + '"leaf"' + "]" * 90),
}
OUTPUTS = {
    "family": family,
    "clique": clique,
    "lists": lambda: doubled(list),
    "namespaces": lambda: doubled(lambda children: SimpleNamespace(children=children)),
    "models": lambda: doubled(lambda children: Node(children=children)),
    "ordinary": lambda: ORDINARY,
}


@pytest.fixture(scope="module")
def stored(cluster, tmp_path_factory):
    async def agent(name):
        return OUTPUTS[name]()

    ags.run(agent, list(OUTPUTS), policy="fcfs", out=(out := tmp_path_factory.mktemp("graphs")))
    rows = map(json.loads, (out / "fcfs/requests.jsonl").read_text().splitlines())
    return {row["input"]: row["output"] for row in rows}


def test_a_reference_to_a_parent_is_marked(stored):
    children = [{"number": number, "parent": "<cycle: dict>"} for number in range(4)]
    assert stored["family"] == {"name": "root", "children": children}


@pytest.mark.parametrize("name", ["clique", "lists", "namespaces", "models"])
def test_shared_parts_that_blow_up_are_stored_once(stored, name):
    text = json.dumps(stored[name])
    assert "<repeated: " in text and len(text) < 50_000


def test_nothing_ordinary_is_cut(stored):
    assert stored["ordinary"] == ORDINARY

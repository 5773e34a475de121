"""The cluster of a recorded run, as a replay needs it."""

from collections.abc import Mapping, Sequence

from agentsched.config.node_lists import NodeSpec, listed_nodes
from agentsched.core.errors import InputError
from agentsched.metrics.records import Span
from agentsched.scenario.unbatched_costs import without_first_tries

_KEYS = ("name", "cores", "joined_s", "left_s")


def recorded_nodes(entries: object, source: str) -> tuple[NodeSpec, ...]:
    """From a summary's `nodes`, of which there are none on one machine."""
    if entries is None:
        return ()
    if not isinstance(entries, list) or not all(
        isinstance(entry, Mapping) and entry.get("cores") is not None for entry in entries
    ):
        raise InputError(f"{source}: nodes must be a list of tables with cores, not {entries!r:.40}")
    return listed_nodes([{key: entry.get(key) for key in _KEYS} for entry in entries], source)


def from_time(nodes: Sequence[NodeSpec], first_s: float) -> tuple[NodeSpec, ...]:
    """The nodes with times from `first_s`. If none has joined by then, the next counts as present."""
    later = [node for node in nodes if node.left_s is None or node.left_s > first_s]
    start_s = max(first_s, min((node.joined_s for node in later), default=0.0))
    return tuple(
        node._replace(
            joined_s=0.0 if node.joined_s <= start_s else node.joined_s - first_s,
            left_s=None if node.left_s is None else node.left_s - first_s,
        )
        for node in later
    )


def without_lost_calls(spans: Sequence[Span], nodes: Sequence[NodeSpec]) -> Sequence[Span]:
    """Drops the calls that were lost with a node and ran again. A replay simulates such losses anew."""
    gone = {node.name for node in nodes if node.left_s is not None}
    failed = {span.id: span for span in spans if span.status == "failed" and str(span.node) in gone}
    again = (id for span in spans for id in span.after if id in failed and failed[id].name == span.name)
    return without_first_tries(spans, {id: failed[id] for id in again}) if failed else spans

"""Which calls followed each context, and where their arguments came from. Older evidence fades."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from agentsched.features.speculation.values import Place

LEAST_PROBABILITY = 0.3
MOST_CONTEXTS = 512
MOST_FOLLOWERS = 12
MOST_SLOTS = 12
MOST_SOURCES = 8
"""Of one argument of one call. A slot keeps as many again, the best of those from earlier calls."""
_KEEP = 0.95
"""What an observation still counts for after each newer one."""
_FORGOTTEN_BELOW = 0.05


class Context(NamedTuple):
    """A request as it begins an LLM call: its class, its last tools, and its LLM calls since them."""

    agent: str
    tools: tuple[str, ...]
    turn: int


class Derived(NamedTuple):
    """A part of the input, or of a call of `tool` that `back` later ones of that tool have followed."""

    origin: Literal["input", "arguments", "result"]
    tool: str | None
    back: int
    place: Place


class Constant(NamedTuple):
    kind: str
    """Its type's name, since 1, 1.0 and True are equal."""
    value: Any


Source = Derived | Constant


class Shape(NamedTuple):
    """A container that the agent built. None stands for a slot: one value, with sources of its own."""

    kind: Literal["tuple", "list", "dict"]
    parts: tuple["Shape | None", ...]
    keys: tuple[str, ...] = ()

    def filled(self, values: Iterator[Any]) -> Any:
        parts = [next(values) if part is None else part.filled(values) for part in self.parts]
        if self.kind == "dict":
            return dict(zip(self.keys, parts, strict=True))
        return parts if self.kind == "list" else tuple(parts)

    @property
    def slots(self) -> int:
        return sum(1 if part is None else part.slots for part in self.parts)


class Form(NamedTuple):
    """The call of `tool` that `nth` others of it come before. `shape` is that of (args, kwargs)."""

    tool: str
    nth: int
    shape: Shape


class ObservedCall(NamedTuple):
    """A call that came `turns` further LLM calls after a context, and all that explains each of its slots."""

    sources: Sequence[Sequence[Source]]
    turns: int


@dataclass
class Slot:
    weight: float = 0.0
    sources: dict[Source, float] = field(default_factory=dict)

    def add(self, seen: Sequence[Source]) -> None:
        self.weight = _KEEP * self.weight + 1
        older = {source: _KEEP * weight for source, weight in self.sources.items()}
        newest = {source: older.pop(source, 0.0) + 1 for source in seen}
        best = sorted(older.items(), key=lambda item: -item[1])[:MOST_SOURCES]
        self.sources = newest | {source: weight for source, weight in best if weight >= _FORGOTTEN_BELOW}

    def likely(self) -> list[tuple[Source, float]]:
        """The best first, with their shares. Any value looks constant until it has been seen twice."""
        shares = [
            (source, min(1.0, weight / self.weight))
            for source, weight in self.sources.items()
            if weight >= LEAST_PROBABILITY * self.weight and (weight > 1 or isinstance(source, Derived))
        ]
        return sorted(shares, key=lambda item: -item[1])


@dataclass
class Follower:
    slots: list[Slot]
    weight: float = 0.0
    turns: int = 0


@dataclass
class ContextStats:
    """What came after one context, which was seen `weight` times."""

    weight: float = 0.0
    followers: dict[Form, Follower] = field(default_factory=dict)

    def probability(self, follower: Follower) -> float:
        """With a prior of one miss, so that a single example gives a half."""
        return follower.weight / (self.weight + 1)


@dataclass
class Patterns:
    """`futures` ends with the context that was seen last."""

    futures: dict[Context, ContextStats] = field(default_factory=dict)

    def learn(self, context: Context, sightings: Mapping[Form, ObservedCall]) -> None:
        self.futures[context] = future = self.futures.pop(context, None) or ContextStats()
        if len(self.futures) > MOST_CONTEXTS:
            del self.futures[next(iter(self.futures))]
        future.weight = _KEEP * future.weight + 1
        followers = future.followers
        for follower in followers.values():
            follower.weight *= _KEEP
        for form, sighting in sightings.items():
            follower = followers.setdefault(form, Follower([Slot() for _ in sighting.sources]))
            follower.weight += 1
            follower.turns = sighting.turns
            for slot, sources in zip(follower.slots, sighting.sources, strict=True):
                slot.add(sources)
        # The newest entries stay, or a full table could never learn a change.
        ranked = sorted(
            followers, key=lambda form: -math.inf if form in sightings else -followers[form].weight
        )
        future.followers = {
            form: followers[form]
            for form in ranked[:MOST_FOLLOWERS]
            if followers[form].weight >= _FORGOTTEN_BELOW
        }

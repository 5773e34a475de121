"""PBKV's predicted use of a cache, with a Markov chain over the calls of each class of programs.

The chain is over calls because a scheduler cannot see the agents of a workflow, which PBKV uses.
"""

from collections import Counter, defaultdict
from typing import NamedTuple

DISCOUNT = 0.7
STEPS = 3

_MOST_STATES = 4096
_MOST_COUNTED = 1024


class CallState(NamedTuple):
    """A program of class `name` has called `tool`, or with `llm` the LLM after that tool or after none."""

    name: str
    llm: bool
    tool: str | None


class Reuse:
    def __init__(self) -> None:
        self._next: dict[CallState, Counter[CallState | None]] = {}

    def moved(self, state: CallState, to: CallState | None) -> None:
        """Record a transition between states. None means that the program ended."""
        if state not in self._next and len(self._next) >= _MOST_STATES:
            del self._next[next(iter(self._next))]
        counts = self._next.setdefault(state, Counter())
        counts[to] += 1
        if counts.total() > _MOST_COUNTED:  # Older counts fade, to follow a change.
            self._next[state] = +Counter({other: count // 2 for other, count in counts.items()})

    def of(self, state: CallState) -> float:
        """The chance of an LLM call at each of the next steps, discounted, and scaled to at most 1."""
        chances, use = {state: 1.0}, 0.0
        for step in range(STEPS):
            following: defaultdict[CallState, float] = defaultdict(float)
            for now, chance in chances.items():
                counts = self._next.get(now, Counter())
                each = chance / (counts.total() + 1)
                # A prior of one move to the LLM, so that a state with no history scores above 0.
                following[CallState(now.name, True, None if now.llm else now.tool)] += each
                for to, count in counts.items():
                    if to is not None:
                        following[to] += each * count
            chances = following
            use += DISCOUNT**step * sum(chance for to, chance in chances.items() if to.llm)
        return use / sum(DISCOUNT**step for step in range(STEPS))

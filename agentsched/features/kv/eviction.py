"""The part of a rule that lives inside a cache: what is pinned, what goes first, and who is served first.

Unlike PBKV and SAGA, nothing moves to host memory or is prefetched. The SAGA score follows secondary sources.
"""

import math
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from typing import Generic, Literal, NamedTuple, TypeVar

from agentsched.features.kv import KvRule
from agentsched.features.kv.reuse_prediction import DISCOUNT


class Advice(NamedTuple):
    """A program is `back` with an LLM call, `away` until its next one, or `gone` for good.

    While it is away, its latest cache is worth pinning for `pin_s` more. `reuse` runs from 0 to 1.
    """

    program: int
    state: Literal["back", "away", "gone"]
    pin_s: float = 0.0
    reuse: float = 1.0


class CachedContext:
    """What one LLM call left in the cache. The cache updates `tokens`, and `EvictionOrder` the rest."""

    def __init__(self, program: int | None, tokens: int) -> None:
        self.program = program
        self.tokens = tokens
        self.left_s = 0.0
        self.pinned_until_s = -math.inf
        self.awaited = False
        """Its program came back while it was pinned, and that call has yet to begin."""


R = TypeVar("R", bound=CachedContext)


class EvictionOrder(Generic[R]):
    """`lru`, and the records that the other rules need. Programs are numbered in order of arrival."""

    pins = False
    """Whether it pins, and so whether `pinned` and `place` have anything to say."""

    def __init__(self) -> None:
        self._contexts: OrderedDict[R, None] = OrderedDict()
        self._live: dict[int, list[R]] = {}
        """For each program that is not gone, what it may still use. The latest is last."""

    def __iter__(self) -> Iterator[R]:
        return iter(self._contexts)

    def __len__(self) -> int:
        return len(self._contexts)

    def advise(self, now_s: float, advice: Advice) -> None:
        if advice.state != "gone":
            self._live.setdefault(advice.program, [])
            return
        for context in list(self._live.get(advice.program, ())):
            self.mark_unneeded(context)
        self._live.pop(advice.program, None)

    def add(self, now_s: float, context: R, finished: bool) -> None:
        """A call has stopped. Unless it `finished`, it was preempted or cancelled."""
        context.left_s = now_s
        self._contexts[context] = None
        if context.program in self._live:
            self._live[context.program].append(context)
        else:
            self.mark_unneeded(context)

    def mark_unneeded(self, context: R) -> None:
        """Its program will not reuse this context. Another program's prompt may still match it."""
        self._disown(context)

    def remove(self, context: R) -> None:
        del self._contexts[context]
        self._disown(context)

    def began(self, program: int | None) -> None:
        """A call of the program has its memory, which is what its pins were for."""

    def of(self, program: int | None) -> list[R]:
        return [] if program is None else self._live.get(program, [])

    def victim(self, now_s: float) -> R:
        """The context to evict from next. There must be one."""
        return next(iter(self._contexts))

    def pinned(self, now_s: float) -> list[R]:
        """The pinned contexts. Other programs' calls wait for them, unless no call is running at all."""
        return []

    def place(self, now_s: float, program: int | None) -> tuple[bool, float]:
        """A waiting call's sort key. The first call with the lowest key begins next."""
        return False, 0

    def _disown(self, context: R) -> None:
        if context in (own := self.of(context.program)):
            own.remove(context)


class TtlEviction(EvictionOrder[R]):
    """Continuum. What is not pinned goes in LRU order, and then the pins of the youngest program."""

    pins = True

    def advise(self, now_s: float, advice: Advice) -> None:
        super().advise(now_s, advice)
        own = self.of(advice.program)
        for context in own:
            if advice.state == "back":
                context.awaited = _is_pinned(now_s, context)
            elif context is own[-1] or context.pinned_until_s == math.inf:
                context.pinned_until_s, context.awaited = now_s + advice.pin_s, False

    def add(self, now_s: float, context: R, finished: bool) -> None:
        if finished:
            # A provisional value, until the rule's observer gives its advice.
            context.pinned_until_s = math.inf
        super().add(now_s, context, finished)

    def mark_unneeded(self, context: R) -> None:
        super().mark_unneeded(context)
        context.pinned_until_s, context.awaited = -math.inf, False

    def began(self, program: int | None) -> None:
        for context in self.of(program):
            context.pinned_until_s, context.awaited = -math.inf, False

    def victim(self, now_s: float) -> R:
        loose = (context for context in self._contexts if not _is_pinned(now_s, context))
        return next(loose, None) or max(self._contexts, key=lambda context: context.program or 0)

    def pinned(self, now_s: float) -> list[R]:
        return [context for own in self._live.values() for context in own if _is_pinned(now_s, context)]

    def place(self, now_s: float, program: int | None) -> tuple[bool, float]:
        pinned = any(_is_pinned(now_s, context) for context in self.of(program))
        return not pinned, math.inf if program is None else program


def _is_pinned(now_s: float, context: CachedContext) -> bool:
    return context.awaited or now_s < context.pinned_until_s


class WorkflowEviction(EvictionOrder[R]):
    """What finished programs left goes first, as in PBKV, and then whatever has SAGA's highest score."""

    def __init__(self) -> None:
        super().__init__()
        self._unneeded: OrderedDict[R, None] = OrderedDict()
        self._reuse: dict[int, float] = {}

    def advise(self, now_s: float, advice: Advice) -> None:
        super().advise(now_s, advice)
        self._reuse[advice.program] = advice.reuse
        if advice.state == "gone":
            del self._reuse[advice.program]

    def mark_unneeded(self, context: R) -> None:
        super().mark_unneeded(context)
        self._unneeded[context] = None

    def remove(self, context: R) -> None:
        super().remove(context)
        self._unneeded.pop(context, None)

    def victim(self, now_s: float) -> R:
        if self._unneeded:
            return next(iter(self._unneeded))
        scores = self.scores(now_s)
        return max(scores, key=scores.__getitem__)

    def scores(self, now_s: float) -> Mapping[R, float]:
        """The prediction is for a program's latest cache. An older one is discounted once for each later."""
        longest_s = now_s - min(context.left_s for context in self._contexts)
        largest = max(context.tokens for context in self._contexts)
        return {
            context: 0.3 * ((now_s - context.left_s) / longest_s if longest_s > 0 else 0.0)
            + 0.5 * (1 - self._reuse[program] * DISCOUNT**passed)
            + 0.2 * context.tokens / largest
            for program, own in self._live.items()
            for passed, context in enumerate(reversed(own))
        }


def eviction_order_for(rule: KvRule) -> EvictionOrder[R]:
    return TtlEviction() if rule == "ttl" else WorkflowEviction() if rule == "workflow" else EvictionOrder()

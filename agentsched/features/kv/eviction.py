"""The part of a rule that lives inside a cache: what is pinned, what goes first, and who is served first."""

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
    """`lru`, and the books that the other rules need. Programs are numbered in order of arrival."""

    pins = False
    """Whether it pins, and so whether `pinned` and `place` have anything to say."""

    def __init__(self) -> None:
        self._residents: OrderedDict[R, None] = OrderedDict()
        self._live: dict[int, list[R]] = {}
        """For each program that is not gone, what it may still use. The latest is last."""

    def __iter__(self) -> Iterator[R]:
        return iter(self._residents)

    def __len__(self) -> int:
        return len(self._residents)

    def advise(self, now_s: float, advice: Advice) -> None:
        if advice.state != "gone":
            self._live.setdefault(advice.program, [])
            return
        for resident in list(self._live.get(advice.program, ())):
            self.spend(resident)
        self._live.pop(advice.program, None)

    def add(self, now_s: float, resident: R, finished: bool) -> None:
        """A call has stopped. Unless it `finished`, it was preempted or cancelled."""
        resident.left_s = now_s
        self._residents[resident] = None
        if resident.program in self._live:
            self._live[resident.program].append(resident)
        else:
            self.spend(resident)

    def spend(self, resident: R) -> None:
        """Its program has no more use for it. Another's prompt may still match it."""
        self._disown(resident)

    def remove(self, resident: R) -> None:
        del self._residents[resident]
        self._disown(resident)

    def began(self, program: int | None) -> None:
        """A call of the program has its memory, which is what its pins were for."""

    def of(self, program: int | None) -> list[R]:
        return [] if program is None else self._live.get(program, [])

    def victim(self, now_s: float) -> R:
        """The next to lose tokens. There must be one."""
        return next(iter(self._residents))

    def pinned(self, now_s: float) -> list[R]:
        """Those that other programs' calls must wait for, unless no call is running at all."""
        return []

    def place(self, now_s: float, program: int | None) -> tuple[bool, float]:
        """Of the calls that wait, the first with the lowest place begins next."""
        return False, 0

    def _disown(self, resident: R) -> None:
        if resident in (own := self.of(resident.program)):
            own.remove(resident)


class TtlShelf(EvictionOrder[R]):
    """Continuum. What is not pinned goes in LRU order, and then the pins of the youngest program."""

    pins = True

    def advise(self, now_s: float, advice: Advice) -> None:
        super().advise(now_s, advice)
        own = self.of(advice.program)
        for resident in own:
            if advice.state == "back":
                resident.awaited = _is_pinned(now_s, resident)
            elif resident is own[-1] or resident.pinned_until_s == math.inf:
                resident.pinned_until_s, resident.awaited = now_s + advice.pin_s, False

    def add(self, now_s: float, resident: R, finished: bool) -> None:
        if finished:
            resident.pinned_until_s = math.inf  # Until the keeper, which hears of it later, has advised.
        super().add(now_s, resident, finished)

    def spend(self, resident: R) -> None:
        super().spend(resident)
        resident.pinned_until_s, resident.awaited = -math.inf, False

    def began(self, program: int | None) -> None:
        for resident in self.of(program):
            resident.pinned_until_s, resident.awaited = -math.inf, False

    def victim(self, now_s: float) -> R:
        loose = (resident for resident in self._residents if not _is_pinned(now_s, resident))
        return next(loose, None) or max(self._residents, key=lambda resident: resident.program or 0)

    def pinned(self, now_s: float) -> list[R]:
        return [resident for own in self._live.values() for resident in own if _is_pinned(now_s, resident)]

    def place(self, now_s: float, program: int | None) -> tuple[bool, float]:
        pinned = any(_is_pinned(now_s, resident) for resident in self.of(program))
        return not pinned, math.inf if program is None else program


def _is_pinned(now_s: float, resident: CachedContext) -> bool:
    return resident.awaited or now_s < resident.pinned_until_s


class WorkflowShelf(EvictionOrder[R]):
    """What finished programs left goes first, as in PBKV, and then whatever has SAGA's highest score."""

    def __init__(self) -> None:
        super().__init__()
        self._spent: OrderedDict[R, None] = OrderedDict()
        self._reuse: dict[int, float] = {}

    def advise(self, now_s: float, advice: Advice) -> None:
        super().advise(now_s, advice)
        self._reuse[advice.program] = advice.reuse
        if advice.state == "gone":
            del self._reuse[advice.program]

    def spend(self, resident: R) -> None:
        super().spend(resident)
        self._spent[resident] = None

    def remove(self, resident: R) -> None:
        super().remove(resident)
        self._spent.pop(resident, None)

    def victim(self, now_s: float) -> R:
        if self._spent:
            return next(iter(self._spent))
        scores = self.scores(now_s)
        return max(scores, key=scores.__getitem__)

    def scores(self, now_s: float) -> Mapping[R, float]:
        """The prediction is for a program's latest cache. An older one is discounted once for each later."""
        longest_s = now_s - min(resident.left_s for resident in self._residents)
        largest = max(resident.tokens for resident in self._residents)
        return {
            resident: 0.3 * ((now_s - resident.left_s) / longest_s if longest_s > 0 else 0.0)
            + 0.5 * (1 - self._reuse[program] * DISCOUNT**passed)
            + 0.2 * resident.tokens / largest
            for program, own in self._live.items()
            for passed, resident in enumerate(reversed(own))
        }


def shelf_for(rule: KvRule) -> EvictionOrder[R]:
    return TtlShelf() if rule == "ttl" else WorkflowShelf() if rule == "workflow" else EvictionOrder()

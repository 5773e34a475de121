"""Amounts that a call holds from its start to its end, against a limit. They share this one mechanism.

A driver declares a limit under a name, for the whole run or for each node, and puts that name in the `needs`
of calls. A call that does not fit is parked in the line of the capacity that it lacks.

- A call that needs more than the limit runs alone. A limit of 0 admits nothing.
- A call does not pass an older one that waits for a larger amount, so small calls cannot starve a large one.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping

from agentsched.core.lines import CallLine
from agentsched.core.work import Call

_ROUNDING = 1e-9


class _Capacity:
    def __init__(self) -> None:
        self.limit: float | Mapping[str, float] = float("inf")
        self.held: defaultdict[str | None, dict[Call, float]] = defaultdict(dict)
        """By node, or under None for a limit on the whole run."""
        self.parked = CallLine()
        self.recalled: dict[Call, float] = {}

    def scope(self, node: str) -> str | None:
        return node if isinstance(self.limit, Mapping) else None

    def fits(self, amount: float, node: str, promised: float = 0.0) -> bool:
        limit = self.limit.get(node, 0.0) if isinstance(self.limit, Mapping) else self.limit
        held = sum(self.held[self.scope(node)].values()) + promised
        return limit > 0 and (not held or held + amount <= limit + _ROUNDING)


class Capacities:
    def __init__(self) -> None:
        self._capacities: defaultdict[str, _Capacity] = defaultdict(_Capacity)
        self._waits_for: dict[Call, _Capacity] = {}

    @property
    def any_parked(self) -> bool:
        return bool(self._waits_for)

    def set_limit(self, name: str, limit: float | Mapping[str, float]) -> None:
        """One limit for the run, or one for each node. A node that is not listed has none of it."""
        self._capacities[name].limit = limit

    def nodes_for(self, call: Call, nodes: Collection[str]) -> list[str]:
        """Those of the nodes on which the call fits. With none, it has been parked."""
        assert call.needs
        fitting = list(nodes)
        for name, amount in call.needs.items():
            capacity = self._capacities[name]
            first = capacity.parked.first()
            behind = first is not None and first.id < call.id and _amount(first, name) > amount
            fitting = [] if behind else [node for node in fitting if capacity.fits(amount, node)]
            if not fitting:
                capacity.parked.push(call)
                self._waits_for[call] = capacity
                break
        return fitting

    def hold(self, call: Call) -> None:
        for name, amount in (call.needs or {}).items():
            capacity = self._capacities[name]
            capacity.held[capacity.scope(call.node)][call] = amount

    def release(self, call: Call) -> None:
        for name in call.needs or ():
            capacity = self._capacities[name]
            del capacity.held[capacity.scope(call.node)][call]

    def forget(self, call: Call) -> bool:
        """The call is about to be neither parked nor recalled. Returns whether it was that here."""
        if (capacity := self._waits_for.pop(call, None)) is not None:
            capacity.parked.discard(call)
            capacity.recalled.pop(call, None)
        return capacity is not None

    def recall(self, nodes: Collection[str]) -> Iterator[Call]:
        """The parked calls for which there is room now, oldest first."""
        for name, capacity in self._capacities.items():
            while call := capacity.parked.first():
                amount, promised = _amount(call, name), sum(capacity.recalled.values())
                if not any(capacity.fits(amount, node, promised) for node in nodes):
                    break
                capacity.parked.pop_first()
                capacity.recalled[call] = amount
                yield call


def _amount(call: Call, name: str) -> float:
    return (call.needs or {})[name]

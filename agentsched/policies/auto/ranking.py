"""The ready calls of one stage, least remaining work first. Two rules keep any from starving.

Ageing: a call's score falls as its request gets older, and far younger ones of its class stop passing it.
Shares: the classes that are passed over earn a fifth of all work that starts, between them, and one that has
earned its next call goes first.
"""

from collections.abc import Hashable
from heapq import heapify, heappop, heappush

from agentsched.core.work import Call
from agentsched.policies.auto.forecast import WorkForecast

_SHARE = 0.2
_FAVOUR = 4
_PATIENCE = 8
"""A score has halved when the request is this many times older than its remaining work is long."""
_OVERDUE = 32
"""No request is passed by one of its class that arrived this many times its remaining work later."""


_Key = tuple[Hashable, str | None, int, bool]


class _Line:
    """The calls at one place, oldest request first."""

    __slots__ = ("calls", "order")

    def __init__(self) -> None:
        self.calls: dict[int, Call] = {}
        self.order: list[tuple[int, int]] = []

    def first(self) -> Call:
        while self.order[0][1] not in self.calls:
            heappop(self.order)
        return self.calls[self.order[0][1]]


class Ranking:
    def __init__(self, forecast: WorkForecast, unit_s: float, by_work: bool, in_turn: bool = False) -> None:
        """`unit_s` is about how long a unit of work takes. Unless `by_work`, calls keep their order.

        With `in_turn` they also keep it while none is favoured, that is while the KV cache has room.
        """
        self._forecast = forecast
        self._unit_s = unit_s
        self._by_work, self._in_turn = by_work, in_turn
        self._lines: dict[_Key, _Line] = {}
        self._keys: dict[Call, _Key] = {}
        self._waiting: dict[str, int] = {}
        self._earned: dict[str, float] = {}

    def __len__(self) -> int:
        return len(self._keys)

    def __contains__(self, call: Call) -> bool:
        return call in self._keys

    def add(self, call: Call, place: Hashable, favoured: bool = False) -> None:
        # Whatever keeps the first call of a line from starting must hold for the others too.
        self._keys[call] = key = place, call.pool, call.threads, favoured
        line = self._lines.get(key) or self._lines.setdefault(key, _Line())
        line.calls[call.id] = call
        heappush(line.order, (call.request.id if self._ranks(call) else call.id, call.id))
        name = call.request.group
        self._waiting[name] = self._waiting.get(name, 0) + 1

    def remove(self, call: Call) -> None:
        key = self._keys.pop(call)
        line = self._lines[key]
        del line.calls[call.id]
        if not line.calls:
            del self._lines[key]
        elif len(line.order) > 2 * len(line.calls) + 16:
            line.order = [entry for entry in set(line.order) if entry[1] in line.calls]
            heapify(line.order)
        name = call.request.group
        self._waiting[name] -= 1
        if not self._waiting[name]:
            del self._waiting[name]
            self._earned.pop(name, None)

    def candidates(self, now_s: float, evenly: bool = False) -> list[Call]:
        """The first call of each line, best first.

        `evenly` goes by a request's waiting calls alone, and then favours the one with the fewest turns.
        """
        firsts = [line.first() for line in self._lines.values()]
        if len(firsts) < 2:
            return firsts
        if not any(map(self._ranks, firsts)):
            return sorted(firsts, key=lambda call: call.id)
        if evenly:
            beside, turns = self._forecast.beside, self._forecast.turns
            return sorted(firsts, key=lambda call: (self._work(call) + beside(call), turns(call), call.id))
        firsts.sort(key=lambda call: (self._score(now_s, call), call.request.id, call.id))
        self._promote_overdue(firsts)
        if len(self._waiting) > 1:
            best = {call.request.group: call for call in reversed(firsts)}
            due = [call for name, call in best.items() if self._earned.get(name, 0.0) >= self._work(call)]
            if due:
                return due + [call for call in firsts if call not in due]
        return firsts

    def charge(self, call: Call) -> None:
        """A call that was removed has started."""
        name = call.request.group
        others = len(self._waiting) - (name in self._waiting)
        if not (others or self._earned):
            return
        work = self._work(call)
        for other in self._waiting:
            gain = -work if other == name else work * _SHARE / (1 - _SHARE) / others
            self._earned[other] = max(0.0, self._earned.get(other, 0.0) + gain)

    def _ranks(self, call: Call) -> bool:
        return self._by_work and (not self._in_turn or self._keys[call][-1])

    def _promote_overdue(self, firsts: list[Call]) -> None:
        """Promote old calls.

        By scores alone, k squared short calls could pass one that is k times as long.
        """
        leaders: dict[str, Call] = {}
        for index, call in enumerate(firsts):
            leader = leaders.setdefault(call.request.group, call)
            lag_s = leader.request.arrival_s - call.request.arrival_s
            if lag_s > 0 and lag_s > _OVERDUE * self._unit_s * self._forecast.left(self._keys[call][0], call):
                firsts.insert(firsts.index(leader), firsts.pop(index))
                leaders[call.request.group] = call

    def _work(self, call: Call) -> float:
        """A call's work.

        It is never 0, or a stream of free calls would add nothing to the other classes' shares.
        """
        return max(self._forecast.cost(call) or 0.0, 0.001 / self._unit_s)

    def _score(self, now_s: float, call: Call) -> float:
        place, _, _, favoured = self._keys[call]
        left_s = self._forecast.left(place, call) * self._unit_s / (_FAVOUR if favoured else 1)
        return left_s and left_s / (1 + (now_s - call.request.arrival_s) / (_PATIENCE * left_s))

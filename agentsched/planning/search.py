"""Which systems to try.

The first policy finds a size by bisection. Every policy then tries the largest system that would be
cheaper, and one that succeeds takes the search further down. Latency need not fall as a system grows, so
at the end all cheaper systems are tried if they are few. No step depends on time or on the workers.
"""

import heapq
import math
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import islice
from typing import overload

from agentsched.core.policy import Policy
from agentsched.planning.judge import Candidate, Judge
from agentsched.planning.question import SystemChoice
from agentsched.planning.traffic import MOST_PRESENT

RATE_STEP = 1.02
_CHECKS_A_POINT = 2
_SWEEP_CALLS = 200_000
"""The budget, in simulated calls, for trying every cheaper system."""
_START_CALLS = 200
"""The cost of setting up a simulation, in simulated calls."""

Line = Sequence[SystemChoice]
"""Systems in order, from the best possible answer to the one most likely to meet the target."""


class _Sizes(Sequence[SystemChoice]):
    """A lazy sequence of systems by core count. It may be very long, and few items are ever used."""

    def __init__(self, cores: range, gpus: int, rate: float | None) -> None:
        self._cores = cores
        self._rest = gpus, rate

    @overload
    def __getitem__(self, index: int) -> SystemChoice: ...
    @overload
    def __getitem__(self, index: slice) -> Line: ...
    def __getitem__(self, index: int | slice) -> SystemChoice | Line:
        cores = self._cores[index]
        return _Sizes(cores, *self._rest) if isinstance(cores, range) else SystemChoice(cores, *self._rest)

    def __len__(self) -> int:
        return len(self._cores)


def boundary(passes: Callable[[list[int]], list[bool]], size: int, probes: Iterable[int]) -> int | None:
    """The lowest passing index below `size`, assuming that all above it pass. Tests two indices at a time."""
    bad, good = -1, size
    asked = sorted({min(size - 1, max(0, probe)) for probe in probes})
    stride = max(1, asked[-1] - asked[0])
    while good - bad > 1:
        results = dict(zip(asked, passes(asked), strict=True))
        good = min([good, *(index for index in asked if results[index])])
        bad = max([bad, *(index for index in asked if index < good)])
        if good == size:
            steps, stride = (stride, 3 * stride), 4 * stride
        else:
            steps = (math.ceil((good - bad) / 3), 2 * (good - bad) // 3)
        asked = sorted({min(good - 1, bad + max(1, step)) for step in steps})
    return None if good == size else good


class Search:
    """`exhaustive` says that every better point was tried under every policy, or ruled out by its load."""

    def __init__(self, judge: Judge) -> None:
        self.best: Candidate | None = None
        self.exhaustive = False
        self._judge = judge
        self._traffic = judge.traffic
        self._question = judge.traffic.question
        self._lead = self._question.policies[0]

    def highest_rate(self) -> None:
        if line := self._rates():
            # Only the bound from the cores is tight. The bound from the GPU is several times too high.
            cpu_bound = (line[0].rate or 0) * RATE_STEP**2 > self._traffic.most_rate(*line[0][:2])
            self._descend(line, self._lead, (5, 15) if cpu_bound else (45, 80))
            while self._challenge(line):
                pass

    def cheapest_system(self) -> None:
        lines = {gpus: line for gpus in self._question.gpus if (line := self._sizes(gpus))}
        if not lines:
            return
        counts = list(lines)
        first = self._boundary([line[-1] for line in lines.values()], self._lead, (0, 1))
        index, stride = len(counts) if first is None else first, 1
        while index < len(counts):
            line = self._better(lines[counts[index]])
            if line and (self.best is None or self._judge.screen(line[-1:], [self._lead])[0]):
                step = max(1, line[0].cores // 16)
                self._descend(line, self._lead, (step - 1, 2 * step - 1))
            stride = 1 if self.best else 2 * stride
            index += max(1, stride // 2)

        # Another policy may do with fewer GPUs than the first could.
        fewer = counts[: len(counts) if first is None else first]
        for gpus in counts[len(fewer) :]:
            while self._challenge(lines[gpus]):
                pass
        for gpus in reversed(fewer):
            if not self._challenge(lines[gpus]):
                break
            while self._challenge(lines[gpus]):
                pass
        self._sweep(lines)

    def look_around(self) -> None:
        """Simulate slightly more hardware or slightly less load, to show how sensitive the latency is."""
        if (best := self.best) is None:
            return
        cores, gpus, rate = best.point
        if self._question.seeks_rate and rate:
            points = [SystemChoice(cores, gpus, float(f"{rate * share:.3g}")) for share in (0.5, 0.8)]
        else:
            counts = {math.ceil(cores * factor) for factor in (1.1, 1.3)}
            points = [
                SystemChoice(count, gpus, rate) for count in sorted(counts) if count in self._question.cores
            ]
        self._judge.look([each for point in points for each in self._judge.candidates(point, [best.family])])

    def _sizes(self, gpus: int) -> Line:
        least = self._traffic.least_cores(gpus)
        cores = range(0) if least is None else range(least, self._question.cores.stop)
        return _Sizes(cores, gpus, self._traffic.rate)

    def _rates(self) -> Line:
        traffic, profile = self._traffic, self._question.profile
        cores, gpus = self._question.cores[0], self._question.gpus[0]
        mean_s = max(traffic.unloaded_mean_s, 1e-6)
        most = min(traffic.most_rate(cores, gpus), MOST_PRESENT / mean_s)
        alone = traffic.alone.summary
        if profile and (llm_s := sum(s["running_s"] for s in alone["stages"] if s["kind"] != "tool")):
            most = min(most, gpus // profile.gpus * profile.max_seqs * alone["counts"]["completed"] / llm_s)
        if not most:
            return []
        # At the lowest rate, requests hardly ever overlap.
        powers = range(math.ceil(math.log(most, RATE_STEP)) - 1, -(10**6), -1)
        rates = (float(f"{RATE_STEP**power:.3g}") for power in powers)
        count = math.ceil(math.log(max(100, 1000 * most * mean_s), RATE_STEP))
        return [SystemChoice(cores, gpus, rate) for rate in islice(rates, count) if rate < most]

    def _better(self, line: Line) -> Line:
        if self.best is None:
            return line
        rank = self._question.rank
        return line[: bisect_left(line, rank(self.best.point), key=rank)]

    def _boundary(self, line: Line, family: Policy | str, probes: Iterable[int]) -> int | None:
        def passes(indices: list[int]) -> list[bool]:
            return [bool(found) for found in self._judge.screen([line[index] for index in indices], [family])]

        return boundary(passes, len(line), probes)

    def _descend(self, line: Line, family: Policy | str, probes: Iterable[int]) -> bool:
        """Find the first system that passes screening, then move on until one is confirmed."""
        if (first := self._boundary(line, family, probes)) is None:
            return False
        for tries, index in enumerate(_widening(first, len(line) - 1)):
            if self._settle(line[index], family):
                return True
            # Where more cores hardly help, each step would be as close to the target as the last.
            if tries == 2 and not self._settle(line[-1], family):
                return False
        return False

    def _challenge(self, line: Line) -> bool:
        """Try every policy on the easiest system that would improve the answer. True if one succeeds."""
        if not (line := self._better(line)) or self._judge.checks(line[-1]) >= _CHECKS_A_POINT:
            return False
        (winner,) = self._judge.screen(line[-1:], self._question.policies)
        last = len(line) - 1
        return winner is not None and self._descend(line, winner.family, (last - 1, last - 3))

    def _settle(self, point: SystemChoice, family: Policy | str) -> bool:
        for families in ([family], self._question.policies):
            (found,) = self._judge.screen([point], families)
            affordable = self._judge.checks(point) < _CHECKS_A_POINT
            if found and (found.checked or affordable) and self._judge.confirm(found):
                self.best = found
                return True
        return False

    def _sweep(self, lines: Mapping[int, Line]) -> None:
        judge, traffic, families = self._judge, self._traffic, self._question.policies
        points, calls = list[SystemChoice](), 0.0
        for point in heapq.merge(*map(self._better, lines.values()), key=self._question.rank):
            untried = (each for each in judge.candidates(point, families) if not each.outcomes)
            for requests in (traffic.trial(point, each.policy, 0).requests for each in untried):
                calls += (_START_CALLS + requests * traffic.calls) * traffic.seeds
            if calls > _SWEEP_CALLS:
                break
            points.append(point)
        self.exhaustive = calls <= _SWEEP_CALLS
        if not self.exhaustive:
            if (best := self.best) is None:
                return
            points, families = list(self._better(lines[best.point.gpus])[-3:]), [best.family]
        for point, found in zip(points, judge.screen(points, families), strict=True):
            if found and self._settle(point, found.family):
                return


def _widening(first: int, last: int) -> Iterator[int]:
    """first, then 1, 2, 4, 8 and so on beyond it, and last."""
    beyond = 0
    while first + beyond < last:
        yield first + beyond
        beyond = max(1, 2 * beyond)
    yield last

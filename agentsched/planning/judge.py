"""Decide whether a candidate meets the target.

All candidates run on the same seeds, and get more seeds while the result is uncertain. Choosing the best of
many favours lucky ones, so the winner has to meet the target again on fresh seeds.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Literal

from agentsched.core.errors import InputError
from agentsched.core.policy import Policy
from agentsched.planning import choices
from agentsched.planning.estimate import Estimate, estimate, groups
from agentsched.planning.question import SystemChoice
from agentsched.planning.traffic import Traffic
from agentsched.planning.trial import Runner, TrialResult

Verdict = Literal["confirmed", "meets", "too close to call", "misses", "overloaded"]

FIRST_FRESH_SEED = 1000
_LOOKS = (1, 2, 4)
_FRESH_LOOKS = (4, 8, 12)
_RIVALS = 2
"""Shared seeds rank one system's candidates well in the first round, so only this many get more seeds."""
_KEPT_UP = 0.97


@dataclass(eq=False)
class Candidate:
    """`ratio` is its P90 over the target, for the class where that is highest."""

    point: SystemChoice
    family: Policy | str
    policy: Policy
    outcomes: list[TrialResult] = field(default_factory=list)
    fresh: list[TrialResult] = field(default_factory=list)
    estimates: dict[str, Estimate] = field(default_factory=dict)
    ratio: float = math.inf
    verdict: Verdict = "misses"
    decided: bool = False
    checked: bool = False


class Judge:
    def __init__(self, traffic: Traffic, run: Runner) -> None:
        self.traffic = traffic
        self.simulations = 1
        self._run = run
        self._targets_s = traffic.question.targets_s
        self._known: dict[tuple[SystemChoice, str], Candidate] = {}

    @property
    def tried(self) -> list[Candidate]:
        return [candidate for candidate in self._known.values() if candidate.outcomes]

    def candidates(self, point: SystemChoice, families: Iterable[Policy | str]) -> list[Candidate]:
        return [
            self._known.setdefault((point, repr(policy)), Candidate(point, family, policy))
            for family in families
            for policy in choices.settings(family, point, self.traffic)
        ]

    def look(self, candidates: Sequence[Candidate], looks: int = 1) -> None:
        """Simulate each candidate on the first `looks` rounds of seeds, unless that has been done."""
        wanted = looks * self.traffic.seeds
        numbers = [(each, number) for each in candidates for number in range(len(each.outcomes), wanted)]
        for (each, _), outcome in zip(numbers, self._simulate(numbers), strict=True):
            each.outcomes.append(outcome)
        for each in dict(numbers):
            self._weigh(each, each.outcomes, by_block=self.traffic.steady and self.traffic.random)

    def screen(
        self, points: Sequence[SystemChoice], families: Sequence[Policy | str]
    ) -> list[Candidate | None]:
        """For each system, its best candidate among those that seem to meet the target."""
        fields = [self.candidates(point, families) for point in points]
        self.look([each for rivals in fields for each in rivals])
        for looks in _LOOKS[1:] if self.traffic.random else ():
            leaders = (sorted(rivals, key=lambda each: each.ratio)[:_RIVALS] for rivals in fields)
            self.look([each for some in leaders for each in some if not each.decided], looks)
        passed = ([each for each in rivals if each.verdict in ("meets", "confirmed")] for rivals in fields)
        return [min(some, key=_standing, default=None) for some in passed]

    def confirm(self, candidate: Candidate) -> bool:
        """Whether the candidate keeps up with a surge, and its bounds on fresh seeds meet the targets."""
        if candidate.checked:
            return candidate.verdict == "confirmed"
        candidate.checked = candidate.decided = True
        if not self._keeps_up(candidate):
            candidate.verdict = "overloaded"
            return False
        for looks in _FRESH_LOOKS if self.traffic.random else ():
            numbers = range(len(candidate.fresh), looks * self.traffic.seeds)
            candidate.fresh += self._simulate([(candidate, FIRST_FRESH_SEED + number) for number in numbers])
            self._weigh(candidate, candidate.fresh, by_block=False)
            if candidate.decided or candidate.verdict != "meets":
                break
        if not candidate.decided and candidate.verdict != "overloaded":
            candidate.verdict = "too close to call"
        elif candidate.verdict == "meets":
            candidate.verdict = "confirmed"
        candidate.decided = True
        return candidate.verdict == "confirmed"

    def checks(self, point: SystemChoice) -> int:
        return sum(each.checked for each in self._known.values() if each.point == point)

    def first_ratio(self, candidate: Candidate) -> float:
        """The candidate's ratio on the seeds that all candidates share, for a paired comparison."""
        return self._ratio(self._estimates(candidate.outcomes[: self.traffic.seeds], by_block=False), 0)

    def _simulate(self, numbers: Sequence[tuple[Candidate, int]]) -> list[TrialResult]:
        self.simulations += len(numbers)
        return self._run([self.traffic.trial(each.point, each.policy, number) for each, number in numbers])

    def _keeps_up(self, candidate: Candidate) -> bool:
        """Test with a surge, because noise or a lax target can hide a backlog that grows by a few percent."""
        traffic = self.traffic
        if not traffic.lasts():
            return True
        numbers = range(1, 3 if traffic.question.scenario.order is None else 2)
        self.simulations += len(numbers)
        outcomes = self._run(
            [traffic.surge(candidate.point, candidate.policy, FIRST_FRESH_SEED - n) for n in numbers]
        )
        kept_up = fmean(outcome.kept_up or 0.0 for outcome in outcomes)
        return kept_up >= _KEPT_UP or not any(self._slowed(outcome, 1.1) for outcome in outcomes)

    def _slowed(self, outcome: TrialResult, factor: float) -> bool:
        """Whether requests slowed down.

        Long requests or a rising rate also pile up work, without a slowdown.
        """
        mean_s: float = outcome.summary["latency_s"]["total"]["mean"] or 0.0
        return mean_s > factor * self.traffic.unloaded_mean_s

    def _weigh(self, candidate: Candidate, outcomes: Sequence[TrialResult], by_block: bool) -> None:
        candidate.estimates = found = self._estimates(outcomes, by_block)
        for name in self._targets_s.keys() - found.keys():
            raise InputError(
                f"the class {name} has a target, but none of its requests is among those that are counted: "
                "give more requests, or a shorter warm-up"
            )
        candidate.ratio, low, high = (self._ratio(found, bound) for bound in range(3))
        signs = sum(outcome.summary["overloaded"] and self._slowed(outcome, 1.5) for outcome in outcomes)
        overloaded = 2 * signs >= len(outcomes)
        candidate.verdict = "overloaded" if overloaded else "meets" if candidate.ratio <= 1 else "misses"
        candidate.decided = low > 1 or (high <= 1 and not overloaded)

    def _estimates(self, outcomes: Sequence[TrialResult], by_block: bool) -> dict[str, Estimate]:
        found = {name: estimate(groups(outcomes, name, by_block)) for name in self.traffic.shares}
        return {name: each for name, each in found.items() if each}

    def _ratio(self, found: dict[str, Estimate], bound: int) -> float:
        # Allow for rounding of simulated time, so that a latency exactly at the target passes.
        ratios = (
            found[name][bound] / target_s for name, target_s in self._targets_s.items() if name in found
        )
        return round(max(ratios, default=0.0), 9)


def _standing(candidate: Candidate) -> tuple[bool, float]:
    return candidate.verdict != "confirmed", candidate.ratio

"""The load to plan for: the resources that its requests need, and the trials that test a system under it."""

import dataclasses
import math
from bisect import bisect_right
from collections import Counter, defaultdict
from statistics import fmean
from typing import Literal

from agentsched.config.shared_options import MAX_REQUESTS
from agentsched.core.errors import InputError
from agentsched.core.policy import Policy
from agentsched.planning.estimate import Estimate, estimate, groups
from agentsched.planning.question import ALL, Question, SystemChoice
from agentsched.planning.trial import Runner, Trial, blended, programs
from agentsched.policies.fcfs import Fcfs
from agentsched.scenario.definition import Scenario
from agentsched.scenario.demand import Pause, ToolDemand
from agentsched.sim.nodes import NodeCpus
from agentsched.sim.offering import offer

Shape = Literal["poisson", "closed", "batch", "recorded", "phases"]

SURGE = 1.05
FEWEST_ARRIVALS = 40
"""The fewest recorded arrivals from which a rate is estimated."""
MOST_PRESENT = 5000
_CALLS_A_RUN = 3000
_SURVEYED = 20_000
_FEWEST_COUNTED = 10
"""The fewest requests of a class with a target in each steady run. Fewer give no usable P90."""


class Traffic:
    """`rate` is the mean rate of an open loop. `unloaded_s` is the latency of requests that run alone."""

    def __init__(self, question: Question, run: Runner) -> None:
        self.question = question
        self._scenario = scenario = question.scenario
        self._cycles_s: float | None = None
        self._in_cycles: dict[int, int] = {}
        self.shape, self.rate, self.requests = self._shape()
        self.steady = self.shape in ("poisson", "closed")
        self.random = self.shape in ("poisson", "phases") or _draws(scenario)
        self._survey()

        rarest = min(self.shares[name] for name in question.targets_s)
        enough = max(500, _CALLS_A_RUN / self.calls, min(_SURVEYED, 100 / rarest))
        # Recorded requests change over the course of a trace, so a run has to include them all.
        self._counted = math.ceil(max(enough, scenario.requests if scenario.order is not None else 0))
        if scenario.mixes:
            turn = min(scenario.mix_every * len(scenario.mixes), 5 * _SURVEYED)
            self._counted = turn * math.ceil(self._counted / turn)
        self._fewest = math.ceil(min(_SURVEYED, _FEWEST_COUNTED / rarest))
        count = math.ceil(enough) if scenario.order is None else scenario.requests
        largest = SystemChoice(question.cores[-1], question.gpus[0], None)
        (self.alone,) = run([Trial(largest, Fcfs(), scenario.load.seed, "alone", count, range(count))])
        self.unloaded_s: dict[str, Estimate] = {}
        for name in self.shares:
            if found := estimate(groups([self.alone], name, by_block=scenario.order is None and self.random)):
                self.unloaded_s[name] = found
        for name in question.targets_s.keys() - self.unloaded_s.keys():
            raise InputError(f"the class {name} is too rare to have a P90: give it a larger share")
        self.unloaded_mean_s: float = self.alone.summary["latency_s"]["total"]["mean"] or 0.0
        # The time that a system takes to fill depends on how long a request may take.
        usual_s = max(found.p90_s for found in self.unloaded_s.values())
        usual_s = usual_s if math.isfinite(usual_s) else self.unloaded_mean_s
        self.stay_s = max(usual_s, min(max(question.targets_s.values()), 10 * usual_s))

    @property
    def seeds(self) -> int:
        """The number of seeds in one round of evaluating a candidate."""
        if self.steady or not self.random:
            return 1
        return max(2, min(8, round(_CALLS_A_RUN / self.calls / self.requests)))

    def lasts(self) -> bool:
        """Whether arrivals go on for long enough that a system can be overloaded."""
        return self.shape in ("poisson", "phases") or (
            self.shape == "recorded" and self.requests >= FEWEST_ARRIVALS
        )

    def present(self, rate: float | None) -> int:
        """An estimate of the peak number of concurrent requests in a system that meets the target."""
        if rate is None:
            return self._scenario.load.concurrency or self.requests
        return math.ceil(min(MOST_PRESENT, rate * self.stay_s))

    def trial(self, point: SystemChoice, policy: Policy, number: int) -> Trial:
        seed = self._scenario.load.seed + number
        if not self.steady:
            speed = point.rate / self.rate if point.rate and self.rate else 1.0
            return Trial(point, policy, seed, "own", self._arrivals(seed), speed=speed)
        present = self.present(point.rate)
        pace = point.rate or present / (self.unloaded_mean_s or math.inf)
        counted = max(self._fewest, self.question.requests or max(self._counted, 5 * present))
        own = max(self._scenario.warmup_requests, min(self._scenario.warmup_s * pace, _SURVEYED))
        warmup = math.ceil(max(2 * present, counted / 10, own))
        arrivals: Literal["own", "poisson"] = "own" if self.shape == "closed" else "poisson"
        return Trial(
            point, policy, seed, arrivals, warmup + counted + present, range(warmup, warmup + counted)
        )

    def surge(self, point: SystemChoice, policy: Policy, number: int) -> Trial:
        """A trial slightly above the mean rate, with even arrivals, so that a backlog is not by chance."""
        assert point.rate is not None
        warmup = max(3 * self.present(point.rate), self._counted // 4)
        requests = warmup + max(self._counted, 2 * warmup)
        point, seed = point._replace(rate=point.rate * SURGE), self._scenario.load.seed + number
        return Trial(point, policy, seed, "even", requests, range(warmup, requests))

    def most_rate(self, cores: int, gpus: int) -> float:
        """The rate at which the tools would need all of these cores, whatever the policy."""
        question = self.question
        if (held := question.held_cores(gpus)) > question.nodes * cores:
            return 0.0
        if not self.cpu_s:
            return math.inf
        system = self._scenario.system.model_copy(update={"cores": cores})
        replicas = gpus // question.profile.gpus if question.profile else 0
        return NodeCpus(system, replicas, held / (replicas or 1)).peak_rate() / self.cpu_s

    def least_cores(self, gpus: int) -> int | None:
        """The fewest allowed cores that can hold the LLM servers and the tools' CPU work."""
        rate = self.rate if self.rate and self.lasts() else 0.0
        # The rounding of a mean must not let a load of exactly 100% through.
        cores = self.question.cores
        index = bisect_right(cores, rate * (1 + 1e-9), key=lambda count: self.most_rate(count, gpus))
        return cores[index] if index < len(cores) else None

    def _arrivals(self, seed: int) -> int:
        """The arrivals in a run that is not steady.

        Phases run in whole cycles, so that all weigh the same.
        """
        if self._cycles_s is None:
            return self.requests
        if seed not in self._in_cycles:
            ample = self.requests + math.ceil(8 * math.sqrt(self.requests))
            load = dataclasses.replace(self._scenario.load, seed=seed)
            times_s = offer(dataclasses.replace(self._scenario, requests=ample, load=load)).times_s
            self._in_cycles[seed] = max(1, bisect_right(times_s, self._cycles_s))
        return self._in_cycles[seed]

    def _shape(self) -> tuple[Shape, float | None, int]:
        scenario, requests = self._scenario, self._scenario.requests
        if scenario.phases:
            cycle = sum(phase.rate * phase.duration_s for phase in scenario.phases)
            cycle_s = sum(phase.duration_s for phase in scenario.phases)
            if self.question.requests is None:
                if cycle > MAX_REQUESTS:
                    raise InputError(
                        f"the phases bring {cycle:,.0f} requests, and a run may have {MAX_REQUESTS:,}: "
                        "shorten them"
                    )
                cycles = max(1, round(requests / cycle))
                self._cycles_s, requests = cycles * cycle_s, math.ceil(cycles * cycle)
            return "phases", cycle / cycle_s, requests
        times_s = () if scenario.arrivals_s is None else scenario.arrivals_s[:requests]
        if times_s and times_s[-1] > 0 and (requests >= FEWEST_ARRIVALS or not self.question.seeks_rate):
            return "recorded", (requests - 1) / times_s[-1], requests
        if scenario.load.rate or self.question.seeks_rate:
            return "poisson", scenario.load.rate, requests
        return ("closed" if scenario.load.concurrency else "batch"), None, requests

    def _survey(self) -> None:
        """Sets the classes' shares, a request's mean calls and least CPU time, and a tool's most threads."""
        scenario = self._scenario
        count = _SURVEYED if scenario.order is None else scenario.requests
        scenario = blended(dataclasses.replace(scenario, requests=count))
        counts = Counter(scenario.classes[number].name for number in offer(scenario).classes)
        self.shares = {ALL: 1.0} | {name: some / count for name, some in counts.items()}
        for name in self.question.targets_s.keys() - self.shares.keys():
            raise InputError(f"the class {name} has a target, but no requests")
        work_s: defaultdict[str, list[float]] = defaultdict(list)
        calls, steps, self.threads = [], 0, 1
        for program in programs(scenario):
            calls.append(sum(type(step) is not Pause for step in program.steps))
            tools = [step for step in program.steps if type(step) is ToolDemand]
            work_s[program.name].append(sum(map(_least_cpu_s, tools)))
            self.threads = max([self.threads, *(step.threads for step in tools)])
            steps += len(program.steps)
            ample = steps > _SURVEYED and len(calls) >= 1000 and len(work_s) == len(counts)
            if ample and self._scenario.order is None:
                break
        self.calls = max(1.0, fmean(calls))
        # Average by class, since a rare, heavy class may be far from its share in the first requests.
        self.cpu_s = fmean([fmean(work_s[name]) for name in counts], list(counts.values()))


def _draws(scenario: Scenario) -> bool:
    """Whether the seed changes the requests or their order."""
    if scenario.order is not None:
        return False
    one, other = (
        dataclasses.replace(scenario, requests=1000, load=dataclasses.replace(scenario.load, seed=seed))
        for seed in (0, 1)
    )
    return any(a != b for a, b in zip(programs(one), programs(other), strict=True))


def _least_cpu_s(step: ToolDemand) -> float:
    """The least CPU time of a call, which coalescing may reduce."""
    if step.batch is None:
        return step.cpu_s
    size, further = step.batch
    return step.cpu_s * min(1.0, (1 + further * (size - 1)) / size)

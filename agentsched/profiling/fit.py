"""From measurements to a scenario, and to the caps that they suggest."""

import dataclasses
import itertools
import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from agentsched.core import replay
from agentsched.core.demand import Pause, Program, ToolDemand
from agentsched.core.policy import Setting
from agentsched.core.result import Result
from agentsched.formats.scenario import FORMAT, parse_scenario
from agentsched.policies.mas import Mas
from agentsched.policies.microbatch import Microbatch
from agentsched.profiling.measure import Measurements
from agentsched.profiling.steps import steps_of
from agentsched.sim.runs import simulate
from agentsched.sim.sources import recorded_system

_GAIN_RATIO = 1.1
"""The paper's rule: a doubling of the batch that gains less than this is not worth its latency."""
_NOISE = 1.1
"""Two runs of one tool on a shared machine can differ by this much, so a smaller slowdown is not fitted."""
_LEAST_CPU_S = 0.2


@dataclass(frozen=True)
class Profile:
    """`document` is the scenario, as its TOML file parses. The rest is for the reader."""

    document: dict[str, Any]
    stages: list[dict[str, Any]]
    batches: list[dict[str, Any]]
    recommended: dict[str, Any]
    notes: list[str]


def fit(measured: Measurements, shares: Mapping[str, float], smt: bool) -> Profile:
    """`smt` says that the measured cores are hardware threads, two to a physical core."""
    first = measured.alone[0]
    recorded = recorded_system(first.environment, "the run")
    programs = _averaged(*(_programs(result) for result in measured.alone))
    system = {"cores": recorded.cores, **_idle(measured.idle_cores)}
    system |= {
        key: value for key, value in vars(recorded).items() if key in ("gpu", "gpus", "remote_llm") and value
    }
    drift = _drift(measured)
    tools, slowest = _limits(measured, programs, recorded.cores, smt, max(_NOISE, drift))
    if slowest > 1:
        system["smt"] = round(max(1.0, 2 / slowest), 3)

    stages = _stages(programs)
    programs = _with_driver_time(programs, measured.driver_cpu_s)
    names = list(dict.fromkeys(program.name for program in programs))
    members = {
        name: [program for program in programs if program.name == name] for name in shares if name in names
    }
    document: dict[str, Any] = {
        "format": FORMAT,
        "system": system,
        "load": {"requests": len(programs)},
        "class": [
            {"name": name, "share": shares[name], "kind": group[0].kind, "steps": steps_of(group, tools)}
            for name, group in members.items()
        ],
    }
    order = [list(members).index(program.name) for program in programs]
    system["contention"] = _contention(document, order, measured.batches)

    batches = _gain_ratios(measured.batches)
    b_cap = batches[0]["size"]
    for row in itertools.takewhile(lambda row: row["gain_ratio"] > _GAIN_RATIO, batches[1:]):
        b_cap = row["size"]
    notes = list(
        dict.fromkeys(note for run in (first, *measured.batches.values()) for note in run.summary["notes"])
    )
    if drift > _NOISE:
        notes.append(
            f"The same calls, one at a time, differed by {drift - 1:.0%} in CPU time between passes. "
            "This machine's speed drifts, and predictions for it can be off by as much."
        )
    if b_cap == batches[-1]["size"]:
        notes.append(
            "Throughput was still rising at the largest batch: B_cap may be higher. Raise --max-batch."
        )
    if failed := len(first.requests) - len(programs):
        error = next(request.error for request in first.requests if request.error)
        notes.append(f"{failed} requests did not complete and are left out, the first with: {error}")
    if first.environment.get("llm") == "local" and first.environment.get("device"):
        notes.append("r(BS) is with the embedded engine. The scenario runs the same calls on a modelled GPU.")
    caps = Mas(b_cap=b_cap).build(Setting(recorded.cores)).limits
    return Profile(document, stages, batches, {"b_cap": b_cap, **caps}, notes)


def _programs(result: Result) -> list[Program]:
    completed = [request for request in result.requests if request.status == "completed"]
    programs = replay.programs(completed, result.spans, result.environment["cores"])
    # In one batch, each agent's first step waits for all the others to start, which is no cost of its own.
    return [_without_start(program, len(programs)) for program in programs]


def _without_start(program: Program, agents: int) -> Program:
    first = program.steps[0] if program.steps else None
    if program.after is None and isinstance(first, Pause) and first.seconds < 0.005 * agents:
        return program._replace(steps=program.steps[1:])
    return program


def _averaged(first: Sequence[Program], last: Sequence[Program]) -> list[Program]:
    """The first run's programs, with each tool's costs averaged where the last run made the same calls."""

    def mean(one: Program, other: Program) -> Program:
        mine, theirs = _tools(one), _tools(other)
        if [step.name for step in mine] != [step.name for step in theirs]:
            return one
        twins = iter(theirs)

        def blend(step: ToolDemand) -> ToolDemand:
            twin = next(twins)
            return step._replace(cpu_s=(step.cpu_s + twin.cpu_s) / 2, wait_s=(step.wait_s + twin.wait_s) / 2)

        return one._replace(
            steps=[blend(step) if isinstance(step, ToolDemand) else step for step in one.steps]
        )

    return list(map(mean, first, last)) if len(first) == len(last) else list(first)


def _with_driver_time(programs: Sequence[Program], driver_cpu_s: float) -> list[Program]:
    """The driver works on the same cores, so each tool call is charged an equal part of its CPU time."""
    each_s = driver_cpu_s / max(1, sum(len(_tools(program)) for program in programs))

    def charged(step: ToolDemand) -> ToolDemand:
        return step._replace(cpu_s=step.cpu_s + each_s, wait_s=max(0.0, step.wait_s - each_s))

    return [
        program._replace(
            steps=[charged(step) if isinstance(step, ToolDemand) else step for step in program.steps]
        )
        for program in programs
    ]


def _tools(program: Program) -> list[ToolDemand]:
    return [step for step in program.steps if isinstance(step, ToolDemand)]


def _drift(measured: Measurements) -> float:
    """The slowest pass over the fastest, on the first requests, which every pass with no neighbours ran."""
    passes = [_programs(run) for run in (*measured.alone, measured.batches[1])]
    common = min(map(len, passes))
    costs_s = [
        sum(step.cpu_s for program in programs[:common] for step in _tools(program)) for programs in passes
    ]
    return max(costs_s) / min(costs_s) if min(costs_s) >= _LEAST_CPU_S else 1.0


def _idle(idle_cores: Mapping[int, float]) -> dict[str, float]:
    few, many = min(idle_cores), max(idle_cores)
    each = max(0.0, (idle_cores[many] - idle_cores[few]) / (many - few)) if many > few else 0.0
    return {
        "background_cores": round(max(0.0, idle_cores[few] - each * few), 4),
        "idle_worker_cores": round(each, 5),
    }


def _limits(
    measured: Measurements, programs: Sequence[Program], cores: int, smt: bool, noise: float
) -> tuple[dict[str, dict[str, float]], float]:
    """Each tool's `bandwidth` and `gil`, and the slowdown that SMT explains, from runs with every core busy.

    A call that waits for memory uses more CPU time than it does alone. One that waits for the GIL does not,
    but is off the run queue meanwhile.
    """
    # The largest batch that oversubscribes nothing, so that contention is no part of what is seen.
    size = max(size for size in measured.batches if size <= cores)
    run = measured.batches[size]
    if size < 2 or run.summary["counts"]["completed"] < len(run.requests):
        return {}, 1.0
    alone_s, busy_s, more_wait_s = (defaultdict[str, float](float) for _ in range(3))
    threads = {}
    for base, program in zip(itertools.cycle(programs), _programs(run), strict=False):
        for sign, times_s, steps in ((-1, alone_s, _tools(base)), (1, busy_s, _tools(program))):
            for step in steps:
                times_s[step.name] += step.cpu_s
                more_wait_s[step.name] += sign * step.wait_s
                threads[step.name] = min(cores, size * step.threads)
    slowdown = {name: busy_s[name] / alone_s[name] for name in alone_s if alone_s[name] >= _LEAST_CPU_S}
    common = min(2.0, *slowdown.values()) if smt and slowdown and min(slowdown.values()) > 1 else 1.0

    tools: defaultdict[str, dict[str, float]] = defaultdict(dict)
    for name, factor in slowdown.items():
        # A full set of threads asks for `factor` times the bandwidth that there is.
        if factor / common > noise:
            tools[name]["bandwidth"] = round(min(1.0, factor / threads[name]), 4)
        # n calls behind one lock take n * gil times as long as one.
        stretch = 1 + more_wait_s[name] / alone_s[name]
        if name in measured.threaded and stretch > noise:
            tools[name]["gil"] = round(min(1.0, stretch / threads[name]), 4)
    return tools, common


def _contention(document: Mapping[str, Any], order: Sequence[int], batches: Mapping[int, Result]) -> float:
    """The value at which simulated tool calls take as long as the real ones did in oversubscribed batches."""
    scenario = dataclasses.replace(parse_scenario(document, "the profile", Path()), order=order)
    crowded = {
        size: run
        for size, run in batches.items()
        if size > scenario.system.cores and not run.summary["workers"]["limited"]
    }

    def tool_s(result: Result) -> float:
        return float(sum(stage["running_s"] for stage in result.summary["stages"] if stage["kind"] == "tool"))

    def excess(contention: float) -> float:
        system = dataclasses.replace(scenario.system, contention=contention)
        return sum(
            tool_s(
                simulate(
                    dataclasses.replace(scenario, system=system, requests=len(run.requests)),
                    Microbatch(b_cap=size),
                )
            )
            - tool_s(run)
            for size, run in crowded.items()
        )

    from scipy.optimize import brentq

    # Where even a large cost cannot explain the runs, the time went elsewhere than to the cores.
    if not crowded or excess(0.0) >= 0 or excess(2.0) <= 0:
        return 0.0
    return round(float(brentq(excess, 0.0, 2.0, xtol=1e-4)), 4)


def _gain_ratios(batches: Mapping[int, Result]) -> list[dict[str, Any]]:
    rows: list[dict[str, Any]] = []
    for size, run in sorted(batches.items()):
        throughput = len(run.requests) / run.summary["makespan_s"]
        ratio = throughput / rows[-1]["throughput_rps"] if rows else None
        rows.append({"size": size, "throughput_rps": throughput, "gain_ratio": ratio})
    return rows


def _stages(programs: Sequence[Program]) -> list[dict[str, Any]]:
    calls = defaultdict(list)
    for program in programs:
        for step in _tools(program):
            calls[step.name].append(step)
    rows = []
    for name, steps in calls.items():
        cpu_s = statistics.fmean(step.cpu_s for step in steps)
        spread_s = statistics.pstdev(step.cpu_s for step in steps)
        wait_s = statistics.fmean(step.wait_s for step in steps)
        cv = spread_s / cpu_s if cpu_s else None
        rows.append({"tool": name, "calls": len(steps), "cpu_s": cpu_s, "cpu_cv": cv, "wait_s": wait_s})
    return rows

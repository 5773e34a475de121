"""`--speculate` on chemcrow, with real tools and the emulated GPU. It learns on other molecules."""

import argparse
import asyncio
import statistics
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from agentsched.analysis.text_table import table
from agentsched.config.options import Options
from agentsched.core.errors import InputError
from agentsched.features.speculation.patterns import Patterns
from agentsched.features.speculation.runtime.pattern_file import read_patterns
from agentsched.formats.results import ResultFolder
from agentsched.host.cores import usable_cores
from agentsched.metrics.run_data import RunData
from agentsched.policies.auto import Auto
from agentsched.runtime.launch import open_session
from agentsched.runtime.orders import Agent, Order, RunPlan
from agentsched.scenario.arrivals import Load
from agentsched.workloads.chemcrow import molecule_tools, workload  # type: ignore[import-untyped]
from agentsched.workloads.chemcrow.molecules import LIBRARY, SETS  # type: ignore[import-untyped]
from agentsched.workloads.tool_loop import LoopCall, ToolLoop  # type: ignore[import-untyped]

from ._neighbours import Neighbours

_LEAST_GAIN = 1.25
_MOST_COST = 0.03
_CORES = 2
_LESSONS = list(LIBRARY.values())[:3]
"""None of them is an input of the workload."""


class Case(NamedTuple):
    """With no `concurrency`, the requests of a round arrive as one batch."""

    label: str
    requests: int = 4
    concurrency: int | None = 1
    molecules: str = "heavy"
    gpu: str | None = None
    backwards: bool = False


CASES = {
    "idle": Case("idle cores: one client"),
    "full": Case("full cores: a batch of 8", requests=8, concurrency=None),
    "busy": Case("busy cores: 4 clients", requests=10, concurrency=4),
    "medium": Case("idle, medium molecules", molecules="medium"),
    "slow-gpu": Case("idle, a 70B model on 4 H100", gpu="h100x4-llama-3.1-70b"),
    "backwards": Case("idle, conformers last (not as shipped)", backwards=True),
}


def measure(args: argparse.Namespace, names: Sequence[str] = tuple(CASES)) -> dict[str, Any]:
    """`args.rounds` pairs of runs for each case. Each round has other molecules, and swaps the order."""
    cores = min(_CORES, usable_cores())
    cases: dict[str, Any] = {}
    for gpu in dict.fromkeys(CASES[name].gpu for name in names):
        chosen = {name: CASES[name] for name in names if CASES[name].gpu == gpu}
        cases |= asyncio.run(_on_one_gpu(Options(llm="emulated", gpu=gpu, cores=cores), chosen, args.rounds))
    targets = {}
    if "idle" in cases:
        gain = cases["idle"]["gain"]
        met = gain >= _LEAST_GAIN and not cases["idle"]["other_outputs"]
        targets["gain"] = {"ratio": gain, "least": _LEAST_GAIN, "met": met}
    if "full" in cases:
        cost = 1 / cases["full"]["gain"] - 1
        targets["cost"] = {"share": cost, "most": _MOST_COST, "met": cost <= _MOST_COST}
    ordered = {name: cases[name] for name in names}
    return {"basis": "emulated-llm", "rounds": args.rounds, "cores": cores, "cases": ordered, **targets}


async def _on_one_gpu(options: Options, cases: dict[str, Case], rounds: int) -> dict[str, Any]:
    shipped, rows = workload.load(), {}
    async with open_session(options) as session:

        async def run(
            case: Case, inputs: Sequence[str], patterns: Patterns | None, *sinks: Any
        ) -> tuple[RunData, float | None]:
            print(f"chemcrow, {case.label}, {'with' if patterns else 'without'} speculation", file=sys.stderr)
            agent = _backwards() if case.backwards else shipped.agent
            orders = [Order(agent, smiles, "chemcrow", "cpu") for smiles in inputs]
            plan, neighbours = (
                RunPlan(orders, Load(None, case.concurrency), shipped.tools, True),
                Neighbours(len(orders)),
            )
            session.patterns = patterns
            result = await session.run(Auto(), plan, [neighbours, *sinks], neighbours.begin)
            if errors := [request.error for request in result.requests if request.status != "completed"]:
                raise InputError(f"a request of chemcrow did not complete: {errors[0]}")
            return result, neighbours.share

        learned: dict[bool, Patterns] = {}
        for name, case in cases.items():
            if case.backwards not in learned:
                with tempfile.TemporaryDirectory() as scratch, ResultFolder(Path(scratch, "run")) as folder:
                    await run(case._replace(concurrency=None), _LESSONS, Patterns(), folder.log("auto"))
                    learned[case.backwards] = read_patterns(folder.path)
            molecules, pairs, shares = list(SETS[case.molecules].values()), [], []
            for number in range(rounds):
                inputs = [
                    molecules[(number * case.requests + n) % len(molecules)] for n in range(case.requests)
                ]
                pair = {}
                for on in (False, True) if number % 2 else (True, False):
                    pair[on], share = await run(case, inputs, learned[case.backwards] if on else None)
                    shares.append(share or 0.0)
                pairs.append((pair[False], pair[True]))
            rows[name] = _row(case, pairs) | {"neighbours": max(shares)}
    return rows


def _backwards() -> Agent:
    """The same calls in the opposite order, so that three LLM calls come before the heavy one."""
    loop = ToolLoop(system=workload._SYSTEM, actions=workload._actions(molecule_tools.CONFORMERS))

    async def agent(smiles: str) -> dict[str, Any]:
        script = [[LoopCall(action.name, {"smiles": smiles})] for action in reversed(loop.actions)]
        return dict((await loop.run(workload._TASK.format(smiles), script)).as_dict())

    return agent


def _row(case: Case, pairs: Sequence[tuple[RunData, RunData]]) -> dict[str, Any]:
    def mean_s(result: RunData) -> float:
        return float(result.summary["latency_s"]["total"]["mean"])

    def total(key: str) -> float:
        return float(sum(early.summary["speculation"][key] for _, early in pairs))

    gains = [mean_s(plain) / mean_s(early) for plain, early in pairs]
    bounds = [mean_s(plain) / _least_mean_s(plain) for plain, _ in pairs]
    return {
        "label": case.label,
        "without_s": statistics.fmean(mean_s(plain) for plain, _ in pairs),
        "with_s": statistics.fmean(mean_s(early) for _, early in pairs),
        "gain": statistics.median(gains),
        "gains": gains,
        "bound": statistics.median(bounds) if case.concurrency == 1 else None,
        "guesses": int(total("guesses")),
        "adopted": int(total("adopted")),
        "wasted_cpu_s": total("wasted_cpu_s") + total("worker_start_cpu_s"),
        "other_outputs": sum(
            ours != theirs
            for plain, early in pairs
            for ours, theirs in zip(plain.outputs, early.outputs, strict=True)
        ),
    }


def _least_mean_s(plain: RunData) -> float:
    """The mean latency if every tool call had begun when its request arrived. No predictor can do better."""
    latencies_s = []
    for request in plain.requests:
        saved_s = 0.0
        for span in plain.spans:
            if span.request == request.id and span.kind == "tool":
                saved_s += min(span.end_s - span.ready_s, span.ready_s - request.arrival_s - saved_s)
        latencies_s.append(request.finished_s - request.arrival_s - saved_s)
    return statistics.fmean(latencies_s)


def render(report: dict[str, Any]) -> str:
    cases, verdict = report["cases"].values(), {True: "met", False: "MISSED"}
    header = ("case", "without", "with", "gain", "by round", "bound", "adopted", "wasted CPU s")
    cells = (
        [
            case["label"],
            f"{case['without_s']:.2f}",
            f"{case['with_s']:.2f}",
            f"{case['gain']:.2f}x",
            " ".join(f"{gain:.3f}" for gain in case["gains"]),
            "-" if case["bound"] is None else f"{case['bound']:.2f}x",
            f"{case['adopted']}/{case['guesses']}",
            f"{case['wasted_cpu_s']:.2f}",
        ]
        for case in cases
    )
    lines = [
        f"Speculation on chemcrow under auto: real tools, emulated GPU, {report['cores']} cores, "
        f"patterns learned on {len(_LESSONS)} other molecules.",
        f"Mean latency in seconds. The gain is the median of {report['rounds']} interleaved rounds. "
        "The bound is that of starting every tool at its request's arrival.",
        table(header, cells),
    ]
    if gain := report.get("gain"):
        lines.append(
            f"With idle cores the gain is {gain['ratio']:.2f}x, of at least {gain['least']:g}x: "
            f"{verdict[gain['met']]}."
        )
    if cost := report.get("cost"):
        lines.append(
            f"With full cores it costs {cost['share']:+.1%}, of at most {cost['most']:.0%}: "
            f"{verdict[cost['met']]}."
        )
    lines.append(
        f"{sum(case['other_outputs'] for case in cases)} outputs differ. "
        f"Other programs took at most {max(case['neighbours'] for case in cases):.0%} of the cores."
    )
    return "\n".join(lines)

"""The simulator against our own runtime: one profile, then policies and loads that it did not use."""

import argparse
import shlex
import statistics
from collections import defaultdict
from pathlib import Path
from typing import Any

from agentsched.analysis.table import table
from agentsched.cli.flags import whole

from ._commands import agentsched, cost_ratio, workspace

_STATISTICS = ("mean", "p50", "p90")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--workload",
        default="chemcrow",
        help="with its flags, or `steady` for a control (default: %(default)s)",
    )
    parser.add_argument("--cores", type=whole(), nargs="+", default=[2, 1], help="the first is profiled on")
    parser.add_argument("--requests", type=whole(), default=24, help="in each run (default 24)")
    parser.add_argument("--rounds", type=whole(), default=3, help="real runs of each case (default 3)")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="keep the profile and results here")


def measure(args: argparse.Namespace) -> dict[str, Any]:
    words = (
        [str(Path(__file__).with_name("_steady.py"))]
        if args.workload == "steady"
        else shlex.split(args.workload)
    )
    workload = [*words, "--llm", "emulated", "--requests", args.requests]
    with workspace(args.keep) as folder:
        scenario = Path(folder, "scenario.toml")
        profile = agentsched(
            "profile", *workload, "--cores", args.cores[0], "--max-batch", 16, "--out", scenario
        )
        cpu_s = sum(stage["cpu_s"] * stage["calls"] for stage in profile["stages"]) / args.requests
        # A profile runs one call at a time, and micro-batches that never overlap. None of these does.
        cases = [
            (cores, label, flags)
            for cores in args.cores
            for label, flags in (
                ("batch", ("--policy", "fcfs,per-core,comb")),
                ("Poisson, 70% of the cores", ("--policy", "mas", "--rate", round(0.7 * cores / cpu_s, 3))),
                ("closed loop of 6", ("--policy", "per-core", "--concurrency", 6)),
            )
        ]
        real = defaultdict(list)
        for number in range(args.rounds):
            for index, (cores, _, flags) in enumerate(cases):
                out = Path(folder, f"{number}-{index}")
                for run in agentsched("run", *workload, "--cores", cores, *flags, "--out", out)["runs"]:
                    real[index, run["policy"]].append(run)
        rows = [
            {"cores": cores, "load": label, "policy": run["policy"]}
            | _compared(run, real[index, run["policy"]])
            for index, (cores, label, flags) in enumerate(cases)
            for run in agentsched("simulate", scenario, "--cores", cores, *flags)["runs"]
        ]
    return {"basis": "emulated-llm", "workload": args.workload, "fitted": profile["system"], "cases": rows}


def _compared(predicted: dict[str, Any], measured: list[dict[str, Any]]) -> dict[str, Any]:
    simulated, runs = predicted["latency_s"]["total"], [run["latency_s"]["total"] for run in measured]
    real = {key: statistics.median(run[key] for run in runs) for key in _STATISTICS}
    means_s = [run["mean"] for run in runs]
    return {
        "real_s": real,
        "simulated_s": {key: simulated[key] for key in _STATISTICS},
        "error": {key: simulated[key] / real[key] - 1 for key in _STATISTICS},
        "cost_ratio": cost_ratio(measured, predicted),
        "spread": max(means_s) / min(means_s) - 1 if len(runs) > 1 else None,
    }


def render(report: dict[str, Any]) -> str:
    rows = (
        [
            case["load"],
            case["policy"],
            str(case["cores"]),
            f"{case['real_s']['mean']:.2f}",
            *(f"{case['error'][key]:+.1%}" for key in _STATISTICS),
            f"{case['cost_ratio']:.2f}x",
            "-" if case["spread"] is None else f"{case['spread']:.0%}",
        ]
        for case in report["cases"]
    )
    header = (
        "load",
        "policy",
        "cores",
        "real mean, s",
        "mean",
        "P50",
        "P90",
        "CPU cost",
        "spread of real means",
    )
    title = f"Error of the simulator on {report['workload']}: real tools, emulated GPU (target: within 10%)"
    return f"{title}\n{table(header, rows, labels=2)}"

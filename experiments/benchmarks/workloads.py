"""COMB on batches and MAS on a mix, with real tools and the emulated GPU, beside the simulator."""

import argparse
import statistics
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from agentsched.analysis.table import table
from agentsched.cli.flags import whole

from ._commands import agentsched, cost_ratio, workspace

_CASES = ("chemcrow", "web_langchain", "mix")
_MIX = "chemcrow:0.75,chat:0.25"
_BATCH_FLAGS = ("--requests", 32, "--b-cap", 8)
_MIX_FLAGS = ("--n-max", 14, "--e-cap-cpu", 4, "--e-cap-gpu", 8, "--e-cap-shared", 2)
_OVERLOAD = 1.5
_STATISTICS = ("mean", "p50", "p90")

Run = dict[str, Any]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--cases", nargs="+", choices=_CASES, default=_CASES)
    parser.add_argument("--rounds", type=whole(), default=5, help="interleaved rounds (default 5)")
    parser.add_argument("--cores", type=whole(), default=2, help="the caps are meant for 2, the default")
    parser.add_argument("--requests", type=whole(), default=200, help="of the mix (default 200)")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="keep the profiles and results here")


def measure(args: argparse.Namespace) -> dict[str, Any]:
    with workspace(args.keep) as folder:
        cases = {name: _case(name, folder, args) for name in args.cases}
    return {"basis": "emulated-llm", "rounds": args.rounds, "cores": args.cores, "cases": cases}


def _case(name: str, folder: Path, args: argparse.Namespace) -> dict[str, Any]:
    real = [_MIX if name == "mix" else name, "--llm", "emulated", "--cores", args.cores]
    scenario = folder / f"{name}.toml"
    # 44 requests of the mix hold each of the 32 or so molecules.
    sizes = ["--requests", 44, "--max-batch", 16] if name == "mix" else []
    profile = agentsched("profile", *real, *sizes, "--out", scenario)
    groups: list[tuple[list[str], Sequence[object]]] = [(["fcfs", "per-core", "comb"], _BATCH_FLAGS)]
    if name == "mix":
        cpu_s = sum(stage["cpu_s"] * stage["calls"] for stage in profile["stages"]) / 44
        load = ("--requests", args.requests, "--rate", round(_OVERLOAD * args.cores / cpu_s, 3))
        groups = [(["fcfs", "mas"], (*load, *_MIX_FLAGS)), (["per-core"], load)]

    runs, predicted = defaultdict(list), {}
    for number in range(args.rounds):
        for policies, flags in groups:
            turn = number % len(policies)
            order = ",".join(policies[turn:] + policies[:turn])
            out = folder / f"{name}-{number}-{policies[0]}"
            for run in agentsched("run", *real, *flags, "--policy", order, "--out", out)["runs"]:
                runs[run["policy"]].append(run)
    for policies, flags in groups:
        for run in agentsched("simulate", scenario, *flags, "--policy", ",".join(policies))["runs"]:
            predicted[run["policy"]] = run
    rows = [
        _row(policy, label, runs[policy], runs["fcfs"], predicted[policy])
        for label in sorted(predicted["fcfs"]["classes"])
        for policy in predicted
    ]
    return {"flags": " ".join(map(str, groups[0][1])), "stages": profile["stages"], "rows": rows}


def _row(
    policy: str, label: str, runs: Sequence[Run], baselines: Sequence[Run], predicted: Run
) -> dict[str, Any]:
    def latency_s(run: Run, key: str) -> float:
        return float(run["classes"][label]["latency_s"]["total"][key])

    pairs = list(zip(runs, baselines, strict=True))
    real_s = {key: statistics.median(latency_s(run, key) for run in runs) for key in _STATISTICS}
    return {
        "class": label,
        "policy": policy,
        "latency_s": real_s,
        "gain": {
            key: statistics.median(latency_s(base, key) / latency_s(run, key) for run, base in pairs)
            for key in _STATISTICS
        },
        "throughput_ratio": statistics.median(
            run["throughput_rps"] / base["throughput_rps"] for run, base in pairs
        ),
        "prediction_error": {key: latency_s(predicted, key) / real_s[key] - 1 for key in _STATISTICS},
        "cost_ratio": cost_ratio(runs, predicted),
        "limited_by_workers": sum(run["workers"]["limited"] for run in runs),
    }


def render(report: dict[str, Any]) -> str:
    header = ("class", "policy", "seconds", "gain over fcfs", "throughput", "simulator's error", "CPU cost")
    parts = [
        f"Real tools, emulated GPU, {report['cores']} cores, median of {report['rounds']} interleaved "
        "rounds. Each triple is mean / P50 / P90. CPU cost is real over predicted."
    ]
    for name, case in report["cases"].items():
        rows = (
            [
                row["class"],
                row["policy"],
                " / ".join(f"{value:.2f}" for value in row["latency_s"].values()),
                " / ".join(f"{value:.2f}x" for value in row["gain"].values()),
                f"{row['throughput_ratio']:.2f}x",
                " / ".join(f"{value:+.0%}" for value in row["prediction_error"].values()),
                f"{row['cost_ratio']:.2f}x",
            ]
            for row in case["rows"]
        )
        costs = ", ".join(
            f"{s['tool']} {s['cpu_s']:.3f} s (CV {s['cpu_cv'] or 0:.2f})" for s in case["stages"]
        )
        limited = sorted({row["policy"] for row in case["rows"] if row["limited_by_workers"]})
        warning = f"\nWorkers limited {', '.join(limited)} in some rounds." if limited else ""
        parts.append(
            f"{name} {case['flags']}\n{table(header, rows, labels=2)}\nCPU time a call: {costs}{warning}"
        )
    return "\n\n".join(parts)

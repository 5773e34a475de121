"""The simulator against queueing theory: M/M/c under per-core, M/G/1 processor sharing under fcfs."""

import argparse
import math
from typing import Any

import agentsched as ags
from agentsched.analysis.text_table import table
from agentsched.cli.flags import whole

# (cores, utilisation, coefficient of variation of the service time, policy)
CASES = (
    (1, 0.7, 1.0, "per-core"),
    (4, 0.8, 1.0, "per-core"),
    (16, 0.9, 1.0, "per-core"),
    (1, 0.7, 0.0, "fcfs"),
    (1, 0.7, 1.0, "fcfs"),
    (1, 0.6, 2.0, "fcfs"),
)


def scenario(cores: int, utilisation: float, cv: float, requests: int) -> dict[str, Any]:
    return {
        "format": 1,
        "system": {"cores": cores},
        "load": {"requests": requests, "rate": utilisation * cores},
        "class": [{"name": "job", "steps": [{"tool": "work", "cpu_s": {"mean": 1.0, "cv": cv}}]}],
    }


def expected_s(cores: int, utilisation: float, policy: str) -> float:
    """The mean time in the system, for a mean service time of 1 s."""
    if policy == "fcfs":
        return 1 / (1 - utilisation)  # Under processor sharing, whatever the distribution.
    load = cores * utilisation
    all_busy = load**cores / math.factorial(cores) / (1 - utilisation)
    erlang_c = all_busy / (all_busy + sum(load**busy / math.factorial(busy) for busy in range(cores)))
    return 1 + erlang_c / (cores - load)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--requests", type=whole(), default=300_000, help="for each case (default 300000)")


def measure(args: argparse.Namespace) -> dict[str, Any]:
    rows = []
    for cores, utilisation, cv, policy in CASES:
        result = ags.simulate(scenario(cores, utilisation, cv, args.requests), policy=policy)
        ours_s, theory_s = (
            result.summary["latency_s"]["total"]["mean"],
            expected_s(cores, utilisation, policy),
        )
        queue = f"M/M/{cores}" if policy == "per-core" else f"M/G/1-PS, CV {cv:g}"
        case = {"queue": queue, "policy": policy, "utilization": utilisation}
        rows.append(case | {"theory_s": theory_s, "simulated_s": ours_s, "error": ours_s / theory_s - 1})
    return {"basis": "simulated", "requests": args.requests, "cases": rows}


def render(report: dict[str, Any]) -> str:
    rows = (
        [
            case["queue"],
            case["policy"],
            f"{case['utilization']:.0%}",
            f"{case['theory_s']:.3f}",
            f"{case['simulated_s']:.3f}",
            f"{case['error']:+.1%}",
        ]
        for case in report["cases"]
    )
    header = ("queue", "policy", "load", "theory", "simulated", "error")
    title = f"Mean latency in seconds, over {report['requests']:,} requests (target: within 3%)"
    return f"{title}\n{table(header, rows, labels=2)}"

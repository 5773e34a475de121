"""`simulate` on a served run of mini-swe-agent, against a served run at another worker count."""

import argparse
import statistics
import tempfile
from itertools import permutations
from pathlib import Path
from typing import Any

from agentsched.analysis.text_table import table
from agentsched.formats.stored import read_folder

from . import _commands as commands
from ._serve_rig import verdict
from ._serve_workers import run_batches, workload

PROGRAMS = ("mini-swe-agent",)
_MOST_ERROR = 0.1


def _figures(run: Any) -> dict[str, float]:
    session_s = run["classes"]["session"]["latency_s"]["total"]["mean"]
    return {"makespan": run["makespan_s"], "mean session": session_s}


def measure(args: argparse.Namespace) -> dict[str, Any]:
    job, counts = workload(args), (min(args.workers), max(args.workers))
    cases: list[dict[str, Any]] = [
        {"recorded": recorded, "predicted": other, "rounds": []} for recorded, other in permutations(counts)
    ]
    for _ in range(args.rounds):
        with tempfile.TemporaryDirectory() as scratch:
            folders = {workers: Path(scratch, str(workers)) for workers in counts}
            real_s = {}
            for workers, out in folders.items():
                (batch,) = run_batches(job, [workers], out)
                (run,) = read_folder(out).runs.values()
                # The folder's makespan would begin with a command that the harness runs while it starts.
                real_s[workers] = _figures(run) | {"makespan": batch["makespan_s"]}
            for case in cases:
                flags = ("--concurrency", case["predicted"], "--policy", "auto")
                (simulated,) = commands.agentsched("simulate", folders[case["recorded"]], *flags)["runs"]
                case["rounds"].append(
                    {"real_s": real_s[case["predicted"]], "simulated_s": _figures(simulated)}
                )
    return {"basis": "emulated-llm", "cases": cases}


def render(report: dict[str, Any]) -> str:
    rows = []
    for case in report["cases"]:
        for figure in case["rounds"][0]["real_s"]:
            errors = [one["simulated_s"][figure] / one["real_s"][figure] - 1 for one in case["rounds"]]
            rows.append(
                [
                    f"{case['recorded']} to {case['predicted']}",
                    figure,
                    f"{statistics.median(one['real_s'][figure] for one in case['rounds']):.1f}",
                    " ".join(f"{error:+.0%}" for error in errors),
                    f"{statistics.median(errors):+.1%}",
                    verdict(abs(statistics.median(errors)) <= _MOST_ERROR),
                ]
            )
    header = ("workers", "figure", "real, s", "error by round", "median", f"within {_MOST_ERROR:.0%}")
    title = "The simulator on a served run, against a served run at another worker count (emulated-llm)"
    return f"{title}\n{table(header, rows, labels=2)}"

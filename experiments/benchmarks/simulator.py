"""The simulator's speed, scaling, memory and start-up time, each in a process of its own."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from agentsched.analysis.text_table import table
from agentsched.cli.flags import whole
from agentsched.core.errors import InputError

_SCENARIO = """format = 1
[system]
cores = 16
[load]
rate = 8.0
[[class]]
name = "web"
share = 0.75
steps = [
  { tool = "fetch", wait_s = 0.4 },
  { tool = "summarize", cpu_s = { mean = 1.4, cv = 0.3 } },
  { input_tokens = 600, output_tokens = 100 },
]
[[class]]
name = "chat"
share = 0.25
steps = [{ input_tokens = 200, output_tokens = 300 }]
"""
_SMALL, _LARGE = 10_000, 100_000


@dataclass(frozen=True)
class _Cost:
    wall_s: float
    cpu_s: float
    peak_bytes: int
    requests: int
    calls: int


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--trace", type=Path, metavar="FILE", help="also time this trace")
    parser.add_argument("--rounds", type=whole(), default=3, help="interleaved rounds (default 3)")
    parser.add_argument("--most", type=whole(), default=1_000_000, help="requests for the memory figure")


def measure(args: argparse.Namespace) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "agents.toml")).write_text(_SCENARIO)
        runs: dict[str, list[_Cost]] = {}
        for _ in range(args.rounds):
            for name, requests in (("start", 1), ("small", _SMALL), ("large", _LARGE)):
                runs.setdefault(name, []).append(_simulate(path, "--requests", str(requests)))
            if args.trace:
                runs.setdefault("trace", []).append(_simulate(args.trace))
        most = _simulate(path, "--requests", str(args.most))
    cpu_s = {name: statistics.median(run.cpu_s for run in costs) for name, costs in runs.items()}
    return {
        "basis": "measured",
        "start_s": statistics.median(run.wall_s for run in runs["start"]),
        "calls_per_cpu_s": runs["large"][0].calls / cpu_s["large"],
        "trace_requests_per_cpu_s": runs["trace"][0].requests / cpu_s["trace"] if args.trace else None,
        # Start-up would flatter this ratio, so it is taken off both sides.
        "tenfold_time_ratio": (cpu_s["large"] - cpu_s["start"]) / (cpu_s["small"] - cpu_s["start"]),
        "most_requests": args.most,
        "peak_bytes": most.peak_bytes,
    }


def _simulate(source: Path, *flags: str) -> _Cost:
    command = [sys.executable, "-m", "agentsched", "simulate", "--policy", "per-core", "--json", *flags]
    start_s = time.perf_counter()
    with subprocess.Popen([*command, "--", str(source)], stdout=subprocess.PIPE) as process:
        assert process.stdout is not None
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise InputError(f"cannot simulate {source}")
    run = json.loads(output)["runs"][0]
    return _Cost(
        time.perf_counter() - start_s,
        usage.ru_utime + usage.ru_stime,
        usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024),
        run["counts"]["offered"],
        sum(stage["calls"] for stage in run["stages"] if stage["kind"] != "decode"),
    )


def render(report: dict[str, Any]) -> str:
    trace = report["trace_requests_per_cpu_s"]
    rows = [
        ["trace, requests a CPU-second", "no --trace" if trace is None else f"{trace:,.0f}", ">= 5,000"],
        ["agents, calls a CPU-second", f"{report['calls_per_cpu_s']:,.0f}", ">= 20,000"],
        ["time for ten times the requests", f"{report['tenfold_time_ratio']:.1f}x", "<= 12x"],
        [
            f"memory for {report['most_requests']:,} requests",
            f"{report['peak_bytes'] / 1e6:,.0f} MB",
            "<= 1 GB",
        ],
        ["start-up", f"{report['start_s']:.2f} s", "< 1 s"],
    ]
    return table(("whole command, measured", "figure", "target"), rows)

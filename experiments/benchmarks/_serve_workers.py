"""mini-swe-agent with every task at once under `serve`, against a sweep of its worker count without it."""

import argparse
import json
import random
import resource
import statistics
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from agentsched.analysis.text_table import table
from agentsched.gpu.profile import load_profile
from agentsched.host.cores import usable_cores

from ._serve_recipes import SUBMIT
from ._serve_rig import SCRIPTS, program, run_harness, scheduled, scripted_model, verdict

PROGRAMS = ("mini-swe-agent",)
SPEEDUP = 20
"""Commands, replies and the time-out are all this much shorter than in real life."""

_COMMAND_QUANTILES_S = {0.0: 0.0, 0.25: 0.05, 0.5: 5.1, 0.9: 10.6, 0.99: 29.0}
_COMMAND_SHARE = 0.35
"""Both are of the 3,765 bash calls in the 151 coding runs that eunomia-bpf/agentcgroup published."""
_TIMEOUT_S = 60
"""That of mini-swe-agent's SWE-bench configuration."""
_PROMPT_TOKENS = 1000
_LEAST_GAIN = 1.25


def command_times_s(tasks: int, commands: int) -> list[list[float]]:
    """For each task. Together they are evenly spaced quantiles of the published durations, sped up."""
    shares = (np.arange(tasks * commands) + 0.5) / (tasks * commands)
    times_s = np.interp(shares, list(_COMMAND_QUANTILES_S), list(_COMMAND_QUANTILES_S.values())).tolist()
    random.Random(0).shuffle(times_s)
    return [[time_s / SPEEDUP for time_s in times_s[task::tasks]] for task in range(tasks)]


def _loop(turns: int) -> str:
    return f"awk 'BEGIN {{ for (i = 0; i != {turns}; i++) sum += i % 7; print sum }}'"


def _loop_turns_per_s() -> float:
    def cpu_s() -> float:
        before = resource.getrusage(resource.RUSAGE_CHILDREN).ru_utime
        subprocess.run(_loop(3_000_000), shell=True, stdout=subprocess.DEVNULL, check=True)
        return resource.getrusage(resource.RUSAGE_CHILDREN).ru_utime - before

    return 3_000_000 / statistics.median(cpu_s() for _ in range(5))


def workload(args: argparse.Namespace) -> dict[str, Any]:
    """A command is a fixed amount of arithmetic, so it takes longer when it shares a core."""
    times_s, turns_per_s = command_times_s(args.tasks, args.commands), _loop_turns_per_s()
    task_commands_s = statistics.mean(map(sum, times_s))
    reply_s = task_commands_s * (1 / _COMMAND_SHARE - 1) / (args.commands + 1)
    scripts = [" ".join(f"<run>{_loop(round(s * turns_per_s))}</run>" for s in task) for task in times_s]
    return {
        "tasks": [f"Task {number}. {script} {SUBMIT}" for number, script in enumerate(scripts)],
        "timeout_s": _TIMEOUT_S // SPEEDUP,
        "max_tokens": round(reply_s / load_profile().step.step_s(1, _PROMPT_TOKENS)),
    }


def run_batches(job: dict[str, Any], workers: list[int], out: Path | None = None) -> list[dict[str, Any]]:
    """One run for each worker count, on one emulated GPU."""
    with scripted_model("--gpu-speed", 1) as url:
        argument = json.dumps(job | {"workers": workers, "model_url": url})
        runs = json.loads(
            run_harness([program("mini-swe-agent"), SCRIPTS / "mini_batch.py", argument], url, out)
        )
    return [
        {key: run[key] for key in ("makespan_s", "cpu_s")}
        | {"timeouts": sum(task["timeouts"] for task in run["tasks"])}
        for run in runs
    ]


def _served(job: dict[str, Any], commands: int) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        (run,) = run_batches(job, [len(job["tasks"])], out := Path(folder, "result"))
        sessions = [request["steps"] for request in scheduled(out) if request["class"] == "session"]
    whole = ["llm", "awk"] * commands + ["llm", "echo"]
    return run | {"sessions": len(sessions), "whole_sessions": sessions.count(whole)}


def measure(args: argparse.Namespace) -> dict[str, Any]:
    job = workload(args)
    direct: dict[int, list[dict[str, Any]]] = {workers: [] for workers in args.workers}
    served = []
    for number in range(args.rounds):
        order = args.workers[:: -1 if number % 2 else 1]
        for workers, run in zip(order, run_batches(job, order), strict=True):
            direct[workers].append(run)
        served.append(_served(job, args.commands))
    safe = [workers for workers, runs in direct.items() if not any(run["timeouts"] for run in runs)]
    best = min(safe, key=lambda workers: _median(direct[workers]), default=None)
    return {
        "basis": "emulated-llm",
        "cores": usable_cores(),
        "tasks": args.tasks,
        "commands": args.tasks * args.commands,
        "timeout_s": job["timeout_s"],
        "direct": direct,
        "served": served,
        "best_workers": best,
        "gain": best and _median(direct[best]) / _median(served),
    }


def _median(runs: list[dict[str, Any]], key: str = "makespan_s") -> float:
    return float(statistics.median(run[key] for run in runs))


def render(report: dict[str, Any]) -> str:
    served, tasks, gain = report["served"], report["tasks"], report["gain"]
    labelled = {f"{workers} workers": runs for workers, runs in report["direct"].items()}
    rows = (
        [
            label,
            " ".join(str(run["timeouts"]) for run in runs),
            " ".join(f"{run['makespan_s']:.1f}" for run in runs),
            f"{_median(runs):.1f}",
            f"{_median(runs, 'cpu_s') / report['cores']:.1f}",
        ]
        for label, runs in (labelled | {f"serve, {tasks} workers": served}).items()
    )
    whole = all(run["sessions"] == run["whole_sessions"] == tasks for run in served)
    return "\n".join(
        [
            f"mini-swe-agent on {report['cores']} cores (emulated-llm): {tasks} tasks, "
            f"{report['commands']} commands, a time-out of {report['timeout_s']} s",
            table(("", "time-outs by round", "makespan by round, s", "median", "CPU time a core"), rows),
            f"No command times out under serve: {verdict(not any(run['timeouts'] for run in served))}.",
            f"Gain over {report['best_workers']} workers, the best with no time-out: {gain:.2f}x, "
            f"of at least {_LEAST_GAIN}x: {verdict(gain >= _LEAST_GAIN)}."
            if gain
            else "Every worker count had time-outs without serve.",
            f"Each task is one session with all its calls and commands: {verdict(whole)} "
            f"({', '.join('{whole_sessions} of {sessions}'.format(**run) for run in served)}).",
        ]
    )

"""Runs agentsched's commands as a user would, for benchmarks that compare real runs with simulated ones."""

import json
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from agentsched.core.errors import InputError


@contextmanager
def workspace(keep: Path | None) -> Iterator[Path]:
    """The folder that the user wants results kept in, or a temporary one."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = keep or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        yield folder


def agentsched(*words: object) -> dict[str, Any]:
    """What the command prints with --json."""
    arguments = [str(word) for word in words]
    print("agentsched", *arguments, file=sys.stderr, flush=True)
    command = [sys.executable, "-m", "agentsched", *arguments, "--json"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        cause = (done.stderr.strip().splitlines() or [""])[-1] if done.returncode > 1 else "requests failed"
        raise InputError(f"`agentsched {' '.join(arguments)}` did not succeed: {cause}")
    report: dict[str, Any] = json.loads(done.stdout)
    return report


def cost_ratio(runs: Sequence[dict[str, Any]], predicted: dict[str, Any]) -> float:
    """The tools' real CPU time over the predicted. It shows a machine whose speed drifts."""

    def cpu_s(run: dict[str, Any]) -> float:
        return float(sum(stage["cpu_s"] or 0 for stage in run["stages"] if stage["kind"] == "tool"))

    return statistics.median(map(cpu_s, runs)) / cpu_s(predicted)

"""Runs agentsched's commands as a user would, for benchmarks that compare real runs with simulated ones."""

import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator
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

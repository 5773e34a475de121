"""What an input asks for: a shipped task, a folder, or something in words."""

import os
import shlex
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import agentsched as ags

from ..tool_loop import LoopCall, Script
from .tasks import Task, shipped_tasks

UNITTEST = "python3 -m unittest"
_REPLACE = "import sys; f, a, b = sys.argv[1:]; s = open(f).read(); open(f, 'w').write(s.replace(a, b))"


@dataclass(frozen=True)
class ShellJob:
    """`source` is what the scratch folder starts with. With no script, the model writes the commands."""

    goal: str
    source: Mapping[str, str] | Path
    test_command: str
    script: Script | None = None


def job_for(request: object, scripted: bool, test_command: str) -> ShellJob:
    """The user's text only ever becomes a goal for the model, or the name of a folder to copy."""
    text = str(request).strip() if isinstance(request, str | os.PathLike) else ""
    if not text:
        raise ags.InputError(f"swe_agent takes a task's name, a folder or a task in words, not {request!r}")
    if task := shipped_tasks().get(text):
        goal = f"The tests of {task.name}.py fail. Find the bug and fix it."
        return ShellJob(goal, task.files, UNITTEST, script_for(task) if scripted else None)
    if scripted:
        raise ags.InputError(
            f"swe_agent is scripted, and has no script for {text[:80]!r}: "
            f"give a capable model with --llm URL, or choose from {', '.join(shipped_tasks())}"
        )
    place, separator, goal = (part.strip() for part in text.partition(" :: "))
    folder = os.path.expanduser(place)
    if os.path.isdir(folder):
        return ShellJob(goal or "Make this project's tests pass.", Path(folder).absolute(), test_command)
    if separator or ("/" in text and len(text.split()) == 1):
        raise ags.InputError(f"{place} is not a folder")
    return ShellJob(f"{text}\nThe folder is empty. Write the program, and tests for it.", {}, test_command)


def script_for(task: Task) -> Script:
    """Look, run the tests, edit, and run them again."""
    edit = shlex.join([f"{task.name}.py", task.bug, task.fix])
    commands = (f"ls && cat {task.name}.py", UNITTEST, f'python3 -c "{_REPLACE}" {edit}', UNITTEST)
    return [[LoopCall("bash", {"command": command})] for command in commands]

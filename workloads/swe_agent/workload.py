"""The agent: a scratch folder, turns of bash, and a final run of the tests."""

import asyncio
import math
import shutil
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import replace
from typing import Annotated, Any

import agentsched as ags
from agentsched.authoring import Workload

from ..tool_loop import Action, Scripted, ToolLoop, mode_notes
from .repo_tools import bash, review
from .scratch import Scratch, remove_abandoned
from .shell import Shell, find_bwrap
from .shell_jobs import UNITTEST, ShellJob, job_for
from .tasks import shipped_tasks

_SYSTEM = (
    "You are a programmer with a bash tool. Each command starts in the project's folder, in a new shell, "
    "with no input. Do not use the network or change existing tests. When done, say briefly what you did."
)


def load(
    *,
    scripted: Scripted = True,
    allow_unsandboxed: Annotated[bool, "without bubblewrap, run a model's commands with your rights"] = False,
    command_timeout: Annotated[float, "the seconds after which a command is killed"] = 60.0,
    test_command: Annotated[str, "how to test your own folders and tasks"] = UNITTEST,
    max_turns: Annotated[int, "the most turns that a model may take"] = 20,
    max_tokens: Annotated[int, "the most tokens in the answer that closes a script"] = 32,
) -> Workload:
    """Fix small programs through bash."""
    limits = {"--command-timeout": command_timeout, "--max-turns": max_turns, "--max-tokens": max_tokens}
    for flag, value in limits.items():
        if not 0 < value < math.inf:
            raise ags.InputError(f"{flag} must be a number above 0, not {value}")
    if not test_command.strip():
        raise ags.InputError("--test-command is empty")
    if shutil.which("git") is None:
        raise ags.InputError("swe_agent needs git to make its patches (apt install git)")
    remove_abandoned()
    bwrap, problem = find_bwrap()
    if bwrap is None and not scripted and not allow_unsandboxed:
        raise ags.InputError(
            f"a model's commands need a sandbox, but {problem}. Install bubblewrap (apt install bubblewrap) "
            "and allow user namespaces, or pass --allow-unsandboxed to run them with your own rights"
        )
    shell = Shell(bwrap, command_timeout)
    loop = ToolLoop(system=_SYSTEM, actions=(), answer_tokens=max_tokens, max_turns=max_turns)

    async def swe_agent(request: str) -> dict[str, Any]:
        return await solve(job_for(request, scripted, test_command), shell, loop)

    notes = mode_notes("swe_agent", scripted)
    if bwrap is None:
        notes.append(f"swe_agent runs its commands with no sandbox, because {problem}.")
    settings = {
        "scripted": scripted,
        "sandboxed": bwrap is not None,
        "command_timeout_s": command_timeout,
        "test_command": test_command,
        "max_turns": max_turns,
        "max_tokens": max_tokens,
    }
    return Workload(
        agent=swe_agent,
        inputs=list(shipped_tasks()),
        kind="cpu",
        tools=[bash, review],
        notes=notes,
        settings=settings,
    )


async def solve(job: ShellJob, shell: Shell, loop: ToolLoop) -> dict[str, Any]:
    async with _scratch_folder() as scratch:
        await asyncio.to_thread(scratch.fill, job.source)
        in_order = asyncio.Lock()  # A model may ask for an edit and its test in one turn.

        async def run(command: str) -> str:
            async with in_order:
                return await bash(shell, scratch, command)

        action = Action("bash", "Run a bash command.", {"command": "The command."}, run)
        task = f"{job.goal}\nRun the tests with: {job.test_command}"
        transcript = await replace(loop, actions=[action]).run(task, job.script)
        return {**await review(shell, scratch, job.test_command), **transcript.as_dict()}


@asynccontextmanager
async def _scratch_folder() -> AsyncIterator[Scratch]:
    scratch = Scratch.create()
    try:
        yield scratch
    finally:
        await asyncio.shield(asyncio.get_running_loop().run_in_executor(None, scratch.remove))

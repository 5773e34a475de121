"""The agent's tool, and the check of its work. `Shell` enforces the time-out, so the worker survives it."""

import re
from typing import Any

import agentsched as ags

from .scratch import Scratch
from .shell import Shell


# A request's scratch folder lives between its calls, on the machine that runs the agent.
@ags.tool(timeout_s=None, on_driver=True)
def bash(shell: Shell, scratch: Scratch, command: str) -> str:
    """What the command printed, and how it ended."""
    ended = shell.run(scratch, command)
    ending = f"killed after {shell.timeout_s:g} s" if ended.exit_code is None else f"exit {ended.exit_code}"
    return f"{ended.output.rstrip()}\n[{ending}]".lstrip("\n")


@ags.tool(timeout_s=None, on_driver=True)
def review(shell: Shell, scratch: Scratch, test_command: str) -> dict[str, Any]:
    """What has changed, and what the original tests make of it, whatever the model says."""
    diff = scratch.diff()
    scratch.restore_tests()
    ended = shell.run(scratch, test_command)
    if ended.exit_code is None:
        tests = "timed out"
    elif re.search(r"^(Ran 0 tests|no tests ran) in ", ended.output, re.MULTILINE):
        tests = "none found"
    else:
        tests = "passed" if ended.exit_code == 0 else "failed"
    return {"tests": tests, "test_output": ended.output, "diff": diff}

"""The environment variables that make a program's commands ask the daemon for leases."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping, Sequence


def child_environment(url: str, environ: Mapping[str, str], command: Sequence[str] = ()) -> dict[str, str]:
    """Returns the variables to set on top of `environ`, for `command` if it is known."""
    folder = os.path.dirname(os.path.abspath(__file__))
    ours = os.path.join(folder, "pythonpath")
    theirs = environ["PYTHONPATH"].split(os.pathsep) if environ.get("PYTHONPATH") else []
    variables = {
        "AGENTSCHED_URL": url,
        "AGENTSCHED_PYTHON": sys.executable,
        "AGENTSCHED_HOOKS": os.path.join(folder, "hooks"),
        "PYTHONPATH": os.pathsep.join([ours, *(entry for entry in theirs if entry != ours)]),
    }

    if not os.access("/bin/bash", os.X_OK):  # The hooks are bash scripts.
        return variables

    def set_hook(name: str, file: str) -> None:
        """The hook hands on to the value that it replaces."""
        variables[name] = os.path.join(folder, "hooks", file)
        if not environ.get(name, "").endswith(f"/shim/hooks/{file}"):
            variables[f"AGENTSCHED_USER_{name}"] = environ.get(name, "")

    # Claude Code takes what follows " -" for the prefix's flags, so every command would fail.
    if " -" not in folder:
        set_hook("CLAUDE_CODE_SHELL_PREFIX", "claude-code-prefix")
    # Many programs read these two variables, so each is set only for the CLI that has no other hook.
    program = os.path.basename(command[0]) if command else ""
    if program == "opencode":
        set_hook("SHELL", "bash")
    if program == "codex":
        set_hook("BASH_ENV", "bash-env")
    return variables

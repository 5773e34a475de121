"""`--dvfs FILE.py:GOVERNOR`."""

from pathlib import Path

from agentsched.cli import agent_file
from agentsched.core.errors import InputError, unknown
from agentsched.features.power.governors import MODES, Governor


def governor(spec: str | None) -> str | Governor | None:
    """What `--dvfs` names. A class in a file is called with no arguments."""
    file, _, name = (spec or "").rpartition(":")
    if spec is None or spec in MODES:
        return spec
    if not file.endswith(".py"):
        raise unknown("dvfs mode", spec, [*MODES, "FILE.py:GOVERNOR"])
    if not Path(file).is_file():
        raise InputError(f"cannot read {file}: there is no such file")
    members = vars(agent_file.imported(Path(file).resolve()))
    if name not in members:
        known = [key for key, value in members.items() if hasattr(value, "choose")]
        raise InputError(f"{file}: {unknown('governor', name, known or ['(nothing has a method choose)'])}")
    try:
        found: Governor = members[name]() if isinstance(members[name], type) else members[name]
    except Exception as error:
        raise InputError(f"{file}: {name}() raised {type(error).__name__}: {error}") from error
    return found

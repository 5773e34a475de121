"""The flags for energy and the CPU clock."""

import argparse
from pathlib import Path

from agentsched.cli import agent_file, flags
from agentsched.core.errors import InputError, unknown
from agentsched.features.power.governors import MODES, Governor
from agentsched.features.power.governors import SlackGovernor as Slack
from agentsched.features.power.power_model import PowerModel


def add_flags(parser: argparse.ArgumentParser, *, real: bool) -> None:
    group = parser.add_argument_group("energy and DVFS")
    group.add_argument(
        "--dvfs",
        metavar="MODE",
        help="off (default); phase: a low clock while the CPU has no work; slack: the lowest that keeps a "
        "latency target; or your own FILE.py:GOVERNOR",
    )
    group.add_argument(
        "--dvfs-target",
        dest="dvfs_target_s",
        type=flags.amount(),
        metavar="SECONDS",
        help=f"the P90 latency that slack keeps (default: {Slack.ALLOWANCE:g} x that at the full clock)",
    )
    if real:
        group.add_argument(
            "--dvfs-write", action="store_true", help="set the whole host's real clock (default: a dry run)"
        )
    group.add_argument(
        "--power",
        type=_settings,
        metavar="KEY=X,...",
        help=f"settings of the power model: {', '.join(vars(PowerModel()))}",
    )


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


def _settings(text: str) -> dict[str, float]:
    try:
        pairs = [(key.strip(), float(value)) for key, value in (part.split("=") for part in text.split(","))]
    except ValueError:
        raise argparse.ArgumentTypeError(f"must be like gpu_idle_w=60,min_clock=0.5, not {text!r}") from None
    if len(dict(pairs)) < len(pairs):
        raise argparse.ArgumentTypeError(f"names a setting twice: {text!r}")
    return dict(pairs)

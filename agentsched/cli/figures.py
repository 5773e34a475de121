"""`agentsched figures`. The work is in experiments/, a layer above this one, so it is loaded by name."""

import importlib
from collections.abc import Sequence

from agentsched.cli import flags


def main(argv: Sequence[str]) -> int:
    command = importlib.import_module("agentsched.experiments.figures.command")
    parser = flags.Parser("figures", command.__doc__)
    command.add_arguments(parser)
    status: int = command.run(parser.parse_args(argv))
    return status

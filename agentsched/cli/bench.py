"""Measure agentsched itself. Run it while nothing else uses the machine."""

import importlib
import json
import pkgutil
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout

from agentsched.cli import flags
from agentsched.core.errors import unknown

_PACKAGE = "agentsched.experiments.benchmarks"


def main(argv: Sequence[str]) -> int:
    """Each benchmark is a module with `add_arguments(parser)`, `measure(args)` and `render(report)`."""
    files = pkgutil.iter_modules(importlib.import_module(_PACKAGE).__path__)
    modules = {
        file.name.replace("_", "-"): f"{_PACKAGE}.{file.name}" for file in files if file.name[0] != "_"
    }
    if not argv or argv[0] in ("-h", "--help"):
        print(f"usage: agentsched bench NAME [--json] [--help]\n\n{__doc__}\n")
        for name, module in modules.items():
            print(f"  {name:<12} {(importlib.import_module(module).__doc__ or '').splitlines()[0]}")
        return 0
    if argv[0] not in modules:
        raise unknown("benchmark", argv[0], modules)

    benchmark = importlib.import_module(modules[argv[0]])
    parser = flags.Parser(f"bench {argv[0]}", benchmark.__doc__)
    parser.add_argument("--json", action="store_true", help="print the figures as JSON")
    benchmark.add_arguments(parser)
    args = parser.parse_args(argv[1:])
    with redirect_stdout(sys.stderr):
        report = benchmark.measure(args)
    print(json.dumps({"format": 1, **report}, indent=2) if args.json else benchmark.render(report))
    return 0

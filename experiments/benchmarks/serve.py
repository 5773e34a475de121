"""`serve` with real harnesses: time-outs and makespan, same outputs, the KV cache, overhead, prediction.

Linux only. The harnesses are installed in the user's cache folder at first use, and run where only loopback
is reachable. Each part prints to standard error as it ends.
"""

import argparse
import importlib
from types import ModuleType
from typing import Any

from agentsched.cli.flags import whole

from ._serve_programs import install
from ._serve_rig import offline

_PARTS = ("workers", "recipes", "kv", "llama", "overhead", "prediction")
_SIZES = {
    "rounds": (3, "interleaved"),
    "tasks": (16, "tasks or sessions, in workers, kv and prediction"),
    "commands": (6, "of a task, in workers and prediction"),
    "turns": (12, "of a session, in kv"),
    "calls": (100_000, "over which overhead watches memory; its other counts follow from this"),
    "streams": (1000, "that overhead holds open"),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--parts", nargs="+", choices=_PARTS, default=_PARTS)
    for name, (default, meaning) in _SIZES.items():
        parser.add_argument(f"--{name}", type=whole(), default=default, help=f"{meaning} (default {default})")
    parser.add_argument(
        "--workers",
        type=whole(),
        nargs="+",
        default=[4, 6, 8, 12, 16],
        help="the sweep; prediction takes its least and its most (default 4 6 8 12 16, for 2 cores)",
    )


def measure(args: argparse.Namespace) -> dict[str, Any]:
    for part in args.parts:
        for name in _module(part).PROGRAMS:
            install(name)
    if "llama" in args.parts:
        _module("llama").prepare()
    report = {}
    for part in args.parts:
        report[part] = offline(_measure_part, part=part, options=vars(args))
        print(_module(part).render(report[part]), end="\n\n", flush=True)
    return report


def _measure_part(part: str, options: dict[str, Any]) -> Any:
    return _module(part).measure(argparse.Namespace(**options))


def render(report: dict[str, Any]) -> str:
    return "\n\n".join(_module(part).render(figures) for part, figures in report.items())


def _module(part: str) -> ModuleType:
    return importlib.import_module(f"._serve_{part}", __package__)

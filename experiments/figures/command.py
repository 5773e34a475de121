"""Regenerate Figs 2-12 of Raj et al., arXiv 2511.00739, as PNG, PDF and CSV, and score them against it."""

import argparse
import json
import signal
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, redirect_stdout, suppress
from pathlib import Path
from typing import Any

from agentsched.analysis.text_table import printable, table
from agentsched.cli import flags
from agentsched.core.errors import InputError
from agentsched.host.cores import usable_cores

from . import parameters, scorecard, simulated
from .streams import Sweep

_FEWEST = {"simulated": 300, "measured": 4}
_REAL = ("llm", "model", "gpu")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--out", required=True, metavar="DIR", help="folder; figures in it are replaced")
    parser.add_argument(
        "--requests",
        type=flags.whole(1, 100_000),
        metavar="N",
        help=f"of an open-loop run (default {parameters.REQUESTS:,}; with --measured, 32 for each core)",
    )
    parser.add_argument("--cores", type=flags.whole(), metavar="N", help="use this many cores (default: all)")
    parser.add_argument("--json", action="store_true", help="print scorecard.json, or measured.json, alone")
    group = parser.add_argument_group("real runs")
    group.add_argument(
        "--measured",
        action="store_true",
        help="make the breakdown, scaling, COMB and MAS figures on this host",
    )
    group.add_argument(
        "--llm", help="emulated[:PROFILE] (default), local, or an OpenAI-compatible server's URL"
    )
    group.add_argument("--model", help="as in `agentsched run`")
    group.add_argument("--gpu", metavar="PROFILE", help="the emulated GPU: a preset or a profile's file")


def run(args: argparse.Namespace) -> int:
    basis = "measured" if args.measured else "simulated"
    if args.requests is not None and args.requests < _FEWEST[basis]:
        raise InputError(f"--requests must be at least {_FEWEST[basis]} for {basis} figures")
    if args.measured:
        return _measured(args)
    for name in _REAL:
        if getattr(args, name) is not None:
            raise InputError(f"--{name} needs --measured: the simulated figures are of the paper's machines")
    with _staged(args.out) as folder:
        cores = min(args.cores or usable_cores(), usable_cores())
        card = simulated.make(folder, Sweep(requests=args.requests or parameters.REQUESTS), cores)
    _show(args, card, scorecard.render(card))
    return 0


def _measured(args: argparse.Namespace) -> int:
    from . import measured

    given = {name: getattr(args, name) for name in (*_REAL, "cores")}
    given["llm"] = "emulated" if args.llm is None else args.llm
    words = [f"--{name}={value}" for name, value in given.items() if value is not None]
    try:
        with _staged(args.out) as folder, redirect_stdout(sys.stderr):
            report = measured.make(folder, words, measured.Size(mix=args.requests))
    except measured.RunFailed as error:
        print(f"agentsched: {printable(error)}", file=sys.stderr)
        return 1
    rows = (
        [
            run["workload"],
            run["policy"],
            "Poisson" if run["rate"] else "alone" if run["concurrency"] else "batch",
        ]
        + [str(run["requests"])]
        + [f"{run['latency_s']['total'][key]:.2f}" for key in ("mean", "p50", "p90")]
        for run in report["runs"]
    )
    title = f"Latency in seconds ({report['runs'][0]['basis']}, {report['environment']['cores']} cores)"
    body = table(("workload", "policy", "load", "requests", "mean", "P50", "P90"), rows, labels=3)
    _show(args, report, "\n".join([title, body, *map(printable, report["notes"])]))
    return 0


def _show(args: argparse.Namespace, report: Mapping[str, Any], text: str) -> None:
    print(
        json.dumps(report, indent=2) if args.json else f"{text}\n\nThe figures are in {printable(args.out)}"
    )


@contextmanager
def _staged(out: str) -> Iterator[Path]:
    """A folder whose files move to `out` once all are made, so that a failure spoils no earlier set."""
    if not out:
        raise InputError("--out must name a folder")
    target = Path(out).expanduser()
    with ExitStack() as stack:
        before = signal.signal(signal.SIGTERM, signal.default_int_handler)
        stack.callback(signal.signal, signal.SIGTERM, before)
        with _writing(target):
            if not target.exists():
                stack.callback(_remove_if_empty, target)
            target.mkdir(parents=True, exist_ok=True)
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix=".figures-", dir=target)))
        yield folder
        with _writing(target):
            for path in sorted(folder.rglob("*")):
                if path.is_dir():
                    (target / path.relative_to(folder)).mkdir(exist_ok=True)
                else:
                    path.replace(target / path.relative_to(folder))


@contextmanager
def _writing(target: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        cause = f"{error.filename} is not a folder" if isinstance(error, FileExistsError) else error.strerror
        raise InputError(f"cannot write the figures to {target}: {cause}") from None


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()

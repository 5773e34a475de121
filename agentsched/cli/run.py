"""Run a workload for real, once under each policy, and compare them."""

import argparse
import asyncio
import dataclasses
import itertools
import signal
import sys
import time
from collections.abc import Coroutine, Sequence
from contextlib import closing, redirect_stdout
from pathlib import Path
from typing import Any, TypeVar

from agentsched.analysis import answers, comparison
from agentsched.analysis.timeline import draw_timeline
from agentsched.cli import flags, workloads
from agentsched.cli.progress import RequestBar
from agentsched.core.arrivals import Load
from agentsched.core.errors import InputError
from agentsched.core.policy import Policy
from agentsched.core.result import Result
from agentsched.formats.results import ResultFolder, summary_json
from agentsched.host import cores
from agentsched.llm.hub import DEFAULT_MODEL, fetch_model
from agentsched.runtime.launch import open_session
from agentsched.runtime.options import Options

T = TypeVar("T")


def main(argv: Sequence[str]) -> int:
    parser = flags.Parser("run", __doc__)
    flags.add_load(parser)
    flags.add_policy(parser)
    flags.add_output(parser, "folder for the result (default: a new one under results/)")
    parts, args = parse_real(parser, argv)
    chosen = flags.chosen_policies(args, "fcfs,per-core,comb" + (",mas" if len(parts) > 1 else ""))
    load = Load(args.rate, args.concurrency, args.seed or 0)
    options = real_options(args)

    # Whatever an agent prints must not end up in the JSON.
    with _folder(args.out, parts) as folder, redirect_stdout(sys.stderr):
        fetch_model(options.model or DEFAULT_MODEL)
        mix = workloads.prepare(parts, args, load)
        results = until_signalled(_compare(chosen, mix, options, folder))
        draw_timeline(results, folder.path / "timeline.png")

    runs = [result.summary for result in results]
    if args.json:
        print(summary_json(results[-1].environment, runs))
    else:
        sections = [
            answers.samples(results[-1].requests),
            comparison.render(runs, results[-1].environment),
            answers.failures(results),
            "\n".join([f"Results and a timeline picture are in {folder.path}", *mix.hints]),
        ]
        print("\n" + "\n\n".join(filter(None, sections)))
    return int(any(run["counts"]["completed"] < run["counts"]["offered"] for run in runs))


def parse_real(parser: flags.Parser, argv: Sequence[str]) -> tuple[list[workloads.Part], argparse.Namespace]:
    """Add the flags of real execution, and those of the workloads that `argv` names, and parse it."""
    known = ", ".join(workloads.names())
    parser.add_argument("workload", nargs="?", help=f"one of {known}; or a mix such as a:0.75,b:0.25")
    parser.add_argument("--inputs", metavar="FILE", help="one input a line (for the first workload of a mix)")
    group = parser.add_argument_group("machine")
    group.add_argument(
        "--cores", type=flags.whole(), metavar="N", help="run on this many cores (default: all)"
    )
    group.add_argument(
        "--reserve-cores", type=flags.whole(0), metavar="N", help="cores to leave to an LLM server"
    )
    group.add_argument("--max-workers", type=flags.whole(), metavar="N", help="cap on each pool of workers")
    group = parser.add_argument_group("LLM")
    group.add_argument("--llm", default="local", help="local: the embedded engine (default)")
    group.add_argument("--model", help=f"a Hugging Face name or a folder (default {DEFAULT_MODEL})")
    group.add_argument(
        "--attention", choices=("agentsched", "sdpa"), help="CPU prefill kernel (default: ours)"
    )
    group.add_argument("--kv-tokens", type=flags.whole(), metavar="N", help="size of the KV cache")
    group.add_argument("--max-seqs", type=flags.whole(), metavar="N", help="cap on the sequences in a batch")

    # The workload decides which other flags exist, so it is found first, and --help waits until then.
    if argv and not argv[0].startswith("-"):
        spec = argv[0]
    else:
        spec = parser.parse_known_args([word for word in argv if word not in ("-h", "--help")])[0].workload
    parts = [] if spec is None else workloads.parse(spec)
    workloads.add_options(parser, parts)
    args = parser.parse_args(argv)
    if not parts:
        raise InputError(f"name a workload: {known}")
    return parts, args


def real_options(args: argparse.Namespace) -> Options:
    """Also pins this process, so that the driver and Ray's own processes stay within `--cores`."""
    given = {field.name: getattr(args, field.name, None) for field in dataclasses.fields(Options)}
    values: dict[str, Any] = {name: value for name, value in given.items() if value is not None}
    options = Options(**values)
    if options.cores is not None:
        cores.pin(cores.allowed_cpus()[: options.cores])
    return options


def until_signalled(work: Coroutine[Any, Any, T]) -> T:
    """Run it. SIGTERM winds it down as Ctrl-C does, so that no process is left."""

    async def main() -> T:
        task = asyncio.ensure_future(work)
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, task.cancel)
        return await task

    try:
        return asyncio.run(main())
    except asyncio.CancelledError:
        raise KeyboardInterrupt from None


async def _compare(
    chosen: Sequence[Policy], mix: workloads.Mix, options: Options, folder: ResultFolder
) -> list[Result]:
    results = []
    async with open_session(options) as session:
        for policy in chosen:
            with closing(RequestBar(policy.name, len(mix.plan.orders))) as bar:
                result = await session.run(policy, mix.plan, [folder.log(policy.name), bar], bar.begin)
            result.summary["notes"] += mix.notes
            result = dataclasses.replace(
                result, environment={**result.environment, "workloads": mix.settings}
            )
            folder.add(result.summary, result.environment)
            results.append(result)
    return results


def _folder(out: str | None, parts: Sequence[workloads.Part]) -> ResultFolder:
    if out is not None:
        return ResultFolder(out)
    stem = "-".join([time.strftime("%Y%m%d-%H%M%S"), *(part.name for part in parts)])
    for number in itertools.count(1):
        path = Path("results", stem if number == 1 else f"{stem}-{number}")
        try:
            return ResultFolder(path)
        except InputError:
            if not (path / "summary.json").exists():
                raise
    raise AssertionError("unreachable")

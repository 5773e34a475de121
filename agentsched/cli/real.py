"""What the commands that execute a workload for real have in common."""

import argparse
import asyncio
import dataclasses
from collections.abc import Sequence
from typing import Any

from agentsched.cli import flags, workloads
from agentsched.config.options import Options
from agentsched.core.errors import InputError
from agentsched.host import cores
from agentsched.llm.hub import DEFAULT_MODEL, fetch_model
from agentsched.llm.remote import client, fallback, keys
from agentsched.runtime.backends import check_servers


def parse(parser: flags.Parser, argv: Sequence[str]) -> tuple[list[workloads.Part], argparse.Namespace]:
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
    group.add_argument(
        "--llm",
        help="local (default), emulated[:PROFILE], or an OpenAI-compatible server's URL[,URL...]",
    )
    group.add_argument(
        "--model",
        help=f"a Hugging Face name or a folder (default {DEFAULT_MODEL}), or one of the server's models",
    )
    group.add_argument(
        "--attention", choices=("agentsched", "sdpa"), help="CPU prefill kernel (default: ours)"
    )
    flags.add_gpu(group)
    flags.add_kv(parser)
    flags.add_prefill(parser)
    _add_servers(parser)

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


def _add_servers(parser: flags.Parser) -> None:
    group = parser.add_argument_group("LLM servers")
    group.add_argument(
        "--api-key-env",
        metavar="NAME",
        help=f"the variable with the key (OpenAI and OPENAI_BASE_URL get {keys.OPENAI_VARIABLE} unasked)",
    )
    group.add_argument(
        "--llm-timeout",
        dest="llm_timeout_s",
        type=flags.amount(),
        metavar="SECONDS",
        help=f"the longest wait for a server's next token (default {client.STALL_S:g})",
    )
    group.add_argument(
        "--llm-retries",
        type=flags.whole(0),
        metavar="N",
        help=f"more tries of a call while a server is down or busy (default {client.RETRIES})",
    )
    group.add_argument(
        "--fallback-llm", metavar="URL", help="a server, or local, for when the first is slow or down"
    )
    group.add_argument(
        "--fallback-model", metavar="MODEL", help="as --model, for the fallback (local needs it)"
    )
    group.add_argument(
        "--fallback-api-key-env",
        metavar="NAME",
        help=f"the variable with the fallback's key (default {keys.FALLBACK_VARIABLE})",
    )
    group.add_argument(
        "--fallback-cap",
        type=flags.whole(),
        metavar="N",
        help=f"cap on calls at the fallback (default {fallback.CAP})",
    )
    group.add_argument(
        "--fallback-after",
        dest="fallback_after_s",
        type=flags.amount(),
        metavar="SECONDS",
        help=f"the wait for a first token that turns the fallback on (default {fallback.AFTER_S:g})",
    )


def options(args: argparse.Namespace, parts: Sequence[workloads.Part]) -> Options:
    """Also pins this process, so that the driver and Ray's own processes stay within `--cores`."""
    given = {field.name: getattr(args, field.name, None) for field in dataclasses.fields(Options)}
    values: dict[str, Any] = {name: value for name, value in given.items() if value is not None}
    chosen = Options(**values)
    if chosen.cores is not None and chosen.address is None:
        cores.pin(cores.allowed_cpus()[: chosen.cores])
    if chosen.backend == "local" and not all(part.own for part in parts):
        fetch_model(chosen.model or DEFAULT_MODEL)  # Fails sooner than after an index has been built.
    elif chosen.fallback == "local":
        fetch_model(str(chosen.fallback_model))
    if chosen.backend == "http":
        # A user's own agent may name a model in each call.
        asyncio.run(check_servers(chosen, needs_model=not all(part.own for part in parts)))
    return chosen

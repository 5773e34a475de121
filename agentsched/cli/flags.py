"""The flags that mean the same in every command."""

import argparse
import math
from collections.abc import Callable, Mapping
from typing import NoReturn

from agentsched import policies
from agentsched.core.errors import InputError
from agentsched.core.policy import Policy
from agentsched.features.kv import KV_RULES
from agentsched.features.prefill.routing import MODES
from agentsched.policies.auto import MECHANISMS
from agentsched.scenario.arrivals import MAX_REQUESTS


class Parser(argparse.ArgumentParser):
    def __init__(self, command: str, description: str | None) -> None:
        # With abbreviations, a flag added later could break a command line that works today.
        super().__init__(prog=f"agentsched {command}", description=description, allow_abbrev=False)

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message} (see {self.prog} --help)")


def whole(minimum: int = 1, maximum: int | None = None) -> Callable[[str], int]:
    def parse(text: str) -> int:
        try:
            value = int(text)
        except ValueError:
            value = minimum - 1
        if value < minimum:
            raise argparse.ArgumentTypeError(f"must be a whole number of at least {minimum}, not {text!r}")
        if maximum is not None and value > maximum:
            raise argparse.ArgumentTypeError(f"must be at most {maximum:,}, not {text!r}")
        return value

    return parse


def amount(*, zero: bool = False) -> Callable[[str], float]:
    def parse(text: str) -> float:
        try:
            value = float(text)
        except ValueError:
            value = math.nan
        if not (math.isfinite(value) and (value > 0 or (zero and value == 0))):
            bound = "of at least 0" if zero else "above 0"
            raise argparse.ArgumentTypeError(f"must be a finite number {bound}, not {text!r}")
        return value

    return parse


def add_load(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("load (with neither --rate nor --concurrency, one batch at time 0)")
    group.add_argument("--requests", type=whole(1, MAX_REQUESTS), metavar="N", help="how many requests")
    arrivals = group.add_mutually_exclusive_group()
    arrivals.add_argument("--rate", type=amount(), metavar="R", help="Poisson arrivals, a second")
    arrivals.add_argument("--concurrency", type=whole(), metavar="N", help="clients in a closed loop")
    group.add_argument("--seed", type=whole(0), metavar="N", help="seed of all that is random (default 0)")


def add_policy(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("policy")
    group.add_argument("--policy", metavar="A,B", help=f"policies to compare: {', '.join(policies.known())}")
    group.add_argument("--b-cap", type=whole(), metavar="N", help="micro-batch size (default 2 x cores)")
    group.add_argument(
        "--overlap",
        dest="overlap_s",
        type=amount(zero=True),
        metavar="SECONDS",
        help="time between COMB's batches (default: when the last has left its CPU stage)",
    )
    group.add_argument("--n-max", type=whole(), metavar="N", help="cap on requests in service (default 256)")
    group.add_argument("--e-cap-cpu", type=whole(), metavar="N", help="MAS: CPU-heavy slots (default B_cap)")
    group.add_argument(
        "--e-cap-gpu", type=whole(), metavar="N", help="MAS: GPU-heavy slots (default: the rest)"
    )
    group.add_argument(
        "--e-cap-shared", type=whole(0), metavar="N", help="MAS: shared slots (default B_cap / 2)"
    )
    group.add_argument(
        "--without",
        type=lambda text: [name.strip() for name in text.split(",")],
        metavar="A,B",
        help=f"auto: mechanisms to switch off, of {', '.join(MECHANISMS)}",
    )


def add_gpu(group: argparse._ArgumentGroup) -> None:
    group.add_argument("--gpu", metavar="PROFILE", help="the modelled GPU: a preset or a profile's file")
    group.add_argument("--gpus", type=whole(), metavar="N", help="how many of them (default: one replica's)")
    group.add_argument("--kv-tokens", type=whole(), metavar="N", help="size of a replica's KV cache")
    group.add_argument("--max-seqs", type=whole(), metavar="N", help="cap on the sequences in a batch")


def add_kv(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("KV cache between turns (not that of an HTTP server)")
    group.add_argument(
        "--kv",
        choices=KV_RULES,
        help="what to evict. lru (default); ttl: pin it during a tool; workflow: by predicted reuse",
    )
    switch = argparse.BooleanOptionalAction
    group.add_argument("--kv-core-wait", action=switch, help="ttl: a pause includes the wait for a core (on)")
    group.add_argument("--prefix-cache", action=switch, help="reuse what earlier calls computed (on)")


def add_prefill(parser: argparse.ArgumentParser) -> argparse._ArgumentGroup:
    group = parser.add_argument_group("prefill")
    group.add_argument(
        "--prefill",
        choices=MODES,
        help="gpu (default): in the engine; cpu: as a job; auto: where it ends sooner",
    )
    group.add_argument("--prefill-cap", type=whole(), metavar="N", help="cap on CPU prefills at once")
    group.add_argument(
        "--prefill-threads", type=whole(), metavar="N", help="cores for each (default: half, at most 16)"
    )
    return group


def add_output(parser: argparse.ArgumentParser, out_help: str) -> None:
    group = parser.add_argument_group("output")
    group.add_argument("--out", metavar="DIR", help=out_help)
    group.add_argument("--json", action="store_true", help="print summary.json alone on standard output")


def chosen_policies(
    args: argparse.Namespace, default: str, caps: Mapping[str, float] | None = None
) -> list[Policy]:
    """Flags win over `caps`."""
    given = {name: value for name, value in vars(args).items() if value is not None}
    names = [name.strip().lower() for name in (default if args.policy is None else args.policy).split(",")]
    for name in names:
        if names.count(name) > 1:
            raise InputError(f"--policy names {name!r} twice")
    return [policies.resolve(name, **{**(caps or {}), **given}) for name in names]

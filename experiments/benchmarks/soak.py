"""Whether a long-lived Runtime stays the same size under faults, and rejects quickly under overload."""

import argparse
import asyncio
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import agentsched as ags
from agentsched import policies
from agentsched.analysis.text_table import table
from agentsched.cli.flags import whole
from agentsched.host.cores import usable_cores
from agentsched.runtime.ray.ray_instance import keep_up

from . import _faults, _overload
from ._footprint import footprint

_CLIENTS = 32
_WORKERS = 2
_LOOKS = 10
SETTLED = 4
"""By this look the tables of fixed size have filled, so growth counts from there."""
_UNIQUE_NAME_EVERY = 5
_OVERLOAD_S = 10.0
_MB = 1 << 20

ALLOWED = {"driver_bytes": 4 * _MB, "tree_bytes": 16 * _MB, "driver_fds": 8, "tree_fds": 24, "processes": 0}
"""What allocators and connection pools move by. In a full run, 90 bytes a request would exceed the first."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--part", choices=("faults", "overload"), help="only this (default both)")
    parser.add_argument("--requests", type=whole(), default=100_000, help="with faults (default 100000)")
    parser.add_argument("--policy", default=policies.DEFAULT, help="with faults (default auto)")
    parser.add_argument(
        "--kill-every", type=whole(), default=1000, help="requests for each worker that dies (default 1000)"
    )


def measure(args: argparse.Namespace) -> dict[str, Any]:
    policies.resolve(args.policy)
    report: dict[str, Any] = {"basis": "measured", "faults": None, "overload": None}
    with keep_up():
        if args.part != "overload":
            report["faults"] = asyncio.run(soak(args.policy, args.requests, args.kill_every))
        if args.part != "faults":
            cases = [*((name, False) for name in policies.known()), ("auto", True)]
            report["overload"] = [
                asyncio.run(_overload.overload(name, usable_cores(), _OVERLOAD_S, unique))
                for name, unique in cases
            ]
    return report


async def soak(policy: str, requests: int, kill_every: int, unique_names: bool = True) -> dict[str, Any]:
    """Each look is taken with no request present and every dead worker replaced."""
    rng, sent, wrong, looks = random.Random(0), Counter[str](), Counter[str](), []

    async def client(numbers: Iterator[int]) -> None:
        for number in numbers:
            case = _faults.case_of(number, rng, kill_every)
            name = f"user {number}" if unique_names and number % _UNIQUE_NAME_EVERY == 0 else None
            sent[case] += 1
            wrong[case] += not await _faults.ends_as_it_should(runtime, _faults.CASES[case], name, rng)

    with _flaky_server() as (url, server), tempfile.TemporaryDirectory() as out:
        agents = [case.agent for case in _faults.CASES.values()]
        runtime = ags.Runtime(policy, agents=agents, llm=url, llm_retries=1, max_workers=_WORKERS, out=out)
        async with runtime:
            workers, start_s = runtime.stats()["workers"], time.monotonic()
            for look in range(_LOOKS):
                numbers = iter(range(look * requests // _LOOKS, (look + 1) * requests // _LOOKS))
                await asyncio.gather(*(client(numbers) for _ in range(_CLIENTS)))
                await _at_rest(runtime, workers)
                looks.append({"requests": sent.total(), **footprint(but=[server])})
                print(f"{sent.total():,} requests after {time.monotonic() - start_s:.0f} s", file=sys.stderr)
    growth = _growth(looks[SETTLED - 1 :])
    return {
        "policy": policy,
        "counts": runtime.stats()["counts"],
        "sent": dict(sent),
        "wrong_endings": dict(+wrong),
        "looks": looks,
        "growth": growth,
        "grew": [key for key, most in ALLOWED.items() if growth[key] > most],
    }


async def _at_rest(runtime: ags.Runtime, workers: int) -> None:
    """A slot or a worker that never comes back ends the benchmark with a time-out."""
    async with asyncio.timeout(120):
        while (now := runtime.stats())["in_service"] or now["tool_threads"] or now["workers"] < workers:
            await asyncio.sleep(0.05)


def _growth(looks: Sequence[Mapping[str, int]]) -> dict[str, int]:
    """From the first look to the lesser of the last two: a leak stays, and a passing peak does not."""
    return {key: min(look.get(key, 0) for look in looks[-2:]) - first for key, first in looks[0].items()}


@contextmanager
def _flaky_server() -> Iterator[tuple[str, int]]:
    command = [sys.executable, "-m", f"{__package__}._flaky_server"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as server:
        assert server.stdout is not None
        yield server.stdout.readline().strip(), server.pid


def render(report: dict[str, Any]) -> str:
    faults, overload = report["faults"], report["overload"]
    return "\n\n".join(filter(None, [faults and _faults_text(faults), overload and _overload_text(overload)]))


def _faults_text(part: dict[str, Any]) -> str:
    columns = {
        "requests": "Requests",
        "driver_bytes": "Driver, MB",
        "ray_bytes": "Ray, MB",
        "tree_bytes": "Tree, MB",
        "driver_fds": "Driver fds",
        "tree_fds": "Tree fds",
        "processes": "Processes",
        "log_bytes": "Logs, MB",
        "log_files": "Log files",
    }
    rows = (
        [f"{look.get(key, 0) / _MB:.1f}" if key.endswith("bytes") else f"{look[key]:,}" for key in columns]
        for look in part["looks"]
    )

    def listed(counts: Mapping[str, int]) -> str:
        return ", ".join(f"{count:,} {name}" for name, count in counts.items()) or "none"

    return "\n".join(
        [
            f"Short requests with faults, under {part['policy']} (measured)",
            table(list(columns.values()), rows),
            f"\nSent: {listed(part['sent'])}.",
            f"Counted: {listed(part['counts'])}.",
            f"Ended otherwise than their fault should make them: {listed(part['wrong_endings'])}.",
            f"Grew after row {SETTLED}: {', '.join(columns[key] for key in part['grew']) or 'nothing'}.",
        ]
    )


def _overload_text(part: list[dict[str, Any]]) -> str:
    def times(run: dict[str, Any], status: str, scale: float) -> str:
        values = [run["latency_s"][status][key] for key in ("p50", "p99")]
        return "-" if None in values else " / ".join(f"{value * scale:.2f}" for value in values)

    rows = (
        [
            run["policy"] + ", unique names" * run["unique_names"],
            *(str(count) for count in run["most"].values()),
            *(str(run["counts"][status]) for status in ("completed", "rejected")),
            times(run, "completed", 1),
            times(run, "rejected", 1e3),
        ]
        for run in part
    )
    header = ("", "Most waiting", "Most in service", "Completed", "Rejected", "Answer, s", "Rejection, ms")
    return (
        f"Calls of {_overload.CALL_S * 1e3:g} ms at twice the cores' capacity for {_OVERLOAD_S:g} s, with "
        f"max_queue={_overload.MAX_QUEUE}. Times are P50 / P99 (measured)\n{table(header, rows)}"
    )

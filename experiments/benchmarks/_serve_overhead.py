"""What `serve` adds to a call and to a command, its calls a second beside a LiteLLM proxy, and its memory."""

import argparse
import asyncio
import itertools
import json
import resource
import secrets
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil
from aiohttp import ClientResponse, ClientSession, ClientTimeout, TCPConnector

from agentsched.analysis.text_table import table
from agentsched.host import cores
from agentsched.shim.environment import child_environment

from ._serve_rig import (
    AGENTSCHED,
    SCRIPTS,
    Listener,
    empty_home,
    listening,
    output_of,
    program,
    scripted_model,
    verdict,
)

PROGRAMS = ("litellm",)
_TURNS = 10
_CLIENTS = 32
_MOST_ADDED_MS = {"LLM call": 2, "Python command": 2, "exec": 50}
_MOST_STREAMS_MB = 300
_MOST_GROWTH = 0.05
"""Memory is flat if the second half of the calls adds at most this share."""
_SESSION_NUMBERS = itertools.count()
_KEY = f"sk-{secrets.token_hex(32)}"
"""A LiteLLM proxy does not start without one."""


def _conversations() -> Iterator[dict[str, Any]]:
    """Bodies without end, in sessions that only their messages identify. They grow from 2 to 6 kB."""
    for number in _SESSION_NUMBERS:
        messages = [{"role": "user", "content": f"Task {number}." + " the" * 500}]
        for _ in range(_TURNS):
            yield {"model": "scripted", "messages": messages}
            messages += [{"role": "assistant", "content": "Done."}, {"role": "user", "content": " and" * 100}]


def _client(url: str) -> ClientSession:
    headers = {"Authorization": f"Bearer {_KEY}"}
    return ClientSession(
        url, headers=headers, connector=TCPConnector(limit=0), timeout=ClientTimeout(), raise_for_status=True
    )


async def _call_times_s(url: str, calls: int, clients: int = 1) -> list[float]:
    times_s: list[float] = []
    numbers = iter(range(calls))

    async def converse() -> None:
        for _, body in zip(numbers, _conversations(), strict=False):
            start_s = time.perf_counter()
            async with client.post("/v1/chat/completions", json=body) as response:
                await response.read()
            times_s.append(time.perf_counter() - start_s)

    async with _client(url) as client:
        await asyncio.gather(*(converse() for _ in range(clients)))
    return times_s


def _latency(model: str, daemon: str, args: argparse.Namespace) -> dict[str, dict[str, float]]:
    """Median seconds without `serve` and with it."""
    times_s: dict[str, dict[str, list[float]]] = {
        what: {"direct": [], "served": []} for what in _MOST_ADDED_MS
    }
    repeats = max(10, args.calls // 500)

    def command_s(environment: dict[str, str], count: int, *command: object) -> Any:
        return json.loads(
            output_of([sys.executable, SCRIPTS / "time_command.py", count, *command], environment)
        )

    with empty_home() as plain:
        shimmed, told = plain | child_environment(daemon, plain), plain | {"AGENTSCHED_URL": daemon}
        for _ in range(args.rounds):
            for way, url, environment in (("direct", model, plain), ("served", daemon, shimmed)):
                times_s["LLM call"][way] += asyncio.run(_call_times_s(url, repeats))
                times_s["Python command"][way] += command_s(environment, repeats, "true")
            times_s["exec"]["direct"] += command_s(plain, repeats // 10, "true")
            times_s["exec"]["served"] += command_s(told, repeats // 10, *AGENTSCHED, "exec", "--", "true")
    return {what: {way: statistics.median(ways[way]) for way in ways} for what, ways in times_s.items()}


def _calls_per_s(url: str, calls: int) -> float:
    start_s = time.perf_counter()
    asyncio.run(_call_times_s(url, calls, _CLIENTS))
    return calls / (time.perf_counter() - start_s)


def _throughput(model: str, pinned: list[object], args: argparse.Namespace) -> dict[str, list[float]]:
    upstream = {"model": "openai/scripted", "api_base": f"{model}/v1"}
    models = [{"model_name": "scripted", "litellm_params": upstream}]
    config = {"model_list": models, "general_settings": {"master_key": _KEY}}
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "litellm.yaml")).write_text(json.dumps(config))
        litellm = [
            program("litellm", "litellm"),
            "--config",
            path,
            "--host",
            "127.0.0.1",
            "--telemetry",
            False,
        ]
        with (
            listening(*pinned, *litellm) as proxy,
            listening(*pinned, *AGENTSCHED, "serve", "--llm", model) as daemon,
        ):
            urls = {"no proxy": model, "LiteLLM": proxy.url, "serve": daemon.url}
            rounds = [
                {name: _calls_per_s(url, max(_CLIENTS, args.calls // 100)) for name, url in urls.items()}
                for _ in range(args.rounds + 1)
            ]
    return {name: [rates[name] for rates in rounds[1:]] for name in urls}  # The first round warms them.


def _resident_mb(daemon: Listener) -> float:
    process = psutil.Process(daemon.pid)
    return sum(each.memory_info().rss for each in (process, *process.children(recursive=True))) / 1e6


async def _open_streams(daemon: Listener, streams: int) -> dict[str, float]:
    """Memory when each stream has relayed a few seconds of chunks."""
    responses: list[ClientResponse] = []

    async def begin() -> None:
        body = next(_conversations()) | {"model": "endless", "stream": True}
        response = await client.post("/v1/chat/completions", json=body)
        for _ in range(4):
            await response.content.readuntil(b"\n\n")
        responses.append(response)

    async with _client(daemon.url) as client:
        with suppress(TimeoutError):
            await asyncio.wait_for(asyncio.gather(*(begin() for _ in range(streams))), 60)
        return {"asked": streams, "open": len(responses), "resident_mb": _resident_mb(daemon)}


def measure(args: argparse.Namespace) -> dict[str, Any]:
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    report: dict[str, Any] = {"basis": "measured", "calls": args.calls, "resident_mb": []}
    with scripted_model() as url:
        model, serve = url.removesuffix("/v1"), (*AGENTSCHED, "serve", "--llm", url)
        with listening(*serve) as daemon:
            report["median_s"] = _latency(model, daemon.url, args)
        with listening(*serve, "--policy", "fcfs") as daemon:  # Other policies would hold some streams back.
            report["streams"] = asyncio.run(_open_streams(daemon, args.streams))
        with listening(*serve) as daemon:
            for _ in range(10):
                _calls_per_s(daemon.url, args.calls // 10)
                report["resident_mb"].append(_resident_mb(daemon))
    # The proxy gets the last core. The callers and the model share the others.
    *others, last = cores.allowed_cpus()
    cores.pin(others or [last])
    with scripted_model() as url:
        report["calls_per_s"] = _throughput(url.removesuffix("/v1"), ["taskset", "--cpu-list", last], args)
    return report


def render(report: dict[str, Any]) -> str:
    rows = []
    for what, ways in report["median_s"].items():
        direct_ms, served_ms, most_ms = ways["direct"] * 1e3, ways["served"] * 1e3, _MOST_ADDED_MS[what]
        figures = (f"{ms:.2f}" for ms in (direct_ms, served_ms, served_ms - direct_ms))
        rows.append([what, *figures, str(most_ms), verdict(served_ms - direct_ms <= most_ms)])
    rates = {name: statistics.median(rounds) for name, rounds in report["calls_per_s"].items()}
    gain, streams, resident_mb = rates["serve"] / rates["LiteLLM"], report["streams"], report["resident_mb"]
    held = streams["open"] == streams["asked"] and streams["resident_mb"] < _MOST_STREAMS_MB
    growth = resident_mb[-1] / resident_mb[4] - 1
    return "\n".join(
        [
            "Median milliseconds for a call and a command that do nothing (measured)",
            table(("", "direct", "served", "added", "at most", ""), rows),
            f"Calls a second on one core, from {_CLIENTS} clients: "
            + ", ".join(f"{name} {rate:,.0f}" for name, rate in rates.items())
            + f". That is {gain:.1f}x LiteLLM's, of at least 2x: {verdict(gain >= 2)}.",
            f"{streams['open']:,} of {streams['asked']:,} streams open in {streams['resident_mb']:.0f} MB, "
            f"of at most {_MOST_STREAMS_MB}: {verdict(held)}.",
            f"MB at each tenth of {report['calls']:,} calls: {' '.join(f'{mb:.0f}' for mb in resident_mb)}",
            f"The second half adds {growth:.1%}, of at most {_MOST_GROWTH:.0%}: "
            f"{verdict(growth <= _MOST_GROWTH)}.",
        ]
    )

"""Sessions whose contexts do not all fit the server's KV cache, with direct calls and through `serve`."""

import argparse
import asyncio
import statistics
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from typing import Any, NamedTuple

from aiohttp import ClientSession, ClientTimeout, TCPConnector

from agentsched.analysis.text_table import table

from ._serve_rig import AGENTSCHED, listening, scripted_model, verdict
from ._serve_workers import SPEEDUP, command_times_s

PROGRAMS = ()
_CACHES = {"half": (0.5, 2.0), "ample": (2.0, 1 / 1.03)}
"""The cache's size over that of all final contexts, and the least gain."""


class Sessions(NamedTuple):
    """`pauses_s` has a list for each session: its tools' times. They use no core, as in a remote sandbox."""

    pauses_s: list[list[float]]
    first_tokens: int
    tool_tokens: int
    reply_tokens: int


async def _session(
    client: ClientSession, url: str, number: int, sessions: Sessions
) -> tuple[float, int, int]:
    """Its time, its prompt tokens, and how many of those were cached."""
    start_s, prompt_tokens, cached_tokens = time.perf_counter(), 0, 0
    messages = [{"role": "user", "content": f"Task {number}." + " the" * sessions.first_tokens}]
    for pause_s in (0, *sessions.pauses_s[number]):
        await asyncio.sleep(pause_s)
        body = {
            "model": "scripted",
            "messages": messages,
            "max_tokens": sessions.reply_tokens,
            "temperature": 0,
        }
        async with client.post(f"{url}/chat/completions", json=body, raise_for_status=True) as response:
            reply = await response.json()
        prompt_tokens += reply["usage"]["prompt_tokens"]
        cached_tokens += reply["usage"]["prompt_tokens_details"]["cached_tokens"]
        messages += [
            reply["choices"][0]["message"],
            {"role": "user", "content": " and" * sessions.tool_tokens},
        ]
    return time.perf_counter() - start_s, prompt_tokens, cached_tokens


async def _run(url: str, sessions: Sessions) -> dict[str, float]:
    async with ClientSession(connector=TCPConnector(limit=0), timeout=ClientTimeout(600)) as client:
        ended = await asyncio.gather(
            *(_session(client, url, number, sessions) for number in range(len(sessions.pauses_s)))
        )
    times_s, prompt_tokens, cached_tokens = zip(*ended, strict=True)
    cached = sum(cached_tokens) / sum(prompt_tokens)
    return {"mean_s": statistics.mean(times_s), "longest_s": max(times_s), "cached": cached}


def compare(
    server: Callable[[], AbstractContextManager[str]], sessions: Sessions, rounds: int
) -> dict[str, list[dict[str, float]]]:
    """Each run has a new server, and so an empty cache."""
    runs: dict[str, list[dict[str, float]]] = {"direct": [], "served": []}
    for number in range(rounds):
        for way in list(runs)[:: -1 if number % 2 else 1]:
            with ExitStack() as stack:
                url = stack.enter_context(server())
                if way == "served":
                    url = stack.enter_context(listening(*AGENTSCHED, "serve", "--llm", url)).url + "/v1"
                runs[way].append(asyncio.run(_run(url, sessions)))
    return runs


def measure(args: argparse.Namespace) -> dict[str, Any]:
    sessions = Sessions(command_times_s(args.tasks, args.turns - 1), 24_000, 600, 150)
    context = sessions.first_tokens + args.turns * (sessions.tool_tokens + sessions.reply_tokens)
    caches = {}
    for size, (share, _) in _CACHES.items():
        kv_tokens = round(share * args.tasks * context)
        server = partial(scripted_model, "--gpu-speed", SPEEDUP, "--kv-tokens", kv_tokens)
        caches[size] = {"kv_tokens": kv_tokens, "runs": compare(server, sessions, args.rounds)}
    return {"basis": "emulated-llm", "sessions": args.tasks, "turns": args.turns, "caches": caches}


def runs_table(runs: dict[str, list[dict[str, float]]]) -> tuple[str, float]:
    """The table, and the gain in mean session time."""
    medians = {
        way: {key: statistics.median(run[key] for run in runs[way]) for key in runs[way][0]} for way in runs
    }
    rows = (
        [
            way,
            " ".join(f"{run['mean_s']:.2f}" for run in runs[way]),
            "{mean_s:.2f}".format(**median),
            "{longest_s:.2f}".format(**median),
            "{cached:.0%}".format(**median),
        ]
        for way, median in medians.items()
    )
    header = ("", "mean session by round, s", "median", "longest session", "prompt cached")
    return table(header, rows), medians["direct"]["mean_s"] / medians["served"]["mean_s"]


def render(report: dict[str, Any]) -> str:
    parts = []
    for size, cache in report["caches"].items():
        (figures, gain), least = runs_table(cache["runs"]), _CACHES[size][1]
        parts.append(
            f"{report['sessions']} sessions of {report['turns']} turns, a KV cache of {cache['kv_tokens']:,} "
            f"tokens ({size}), at {SPEEDUP}x speed (emulated-llm)\n{figures}\n"
            f"Gain: {gain:.2f}x, of at least {least:.2f}x: {verdict(gain >= least)}."
        )
    return "\n\n".join(parts)

"""How many calls a second one scheduler can carry: its core alone, on many nodes, and with real workers."""

import argparse
import asyncio
import itertools
import random
import statistics
import time
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from heapq import heappop, heappush
from typing import Any

import agentsched as ags
from agentsched.analysis.text_table import table
from agentsched.cli.flags import whole
from agentsched.core.decisions import Admit, Start, Wake
from agentsched.core.events import Cost
from agentsched.core.policy import N_MAX, Setting
from agentsched.core.scheduler import Scheduler
from agentsched.core.work import HOME, Call, Request
from agentsched.runtime.ray.bare_actor import BareActor

from .runtime import echo

_POLICIES = ("per-core", "auto")
_NODE_CORES = 16
_CALLS_A_REQUEST = 4
_CLIENTS = 32
_BARE = "bare Ray actors"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--part", choices=("core", "driver"), help="only this (default both)")
    parser.add_argument("--rounds", type=whole(), default=5, help="interleaved rounds (default 5)")
    parser.add_argument("--calls", type=whole(), default=3000, help="of each kind a round (default 3000)")
    parser.add_argument(
        "--nodes", type=whole(), nargs="+", default=[1, 4, 16, 64, 256], help="cluster sizes for the core"
    )


def measure(args: argparse.Namespace) -> dict[str, Any]:
    return {
        "basis": "measured",
        "rounds": args.rounds,
        "core": None if args.part == "driver" else _core(args.rounds, args.calls, args.nodes),
        "driver": None if args.part == "core" else asyncio.run(_driver(args.rounds, args.calls)),
    }


class Loop:
    """Keeps a scheduler's cores full, with as many calls again waiting. 0 nodes means no cluster."""

    def __init__(self, policy: str, nodes: int) -> None:
        cores = _NODE_CORES * max(1, nodes)
        chosen = ags.Auto() if policy == "auto" else ags.PerCore(n_max=max(N_MAX, 2 * cores))
        sizes = dict.fromkeys([f"node {number}" for number in range(nodes)] or [HOME], _NODE_CORES)
        self.scheduler = scheduler = Scheduler(chosen.build(Setting(cores)), sizes)
        scheduler.resources.resize("pool", dict.fromkeys(sizes, 2 * _NODE_CORES))
        self._ids, self._rng, self._now_s = itertools.count(), random.Random(0), 0.0
        self._events: list[tuple[float, int, Call | None]] = []
        self._calls_left: dict[Request, int] = {}
        for _ in range(2 * cores):
            scheduler.arrive(0.0, Request(next(self._ids), "agent", "cpu", 0.0))
        self._decide()

    def cpu_s_a_call(self, calls: int) -> float:
        """It asks for decisions after each event, as the real driver does. Its own books are included."""
        start_s, left = time.thread_time(), calls
        while left:
            self._now_s, _, call = heappop(self._events)
            if call is not None:
                left -= 1
                self.scheduler.done(self._now_s, call, Cost(self._now_s - (call.start_s or 0.0), 0.0))
                self._decide()
                self._go_on(call.request)
            self._decide()
        return (time.thread_time() - start_s) / calls

    def _go_on(self, request: Request) -> None:
        if left := self._calls_left.pop(request, _CALLS_A_REQUEST):
            self._calls_left[request] = left - 1
            self.scheduler.ready(self._now_s, Call(next(self._ids), request, "tool", "work", 1, "pool"))
        else:
            self.scheduler.leave(self._now_s, request, "completed")
            self.scheduler.arrive(self._now_s, Request(next(self._ids), "agent", "cpu", self._now_s))

    def _decide(self) -> None:
        admitted = []
        for decision in self.scheduler.decide(self._now_s):
            match decision:
                case Admit(request):
                    admitted.append(request)
                case Start(call):
                    heappush(self._events, (self._now_s + self._rng.uniform(0.5, 1.5), next(self._ids), call))
                case Wake(at_s):
                    heappush(self._events, (at_s, next(self._ids), None))
        for request in admitted:
            self._go_on(request)
        if admitted:
            self._decide()


def _core(rounds: int, calls: int, sizes: Sequence[int]) -> list[dict[str, Any]]:
    loops = {(policy, nodes): Loop(policy, nodes) for nodes in (0, *sizes) for policy in _POLICIES}
    measured = [{key: loop.cpu_s_a_call(calls) for key, loop in loops.items()} for _ in range(rounds + 1)][1:]
    return [
        {
            "policy": policy,
            "nodes": nodes,
            "cpu_s": statistics.median(each[policy, nodes] for each in measured),
        }
        for policy, nodes in loops
    ]


async def agent(calls: int) -> None:
    for value in range(calls):
        await echo(value)


async def _driver(rounds: int, calls: int) -> dict[str, dict[str, float]]:
    first, second = (ags.Runtime(policy, agents=[agent], share_cores=False) for policy in _POLICIES)
    async with first, second:
        actors = [BareActor() for _ in range(first.stats()["cores"])]

        async def bare(actor: BareActor) -> None:
            for value in range(_CALLS_A_REQUEST):
                await actor.awaited_s(value)

        clients: dict[str, list[Callable[[], Awaitable[None]]]] = {
            _POLICIES[0]: [lambda: first.submit(agent, _CALLS_A_REQUEST)] * _CLIENTS,
            _POLICIES[1]: [lambda: second.submit(agent, _CALLS_A_REQUEST)] * _CLIENTS,
            _BARE: [partial(bare, actor) for actor in actors],
        }
        measured = [{way: await _timed(clients[way], calls) for way in clients} for _ in range(rounds + 1)][
            1:
        ]
    return {
        way: {key: statistics.median(each[way][key] for each in measured) for key in measured[0][way]}
        for way in clients
    }


async def _timed(clients: Sequence[Callable[[], Awaitable[None]]], calls: int) -> dict[str, float]:
    requests = max(1, calls // _CALLS_A_REQUEST)
    turns, clocks = iter(range(requests)), (time.perf_counter, time.process_time, time.thread_time)

    async def keep_sending(send: Callable[[], Awaitable[None]]) -> None:
        for _ in turns:
            await send()

    starts_s = [clock() for clock in clocks]
    await asyncio.gather(*map(keep_sending, clients))
    wall_s, process_s, loop_s = (
        (clock() - start_s) / (requests * _CALLS_A_REQUEST)
        for clock, start_s in zip(clocks, starts_s, strict=True)
    )
    return {"calls_a_second": 1 / wall_s, "process_cpu_s": process_s, "loop_cpu_s": loop_s}


def render(report: dict[str, Any]) -> str:
    parts, method = [], f"(measured, medians of {report['rounds']} interleaved rounds)"
    if report["core"]:
        cpu_s = {(row["policy"], row["nodes"]): row["cpu_s"] for row in report["core"]}
        rows = (
            [str(nodes or "no cluster"), *(f"{1 / cpu_s[policy, nodes]:,.0f}" for policy in _POLICIES)]
            for nodes in dict.fromkeys(nodes for _, nodes in cpu_s)
        )
        header: Sequence[str] = (f"Nodes of {_NODE_CORES} cores", *_POLICIES)
        parts.append(
            f"Calls for each CPU second of the scheduler's core alone {method}\n{table(header, rows)}"
        )
    if report["driver"]:
        header = ("", "Calls a second", "Driver CPU, ms a call", "Of which its event loop")
        rows = (
            [way, f"{row['calls_a_second']:,.0f}", *(f"{row[key] * 1e3:.3f}" for key in list(row)[1:])]
            for way, row in report["driver"].items()
        )
        parts.append(
            f"Calls that do nothing, on real workers that share the cores {method}\n{table(header, rows)}"
        )
    return "\n\n".join(parts)

"""The breakdown, scaling, COMB and MAS figures, from real runs on this host."""

import asyncio
import dataclasses
import itertools
import json
import sys
from collections.abc import Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from agentsched.analysis.colors import policy_color
from agentsched.cli import flags, real, workloads
from agentsched.cli.progress_bar import RequestBar
from agentsched.config.options import Options
from agentsched.config.shared_options import LoadOptions
from agentsched.core.errors import InputError
from agentsched.formats.results import plain
from agentsched.metrics.run_data import RunData
from agentsched.policies import resolve
from agentsched.runtime.interruption import wait_for
from agentsched.runtime.launch import open_session
from agentsched.scenario.arrivals import Load

from . import batches, mixed
from .claims import GROUPS
from .plates import HUES, LLM_COLOR, OTHER_COLOR, TOOL_COLOR, Panel, Plate, Point, Series, write_plate
from .streams import Gain, Steady, latencies_s

if TYPE_CHECKING:
    from agentsched.runtime.session import Session

FORMAT = 1
_P_LLM, _LOAD = 0.25, 1.5


class Size(NamedTuple):
    """The first workload that loads is the one that the policies run, and the first `scaled` are scaled."""

    workloads: Sequence[str] = ("web_langchain", "swe_agent", "chemcrow", "rag_haystack", "toolformer")
    scaled: int = 2
    lone: int = 3
    batch: int | None = None
    mix: int | None = None


class RunFailed(Exception):
    """Requests failed, so their latencies would mislead."""


class _Bench:
    def __init__(self, session: "Session", words: Sequence[str]) -> None:
        self._session, self._words = session, words
        self.runs: list[dict[str, Any]] = []
        self.notes: dict[str, None] = {}

    def prepare(self, spec: str, requests: int, load: Load) -> workloads.Mix:
        parts, args = _parse(spec, self._words)
        return workloads.prepare(parts, args, load, requests)

    async def run(self, mix: workloads.Mix, policy: str, requests: int, load: Load, **caps: int) -> RunData:
        plan = dataclasses.replace(mix.plan, orders=mix.plan.orders[:requests], load=load)
        names = "+".join(mix.settings)
        with closing(RequestBar(f"{names} {policy}", requests)) as bar:
            result = await self._session.run(resolve(policy, **caps), plan, [bar], bar.begin)
        for request in result.requests:
            if request.status != "completed":
                raise RunFailed(
                    f"a request of {request.name} did not complete under {policy}: {request.error}"
                )
        if result.summary["workers"]["limited"]:
            self.notes[f"Workers limited {policy} on {requests} requests of {names}."] = None
        self.runs.append(
            {"workload": names, "requests": requests, **dataclasses.asdict(load), **result.summary}
        )
        return result


def _parse(spec: str, words: Sequence[str]) -> tuple[list[workloads.Part], Any]:
    parser = flags.Parser("figures", None)
    flags.add_options(parser, LoadOptions)
    return real.parse(parser, [spec, *words])


def make(folder: Path, words: Sequence[str], size: Size) -> dict[str, Any]:
    """`words` are flags of `agentsched run`. Returns the report, as in measured.json."""
    parts, args = _parse("chat", words)
    plates, report = wait_for(_measure(real.options(args, parts), words, size))
    for plate in plates:
        write_plate(plate, folder)
    (folder / "measured.json").write_text(json.dumps(report, indent=2) + "\n", encoding="utf-8")
    return report


async def _measure(options: Options, words: Sequence[str], size: Size) -> tuple[list[Plate], dict[str, Any]]:
    cores = options.budget
    most = size.batch or max(16, 1 << (4 * cores - 1).bit_length())
    async with open_session(options) as session:
        bench, loaded = _Bench(session, words), {}
        for name in size.workloads:
            try:
                loaded[name] = await asyncio.to_thread(bench.prepare, name, max(most, size.lone), Load())
            except InputError as error:
                bench.notes[f"{name} is left out: {error}"] = None
                print(f"{name} is left out: {error}", file=sys.stderr)
        if not loaded:
            raise InputError(f"no workload can run here. {' '.join(bench.notes)}")
        subject = next(iter(loaded))

        lone = {
            name: await bench.run(mix, "fcfs", size.lone, Load(concurrency=1)) for name, mix in loaded.items()
        }
        sizes = [1 << power for power in range(most.bit_length())]
        scaled = {
            name: {n: await bench.run(loaded[name], "fcfs", n, Load(), n_max=most) for n in sizes}
            for name in itertools.islice(loaded, size.scaled)
        }
        batch = {"fcfs": scaled[subject][most]}
        for name in batches.POLICIES[1:]:
            batch[name] = await bench.run(loaded[subject], name, most, Load(), b_cap=most // 2, n_max=most)

        # The paper's 64 / 128 / 32 against 224, with twice the cores in place of its 64.
        pools = {"e_cap_cpu": 2 * cores, "e_cap_gpu": 4 * cores, "e_cap_shared": cores, "n_max": 7 * cores}
        capacity = max(result.summary["throughput_rps"] for result in scaled[subject].values())
        load, count = Load(rate=round(_LOAD * capacity / (1 - _P_LLM), 3)), size.mix or 32 * cores
        mix = await asyncio.to_thread(bench.prepare, f"{subject}:{1 - _P_LLM},chat:{_P_LLM}", count, load)
        blend = {name: await bench.run(mix, name, count, load, **pools) for name in mixed.POLICIES}
        environment = session.environment()

    basis, host = bench.runs[0]["basis"], f"on {cores} cores"
    warning = " ".join(["Each is one run, so small differences are noise.", *bench.notes])
    caps = f"mas has {2 * cores} / {4 * cores} / {cores} slots, and fcfs and per-core {7 * cores}."
    plates = [
        Plate(
            "measured-breakdown", f"Where one request's time goes, {host}", basis, [_breakdown(lone)], warning
        ),
        Plate(
            "measured-scaling", f"Throughput against batch size, {host}", basis, [_scaling(scaled)], warning
        ),
        Plate(
            "measured-comb",
            f"A batch of {most} {subject} requests, {host}",
            basis,
            [[batches.completions("Completions", batch), batches.gains("Gains", batch, {})]],
            f"B_cap is {most // 2}. {warning}",
        ),
        Plate(
            "measured-mas",
            f"{count} requests of {subject} and chat at {load.rate:.3g} a second, {host}",
            basis,
            [_classes(blend, subject)],
            f"p_LLM is {_P_LLM}. {caps} {warning}",
        ),
    ]
    return plates, plain(
        {"format": FORMAT, "environment": environment, "notes": list(bench.notes), "runs": bench.runs}
    )


def _covered_s(result: RunData, tools: bool) -> float:
    """For how long the mean request had a tool call running, or else any call. Calls may overlap."""
    total_s, reached_s = 0.0, dict[int, float]()
    for span in sorted(result.spans, key=lambda span: span.start_s):
        if span.kind == "tool" or not tools:
            start_s = max(span.start_s, reached_s.get(span.request, 0.0))
            reached_s[span.request] = max(start_s, span.end_s)
            total_s += reached_s[span.request] - start_s
    return total_s / len(result.requests)


def _breakdown(lone: Mapping[str, RunData]) -> list[Panel]:
    parts_s = {}
    for name, result in lone.items():
        tools_s, calls_s = _covered_s(result, True), _covered_s(result, False)
        parts_s[name.replace("_", ", ")] = (
            tools_s,
            calls_s - tools_s,
            batches.latency_s(result, "mean") - calls_s,
        )

    def stacks(shares: bool) -> list[Series]:
        return [
            Series(
                *part,
                [Point(x, s[at] * (100 / sum(s) if shares else 1)) for x, s in parts_s.items()],
                "stack",
            )
            for at, part in enumerate(
                (("tool", TOOL_COLOR), ("LLM call", LLM_COLOR), ("between calls", OTHER_COLOR))
            )
        ]

    return [
        Panel("Shares", "", "share of latency (%)", stacks(True)),
        Panel("Latency", "", "seconds", stacks(False)),
    ]


def _scaling(scaled: Mapping[str, Mapping[int, RunData]]) -> list[Panel]:
    rates, ratios, tools = [], [], []
    for (name, results), color in zip(scaled.items(), HUES, strict=False):
        rps = {n: result.summary["throughput_rps"] for n, result in results.items()}
        rates.append(Series(name, color, [Point(*pair) for pair in rps.items()]))
        ratios.append(Series(name, color, [Point(n, rps[n] / rps[n // 2]) for n in rps if n > 1]))
        tools.append(Series(name, color, [Point(n, _covered_s(each, True)) for n, each in results.items()]))
    return [
        Panel("Throughput", "batch size", "requests a second", rates, "x"),
        Panel("Gain ratio r(BS) = T(BS) / T(BS / 2)", "batch size", "ratio (x)", ratios, "x", 1.0),
        Panel("A request's time in tools", "batch size", "seconds", tools, "x"),
    ]


def _classes(blend: Mapping[str, RunData], subject: str) -> list[Panel]:
    steady = {}
    for name, result in blend.items():
        # By workload, since the one that stands in for the web agent may call itself GPU-heavy.
        requests = [each._replace(kind="cpu") if each.name == subject else each for each in result.requests]
        steady[name] = Steady(result.summary["throughput_rps"], latencies_s(requests))
    panels = []
    for group, workload in (("gpu", "chat"), ("cpu", subject)):
        series = [
            Series(
                name,
                policy_color(name),
                [Point(label, each.seconds(group, label.lower())) for label in ("mean", "P50", "P90")],
                "bar",
            )
            for name, each in steady.items()
        ]
        panels.append(Panel(f"{GROUPS[group]}: {workload}", "latency", "seconds", series))

    def gain(policy: str, group: str, rank: str) -> tuple[Gain, None]:
        return Gain(steady["fcfs"].seconds(group, rank) / steady[policy].seconds(group, rank)), None

    return [*panels, mixed.gain_bars("Gains", gain)]

"""Figs 4, 5 and 9: one batch under each policy. The rows of role `prediction` come from here."""

import functools
from collections.abc import Mapping

from agentsched.analysis.colors import policy_color
from agentsched.core.policy import Policy
from agentsched.metrics.run_data import RunData
from agentsched.policies import resolve
from agentsched.policies.comb import Comb

from . import parameters as given
from .baselines import stages_s, tool_spans
from .claims import CLAIMS, ENDS_S, FIRST_ENDS_S, STAGES_S, case
from .model import Model
from .plates import LLM_COLOR, OTHER_COLOR, TOOL_COLOR, Panel, Plate, Point, Series

POLICIES = ("fcfs", "microbatch", "comb", "per-core", "auto")
_STATISTICS = {"mean": "mean", "p50": "P50", "p90": "P90", "end": "end"}
_SWEEP = 12


def latency_s(result: RunData, statistic: str) -> float:
    run = result.summary
    return float(run["makespan_s"] if statistic == "end" else run["latency_s"]["total"][statistic])


def completions(title: str, results: Mapping[str, RunData]) -> Panel:
    """How many requests of a batch have ended by each time."""
    series = []
    for name, result in results.items():
        ends_s = sorted(request.finished_s for request in result.requests)
        points = [Point(end_s, 100 * done / len(ends_s)) for done, end_s in enumerate([0.0, *ends_s])]
        series.append(Series(name, policy_color(name), points, "steps"))
    return Panel(title, "seconds", "requests done (%)", series)


def gains(title: str, results: Mapping[str, RunData], published: Mapping[tuple[str, str], float]) -> Panel:
    series = [
        Series(
            name,
            policy_color(name),
            [
                Point(
                    label,
                    latency_s(results["fcfs"], key) / latency_s(result, key),
                    published.get((name, key)),
                )
                for key, label in _STATISTICS.items()
            ],
            "bar",
        )
        for name, result in results.items()
        if name != "fcfs"
    ]
    return Panel(title, "latency", "gain over fcfs (x)", series, level=1.0)


class Batches:
    def __init__(self, model: Model) -> None:
        self._model = model
        self.results = functools.cache(self._results)
        self.column = functools.cache(self._column)

    def _run(self, workload: str, system: str, policy: Policy) -> RunData:
        document = self._model.document(system, workload, {"requests": given.BATCHES[system]})
        return self._model.run(document, policy)

    def _results(self, workload: str, system: str) -> dict[str, RunData]:
        return {
            name: self._run(workload, system, resolve(name, **caps(workload, system))) for name in POLICIES
        }

    def value(self, key: str) -> float:
        """Ours, for the key of a prediction row."""
        kind, workload, system, policy = key.split("/")
        results, size = self.results(workload, system), given.BATCHES[system]
        base, policy = ("microbatch", "comb") if policy == "further" else ("fcfs", policy)
        if kind in _STATISTICS:
            return latency_s(results[base], kind) / latency_s(results[policy], kind)
        if kind == "first-end":
            return latency_s(results[base], "end") / stages_s(results[policy], 0, size // 2)[2]
        stage = kind.startswith("llm")
        part_s = _stage_lengths_s(results[policy], (int(kind[-1]) - 1) * size // 2, size // 2)
        return _stage_lengths_s(results[base], 0, size)[stage] / part_s[stage]

    def fig4(self) -> Plate:
        results = self.results("web", "sys1")
        most_s = max(*(latency_s(each, "end") for each in results.values()), *ENDS_S["web", "sys1"].values())
        panels = [_timeline(name, result, most_s) for name, result in results.items()]
        title = "Fig 4. A batch of 128 web agents on Sys 1, under each policy"
        return Plate(
            "fig04", title, "simulated", [panels[:3], panels[3:]], "B_cap is 64, and comb's overlap 8 s."
        )

    def fig5(self) -> Plate:
        columns = [self.column(*name) for name in ENDS_S if name[1] != "16core"]
        caption = (
            "B_cap is 64. The published gains are predicted, not fitted. "
            "The front is comb's as its overlap grows from 0 to the length of a micro-batch. "
            "Where per-core cannot be seen, auto lies on it."
        )
        rows = list(zip(*columns, strict=True))
        return Plate("fig05", "Fig 5. Micro-batching and COMB on a batch of 128", "simulated", rows, caption)

    def fig9(self) -> Plate:
        results = self.results("web", "16core")
        batches = {
            "fcfs": (_stage_lengths_s(results["fcfs"], 0, 64), STAGES_S["fcfs"][0]),
            **{
                f"micro-batch {number + 1}": (
                    _stage_lengths_s(results["microbatch"], 32 * number, 32),
                    theirs,
                )
                for number, theirs in enumerate(STAGES_S["microbatch"])
            },
        }
        stacks = [
            Series(
                label,
                color,
                [Point(x, ours[at], theirs[at]) for x, (ours, theirs) in batches.items()],
                "stack",
            )
            for at, (label, color) in enumerate((("tool stage", TOOL_COLOR), ("LLM stage", LLM_COLOR)))
        ]
        ends = [
            Series(
                name,
                policy_color(name),
                [
                    Point("first 32", stages_s(result, 0, 32)[2], FIRST_ENDS_S.get(name)),
                    Point("all 64", latency_s(result, "end"), ENDS_S["web", "16core"].get(name)),
                ],
                "bar",
            )
            for name, result in results.items()
        ]
        below = [Panel("Stages", "", "seconds", stacks), Panel("Ends", "requests", "seconds", ends)]
        caption = "B_cap is 32, and comb's overlap 16 s. Only the stages of fcfs are fitted."
        title = "Fig 9. A batch of 64 web agents on 16 cores"
        return Plate("fig09", title, "simulated", [self.column("web", "16core"), below], caption)

    def _column(self, workload: str, system: str) -> list[Panel]:
        """One case: its completions, its gains and its front."""
        results, title = self.results(workload, system), case(workload, system)
        published = {}
        for key, claim in CLAIMS.items():
            if claim.role == "prediction" and key.split("/")[1:3] == [workload, system]:
                published[key.split("/")[3], key.split("/")[0]] = claim.published
        for rank in ("p50", "p90"):
            if ("further", rank) in published:
                published["comb", rank] = published["further", rank] * published["microbatch", rank]

        half = given.BATCHES[system] // 2
        longest_s = stages_s(results["microbatch"], 0, half)[2]
        swept = (
            self._run(workload, system, Comb(b_cap=half, overlap_s=longest_s * step / _SWEEP))
            for step in range(_SWEEP + 1)
        )
        front = [Series("comb, overlap swept", policy_color("comb"), list(map(_ranks, swept)), marker=".")]
        front += [
            Series(n, policy_color(n), [_ranks(each)], "dots", marker="s") for n, each in results.items()
        ]
        return [
            completions(f"{title}: batch of {2 * half}", results),
            gains(f"{title}: gains", results, published),
            Panel(f"{title}: front", "P50 (seconds)", "P90 (seconds)", front, from_zero=False),
        ]


def caps(workload: str, system: str) -> dict[str, float]:
    overlap_s = given.OVERLAPS_S[system if system == "16core" else workload]
    return {"b_cap": given.BATCHES[system] // 2, "overlap_s": overlap_s}


def _ranks(result: RunData) -> Point:
    return Point(latency_s(result, "p50"), latency_s(result, "p90"))


def _stage_lengths_s(result: RunData, first: int, count: int) -> tuple[float, float]:
    start_s, tools_s, end_s = stages_s(result, first, count)
    return tools_s - start_s, end_s - tools_s


def _timeline(name: str, result: RunData, most_s: float) -> Panel:
    tools = {span.request: span for span in tool_spans(result)}
    parts: dict[tuple[str, str], list[Point]] = {}
    for request in result.requests:
        times_s = 0.0, tools[request.id].start_s, tools[request.id].end_s, request.finished_s
        for at, part in enumerate((("waiting", OTHER_COLOR), ("tool", TOOL_COLOR), ("LLM stage", LLM_COLOR))):
            start_s, end_s = times_s[at : at + 2]
            parts.setdefault(part, []).append(Point(request.id, end_s - start_s, None, start_s, end_s))
    end = Point("", latency_s(result, "end"), ENDS_S["web", "sys1"].get(name))
    series = [Series(*part, points, "span") for part, points in parts.items()]
    series.append(Series(f"end of {name}", policy_color(name), [end], "rule"))
    return Panel(name, "seconds", "request", series, from_zero=False, x_most=most_s)

"""What the paper measured with no policy, measured in the same way on the model. Only this feeds the fit."""

import functools
from collections.abc import Sequence
from statistics import fmean

from agentsched.metrics.records import Span
from agentsched.metrics.run_data import RunData
from agentsched.policies.fcfs import Fcfs

from . import parameters as given
from .model import HOST, Model

_LONE_REQUESTS = 32


def tool_spans(result: RunData) -> Sequence[Span]:
    return [span for span in result.spans if span.kind == "tool" and span.name != HOST]


def stages_s(result: RunData, first: int, count: int) -> tuple[float, float, float]:
    """When these requests began, when the last of their tools ended, and when the last of them did."""
    requests = result.requests[first : first + count]
    return (
        min(request.admitted_s or 0.0 for request in requests),
        max(span.end_s for span in tool_spans(result) if first <= span.request < first + count),
        max(request.finished_s for request in requests),
    )


class Baselines:
    def __init__(self, model: Model) -> None:
        self._model = model
        self.batch = functools.cache(self._batch)
        self.lone = functools.cache(self._lone)

    def _batch(self, workload: str, system: str, size: int, threads: bool = False) -> RunData:
        document = self._model.document(system, workload, {"requests": size}, threads=threads)
        return self._model.run(document, Fcfs(n_max=size))

    def _lone(self, workload: str, system: str) -> RunData:
        load = {"requests": _LONE_REQUESTS, "concurrency": 1}
        document = self._model.document(system, workload, load) | {"power": self._model.power(system)}
        return self._model.run(document, Fcfs())

    def end_s(self, workload: str, system: str, size: int, threads: bool = False) -> float:
        return float(self.batch(workload, system, size, threads).summary["makespan_s"])

    def tool_s(self, workload: str, system: str, size: int | None = None) -> float:
        """The mean time in the tool, in a batch or else alone."""
        result = self.lone(workload, system) if size is None else self.batch(workload, system, size, False)
        return fmean(span.end_s - span.start_s for span in tool_spans(result))

    def lone_s(self, workload: str, system: str) -> float:
        return float(self.lone(workload, system).summary["latency_s"]["total"]["mean"])

    def gain_ratio(self, workload: str, system: str, size: int) -> float:
        return 2 * self.end_s(workload, system, size // 2) / self.end_s(workload, system, size)

    def tokens_a_second(self, system: str, size: int) -> float:
        return size * sum(given.TABLE_REQUEST) / self.end_s("llm", system, size)

    def energy_share(self, workload: str) -> float:
        return float(self.lone(workload, "sys2").summary["energy"]["cpu_share_of_dynamic"])

    def value(self, key: str) -> float:
        """Ours, for the key of a calibration row."""
        kind, workload, system = key.split("/")
        size = given.BATCHES[system]
        match kind:
            case "tool-share" | "llm-share":
                share = self.tool_s(workload, system) / self.lone_s(workload, system)
                return share if kind == "tool-share" else 1 - share
            case "tool-s":
                return self.tool_s(workload, system)
            case "lone-s":
                return self.lone_s(workload, system)
            case "growth":
                return self.tool_s(workload, system, size) / self.tool_s(workload, system, size // 2)
            case "knee":
                # How many searches' worth of work a full machine does at once, with no core oversubscribed.
                return size // 2 * self.tool_s(workload, system) / self.tool_s(workload, system, size // 2)
            case "r64" | "r128":
                return self.gain_ratio(workload, system, int(kind[1:]))
            case "end-s":
                return self.end_s(workload, system, size)
            case "tool-stage-s" | "llm-stage-s":
                _, tools_s, end_s = stages_s(self.batch(workload, system, size, False), 0, size)
                return tools_s if kind == "tool-stage-s" else end_s - tools_s
            case "energy":
                both = ("chem-heavy", "chem-medium") if workload == "chem" else (workload,)
                return fmean(map(self.energy_share, both))
            case "idle-w":
                run = self.lone("web", system).summary
                idle_j = run["energy_j"][workload] - run["energy"]["dynamic_j"][workload]
                return float(idle_j / run["makespan_s"])
            case "threads":
                return self.end_s(workload, system, size, True) / self.end_s(workload, system, size)
        return self.tokens_a_second(system, int(kind.removeprefix("tokens")))

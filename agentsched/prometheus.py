"""A `Runtime`'s live statistics for Prometheus. It needs the `service` extra."""

from collections.abc import Iterator, Mapping
from typing import Any

from prometheus_client import registry
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric

from agentsched.api.service import Runtime
from agentsched.formats.secrets import in_environment

_GAUGES = {
    "waiting": "Requests that wait for admission",
    "in_service": "Requests that have been admitted and have not ended",
    "cores": "Cores that tool calls may use now",
    "tenants": "Runtimes that share these CPUs, this one included",
    "tool_threads": "Threads of the tool calls that are running",
    "workers": "Warm workers",
    "cpu_clock": "The cap that DVFS has set, as a share of the full clock",
}
_STAGE_COUNTERS = {
    "calls": ("stage_calls", "Calls that have ended"),
    "queued_s": ("stage_queued_seconds", "Time that they waited to start"),
    "running_s": ("stage_running_seconds", "Time that they ran"),
    "cpu_s": ("stage_cpu_seconds", "CPU time that they are known to have used"),
}


class Collector(registry.Collector):
    """`prometheus_client.REGISTRY.register(Collector(runtime))`, before or after the runtime opens."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime

    def collect(self) -> Iterator[Metric]:
        stats = self._runtime.stats()
        for key, meaning in _GAUGES.items():
            yield GaugeMetricFamily(f"agentsched_{key}", meaning, value=stats[key])

        ended = CounterMetricFamily(
            "agentsched_requests", "Requests that have ended", labels=["class", "status"]
        )
        latency = HistogramMetricFamily(
            "agentsched_request_seconds", "From arrival to completion", labels=["class"]
        )
        for name, entry in _by_label(stats["classes"]).items():
            for status, count in entry["counts"].items():
                ended.add_metric([name, status], count)
            latency.add_metric(
                [name], list(entry["histogram"]["at_most"].items()), entry["histogram"]["sum_s"]
            )
        yield from (ended, latency)

        marked = CounterMetricFamily(
            "agentsched_marked_requests", "Requests that have ended with a mark", labels=["mark"]
        )
        for mark, count in _by_label(stats["marks"]).items():
            marked.add_metric([mark], count)
        yield marked

        stages = _by_label(stats["stages"])
        for key, (metric, meaning) in _STAGE_COUNTERS.items():
            counter = CounterMetricFamily(f"agentsched_{metric}", meaning, labels=["stage"])
            for name, stage in stages.items():
                counter.add_metric([name], stage[key])
            yield counter


def _by_label(named: Mapping[str, Any]) -> dict[str, Any]:
    """Prometheus refuses a whole scrape for one label that is not UTF-8, or for one series given twice."""
    known = in_environment()
    labelled: dict[str, Any] = {}
    for name, value in named.items():
        label = known.hide(str(name)).encode(errors="backslashreplace").decode()
        while label in labelled:
            label += "'"
        labelled[label] = value
    return labelled

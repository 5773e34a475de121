"""A `Runtime`'s live statistics, for a Prometheus registry of the caller's."""

from collections.abc import Iterator

from prometheus_client import registry
from prometheus_client.core import Metric

from agentsched.api.service import Runtime
from agentsched.runtime.exposition import metric_families


class Collector(registry.Collector):
    """`prometheus_client.REGISTRY.register(Collector(runtime))`, before or after the runtime opens."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime

    def collect(self) -> Iterator[Metric]:
        return metric_families(self._runtime.stats())

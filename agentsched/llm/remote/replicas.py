"""Which replica takes the next call. It has no clock: callers pass the time."""

from collections.abc import Sequence
from dataclasses import dataclass

from agentsched.llm.remote.connection import Connection
from agentsched.llm.remote.endpoint import Endpoint
from agentsched.llm.remote.gauges import ServerLoad

REST_S = 2.0
"""How long a replica that failed is left alone, unless it names a time itself."""


@dataclass(eq=False)
class Replica:
    """`resting_until_s` is set from a failure until a later call succeeds. `trials` are those later calls."""

    endpoint: Endpoint
    connection: Connection
    checked: bool = False
    has_gauges: bool = True
    outstanding: int = 0
    trials: int = 0
    calls: int = 0
    resting_until_s: float | None = None
    load: ServerLoad | None = None
    peak: ServerLoad | None = None

    @property
    def healthy(self) -> bool:
        return self.resting_until_s is None


def choose(replicas: Sequence[Replica], now_s: float) -> Replica:
    """The fewest outstanding calls, then the fewest calls so far. One that has rested gets a single trial."""
    ready = [
        replica
        for replica in replicas
        if replica.resting_until_s is None or (replica.resting_until_s <= now_s and not replica.trials)
    ]
    if ready:
        return min(ready, key=lambda replica: (replica.outstanding, replica.calls))
    return min(replicas, key=lambda replica: (replica.trials, replica.resting_until_s))

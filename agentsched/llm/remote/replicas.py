"""Which replica takes the next call. It has no clock: callers pass the time."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from agentsched.core.kv_history import KvHistory, returns
from agentsched.core.policy import N_MAX
from agentsched.llm.remote.connection import Connection
from agentsched.llm.remote.endpoint import Endpoint
from agentsched.llm.remote.gauges import ServerLoad

REST_S = 2.0
"""How long a failed replica gets no calls, unless it sends a Retry-After."""
STRIKES = 3
"""A replica is paused after this many requests fail there in a row.

A single 500 may be the request's fault.
"""


@dataclass(eq=False)
class ServerReplica:
    """`resting_until_s` is set from a failure until a later call succeeds. `trials` are those later calls.

    `failed` holds the ids of the requests that have failed here since a call last succeeded.
    """

    endpoint: Endpoint
    connection: Connection
    checked: bool = False
    models: Sequence[str] = ()
    failed: set[int | None] = field(default_factory=set)
    outstanding: int = 0
    trials: int = 0
    calls: int = 0
    resting_until_s: float | None = None
    load: ServerLoad | None = None
    peak: ServerLoad | None = None

    @property
    def healthy(self) -> bool:
        return self.resting_until_s is None

    @property
    def fullness(self) -> float:
        """The share of its KV cache or of a GPU-sized batch in use.

        If it reports only a queue, any queue is full.
        """
        load = self.load or ServerLoad()
        return max(
            self.outstanding / N_MAX, float(bool(load.waiting)) if load.kv_usage is None else load.kv_usage
        )


def choose(
    replicas: Sequence[ServerReplica], now_s: float, kv_history: KvHistory | None = None
) -> ServerReplica:
    """A sticky request returns to its last replica, unless that has failed or is overloaded."""
    request = kv_history.id if kv_history else None
    if any(replica.healthy and request not in replica.failed for replica in replicas):
        replicas = [replica for replica in replicas if not (replica.healthy and request in replica.failed)]
    other = _least_busy(replicas, now_s)
    if kv_history is None or not kv_history.sticky:
        return other
    home = next((replica for replica in replicas if replica is kv_history.replica and replica.healthy), None)
    kv_history.replica = chosen = home if home and returns(home.fullness, other.fullness) else other
    return chosen


def _least_busy(replicas: Sequence[ServerReplica], now_s: float) -> ServerReplica:
    """The replica with the fewest outstanding calls, then the fewest so far.

    After a pause it gets one call.
    """
    ready = [
        replica
        for replica in replicas
        if replica.resting_until_s is None or (replica.resting_until_s <= now_s and not replica.trials)
    ]
    if ready:
        return min(ready, key=lambda replica: (replica.outstanding, replica.calls))
    return min(replicas, key=lambda replica: (replica.trials, replica.resting_until_s))

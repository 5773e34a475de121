"""Simulated tool calls that run as one."""

from collections.abc import Sequence

from agentsched.core.work import Call, Request
from agentsched.scenario.demand import ToolDemand


def batchable_call(id: int, request: Request, demand: ToolDemand) -> Call:
    """Steps that differ in more than their times stand for different tools, whatever their names."""
    assert demand.batch is not None
    key = demand._replace(cpu_s=0.0, wait_s=0.0)
    return Call(id, request, "tool", demand.name, demand.threads, None, demand.batch.max_size, key)


def as_one(demands: Sequence[ToolDemand]) -> ToolDemand:
    """A batch costs its longest call plus a share of each other call, in CPU time and in waiting."""
    batch = demands[0].batch
    assert batch is not None

    def joined(times_s: list[float]) -> float:
        return max(times_s) + batch.further * (sum(times_s) - max(times_s))

    return demands[0]._replace(
        cpu_s=joined([demand.cpu_s for demand in demands]),
        wait_s=joined([demand.wait_s for demand in demands]),
    )

"""What coalesced calls would cost alone. Each one's span has only its share of the batch, which is less."""

import statistics
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from agentsched.metrics.records import Span
from agentsched.scenario.demand import DEAREST_FURTHER, BatchCost


class BatchSample(NamedTuple):
    """A completed call, and the CPU time and waiting of the whole batch that it ran in, even of one."""

    tool: str
    together: int
    seconds: float


def batch_costs(calls: Iterable[BatchSample]) -> dict[str, BatchCost]:
    """For each tool that ran in batches, the straight line from its smallest ones through the rest.

    With only one size to go by, the line is flat: a lone call is taken to cost as much as the batch, which
    is the most that it can.
    """
    by_tool = defaultdict(list)
    for call in calls:
        by_tool[call.tool].append(call)
    return {tool: _line(own) for tool, own in by_tool.items() if any(call.together > 1 for call in own)}


def _line(calls: Sequence[BatchSample]) -> BatchCost:
    least, most = min(call.together for call in calls), max(call.together for call in calls)
    base_s = statistics.fmean(call.seconds for call in calls if call.together == least)
    if least == most or base_s <= 0:
        return BatchCost(most, 0.0)
    # A batch of n calls appears n times.
    more_s = sum((call.seconds - base_s) / call.together for call in calls)
    further_s = max(0.0, more_s / sum(1 - least / call.together for call in calls))
    alone_s = max(base_s - further_s * (least - 1), base_s / least)
    return BatchCost(most, min(DEAREST_FURTHER, further_s / alone_s))


def without_failed_batches(spans: Sequence[Span]) -> list[Span]:
    """The calls of a batch that failed ran again. The request asked for only one of the two."""
    failed = {span.id: span for span in spans if span.together > 1 and span.status == "failed"}
    return without_first_tries(spans, failed)


def without_first_tries(spans: Sequence[Span], failed: Mapping[int, Span]) -> list[Span]:
    """Whatever followed one of the `failed` takes its place."""

    def as_first_try(span: Span) -> Span:
        for id in span.after:
            if id in failed:
                return span._replace(after=failed[id].after, ready_s=failed[id].ready_s)
        return span

    return [as_first_try(span) for span in spans if span.id not in failed]

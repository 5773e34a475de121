"""Statistics of a service that never ends, in memory that does not grow."""

from bisect import bisect_left
from collections import Counter, defaultdict, deque
from itertools import accumulate
from typing import Any

from agentsched.core.work import STATUSES, bounded_name
from agentsched.metrics.records import RequestRecord, Span
from agentsched.metrics.summary import stats

BUCKETS_S = (0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 25.0, 50.0, 100.0, 250.0, 500.0)
RECENT = 1000


class _Class:
    def __init__(self) -> None:
        self.counts = dict.fromkeys(STATUSES, 0)
        self.buckets = [0] * (len(BUCKETS_S) + 1)
        self.sum_s = 0.0
        self.recent_s: deque[tuple[float, float]] = deque(maxlen=RECENT)

    def snapshot(self) -> dict[str, Any]:
        recent_s = self.recent_s.copy()
        return {
            "counts": dict(self.counts),
            "latency_s": {
                "total": stats(wait_s + service_s for wait_s, service_s in recent_s),
                "wait": stats(wait_s for wait_s, _ in recent_s),
                "service": stats(service_s for _, service_s in recent_s),
            },
            "histogram": {
                "sum_s": self.sum_s,
                "at_most": dict(
                    zip([*map(str, BUCKETS_S), "+Inf"], accumulate(self.buckets[:]), strict=True)
                ),
            },
        }


class Live:
    """A sink. `snapshot` only copies, so another thread may call it."""

    def __init__(self) -> None:
        self._classes: defaultdict[str, _Class] = defaultdict(_Class)
        self._marks: Counter[str] = Counter()
        self._stages: defaultdict[str, dict[str, float]] = defaultdict(
            lambda: {"calls": 0, "queued_s": 0.0, "running_s": 0.0, "cpu_s": 0.0}
        )

    def add_request(self, record: RequestRecord) -> None:
        entry = self._classes[bounded_name(record.name, self._classes)]
        entry.counts[record.status] += 1
        self._marks.update(record.marks)
        if record.status == "completed" and record.admitted_s is not None:
            total_s = record.finished_s - record.arrival_s
            entry.buckets[bisect_left(BUCKETS_S, total_s)] += 1
            entry.sum_s += total_s
            entry.recent_s.append(
                (record.admitted_s - record.arrival_s, record.finished_s - record.admitted_s)
            )

    def add_span(self, span: Span) -> None:
        stage = self._stages[bounded_name(span.name if span.kind == "tool" else span.kind, self._stages)]
        stage["calls"] += 1
        stage["queued_s"] += span.start_s - span.ready_s
        stage["running_s"] += span.end_s - span.start_s
        stage["cpu_s"] += span.cpu_s or 0.0

    def snapshot(self) -> dict[str, Any]:
        return {
            "classes": {name: entry.snapshot() for name, entry in dict(self._classes).items()},
            "marks": dict(self._marks),
            "stages": {name: dict(stage) for name, stage in dict(self._stages).items()},
        }

"""Records as a trace in Chromium's Trace Event Format, which Perfetto opens.

Each policy is a process. Slices on one track must nest, so a request takes a free track for as long as it is
in service, with its calls beneath it. A call that overlaps another of the same request takes a further track.
"""

import heapq
import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, TextIO

import numpy as np

from agentsched.analysis.report import usage
from agentsched.analysis.report.folder import ReportedFolder, ReportedRun
from agentsched.analysis.text_table import printable
from agentsched.formats.plain import plain
from agentsched.metrics.records import RequestRecord, Span

FORMAT = 1
_SAMPLES = 2000
_TRACKS = 1_000_000
"""Thread ids are unique over the whole trace, so each process has this many to itself."""
_IN_SLICE = ("kind", "name", "ready_s", "start_s", "end_s")

Event = dict[str, Any]


class _ParentSlice(NamedTuple):
    """A slice, with calls beneath it that do not overlap."""

    start_us: int
    end_us: int
    name: str
    args: dict[str, Any]
    spans: list[Span]


def write(folder: ReportedFolder, most_requests: int, file: TextIO) -> None:
    about = {"environment": plain(folder.environment), "format": FORMAT, "generator": "agentsched"}
    file.write('{"traceEvents": [')
    events = (
        event for pid, case in enumerate(folder.cases, 1) for event in _events(pid, case, most_requests)
    )
    for number, event in enumerate(events):
        file.write(("," if number else "") + "\n" + json.dumps(event, separators=(",", ":")))
    file.write(f'\n], "otherData": {json.dumps(about)}}}\n')


def _events(pid: int, case: ReportedRun, most_requests: int) -> Iterator[Event]:
    def describe(what: str, tid: int, **args: Any) -> Event:
        return {"ph": "M", "name": what, "pid": pid, "tid": tid, "args": args}

    words = [case.summary["basis"], "interrupted" * case.interrupted]
    suffix = f" ({', '.join(filter(None, words))})" if any(words) else ""
    yield describe("process_name", pid, name=printable(case.name + suffix))
    yield describe("process_sort_index", pid, sort_index=pid)
    yield from _counters(pid, case)

    free: list[int] = []
    taken: list[tuple[int, int]] = []
    for strand in sorted(_strands(case, most_requests), key=lambda strand: strand.start_us):
        while taken and taken[0][0] < strand.start_us:
            heapq.heappush(free, heapq.heappop(taken)[1])
        if not free:
            free.append(tid := pid * _TRACKS + len(taken))
            yield describe("thread_name", tid, name="requests")
            yield describe("thread_sort_index", tid, sort_index=len(taken))
        tid = heapq.heappop(free)
        heapq.heappush(taken, (strand.end_us, tid))
        where = {"ph": "X", "pid": pid, "tid": tid}
        yield where | _slice("request", strand.name, strand.start_us, strand.end_us, strand.args)
        for span in strand.spans:
            yield from (where | part for part in _call(span))


def _strands(case: ReportedRun, most_requests: int) -> Iterator[_ParentSlice]:
    requests = case.recording.first_requests()[:most_requests]
    spans: defaultdict[int, list[Span]] = defaultdict(list)
    for span in sorted(case.recording.first_spans, key=_marks_us):
        if len(requests) < most_requests or span.request <= requests[-1].id:
            spans[span.request].append(span)
    for record in requests:
        admitted_s = record.finished_s if record.admitted_s is None else record.admitted_s
        start_us, end_us = _us(admitted_s), _us(max(admitted_s, record.finished_s))
        own, others = list[Span](), list[Span]()
        for span in spans.pop(record.id, ()):
            marks_us = _marks_us(span)
            fits = (_marks_us(own[-1])[-1] if own else start_us) <= marks_us[0] and marks_us[-1] <= end_us
            (own if fits else others).append(span)
        name = printable(record.name) + ("" if record.status == "completed" else f" ({record.status})")
        yield _ParentSlice(start_us, end_us, name, _request_args(record, admitted_s), own)
        yield from _loose(f"{printable(record.name)} (in parallel)", others)
    for rest in spans.values():
        yield from _loose("unfinished request", rest)


def _loose(name: str, spans: Sequence[Span]) -> Iterator[_ParentSlice]:
    """Pack the calls that do not nest under their request into as few tracks as possible."""
    chains: list[list[Span]] = []
    ends_us: list[tuple[int, int]] = []
    for span in spans:
        ready_us, _, end_us = _marks_us(span)
        if ends_us and ends_us[0][0] <= ready_us:
            index = heapq.heappop(ends_us)[1]
        else:
            index = len(chains)
            chains.append([])
        chains[index].append(span)
        heapq.heappush(ends_us, (end_us, index))
    for chain in chains:
        yield _ParentSlice(
            _marks_us(chain[0])[0], _marks_us(chain[-1])[-1], name, {"request": chain[0].request}, chain
        )


def _request_args(record: RequestRecord, admitted_s: float) -> dict[str, Any]:
    return {
        "request": record.id,
        "status": record.status,
        "arrival_s": record.arrival_s,
        "wait_s": admitted_s - record.arrival_s,
        "latency_s": record.finished_s - record.arrival_s,
        "input": record.input,
        "output": record.output,
        "error": record.error,
        "marks": ", ".join(record.marks) or None,
    }


def _call(span: Span) -> Iterator[Event]:
    ready_us, start_us, end_us = _marks_us(span)
    name = printable(span.name if span.kind == "tool" or span.name != "llm" else span.kind)
    if start_us > ready_us:
        yield _slice("queued", f"queued for {name}", ready_us, start_us, {"request": span.request})
    args = {key: value for key, value in span._asdict().items() if key not in _IN_SLICE}
    yield _slice(span.kind, name, start_us, end_us, args)


def _slice(category: str, name: str, start_us: int, end_us: int, args: dict[str, Any]) -> Event:
    known = {key: value for key, value in args.items() if value is not None}
    return {"cat": category, "name": name, "ts": start_us, "dur": end_us - start_us, "args": known}


def _counters(pid: int, case: ReportedRun) -> Iterator[Event]:
    """Counter tracks for the whole run, even where the slices are cut off early."""
    if (extent_s := usage.extent_s(case.recording)) is None:
        return
    edges_us = np.unique(np.linspace(_us(extent_s[0]), _us(extent_s[1]) + 1, _SAMPLES + 1).round())
    if len(edges_us) < 2:
        return
    for name, level in usage.levels(case.recording, edges_us / 1e6).items():
        values = np.append(level, 0.0)
        for index in np.flatnonzero(np.diff(values, prepend=0.0)):
            args = {"mean": float(values[index])}
            yield {"ph": "C", "name": name, "pid": pid, "tid": pid, "ts": int(edges_us[index]), "args": args}


def _marks_us(span: Span) -> tuple[int, int, int]:
    start_us = _us(max(span.ready_s, span.start_s))
    return _us(span.ready_s), start_us, max(start_us, _us(span.end_s))


def _us(seconds: float) -> int:
    """Whole microseconds, so that rounding cannot make neighbours overlap."""
    return round(seconds * 1e6)

"""Against the rules of the Trace Event Format. Perfetto's Python package has to download its parser."""

import json
from collections import defaultdict

import pytest

from agentsched.cli.main import main
from agentsched.metrics.records import RequestRecord, Span


def slices(path):
    """Checks every event, and that the slices of each track nest."""
    events = json.loads(path.read_text(), parse_constant=pytest.fail)["traceEvents"]
    stacks, owners = defaultdict(list), {}
    for event in events:
        assert event["ph"] in ("M", "X", "C") and isinstance(event["name"], str)
        assert owners.setdefault(event["tid"], event["pid"]) == event["pid"]
        if event["ph"] == "C":
            assert [type(value) for value in event["args"].values()] == [float]
        if event["ph"] == "X":
            assert type(event["ts"]) is type(event["dur"]) is int and event["dur"] >= 0
            stack, end = stacks[event["tid"]], event["ts"] + event["dur"]
            while stack and stack[-1][1] <= event["ts"]:
                stack.pop()
            assert not stack or (stack[-1][0] <= event["ts"] and end <= stack[-1][1])
            stack.append((event["ts"], end))
    return [event for event in events if event["ph"] == "X"]


def test_every_span_is_a_slice_at_its_own_time(simulated):
    found = slices(simulated / "trace.json")
    for pid, policy in enumerate(("fcfs", "auto"), 1):
        spans = map(json.loads, (simulated / policy / "spans.jsonl").read_text().splitlines())
        expected = {s["id"]: (round(s["start_s"] * 1e6), round(s["end_s"] * 1e6)) for s in spans}
        calls = (event for event in found if event["pid"] == pid and "id" in event["args"])
        assert {e["args"]["id"]: (e["ts"], e["ts"] + e["dur"]) for e in calls} == expected


def test_calls_that_overlap_outlast_or_lack_their_request_are_kept(store):
    path = store(
        [
            RequestRecord(0, "a", "cpu", "cancelled", 0.0, 0.0, 2.0),
            RequestRecord(1, "a", "cpu", "rejected", 0.5, None, 0.5),
            Span(1, 0, (), "tool", "first", "completed", 0.0, 0.2, 1.0),
            Span(2, 0, (), "tool", "overlapping", "completed", 0.5, 0.5, 1.5),
            Span(3, 0, (), "tool", "outlasting", "cancelled", 1.8, 1.8, 3.0),
            Span(4, 2, (), "tool", "orphan", "completed", 0.7, 0.7, 0.9),
        ]
    )
    assert main(["report", str(path)]) == 0
    assert {event["name"] for event in slices(path / "trace.json")} == {
        *("a (cancelled)", "a (rejected)", "a (in parallel)", "unfinished request"),
        *("queued for first", "first", "overlapping", "outlasting", "orphan"),
    }


def test_a_long_run_is_cut_to_its_first_requests_and_says_so(simulated, tmp_path, capsys):
    out = tmp_path / "short.html"
    assert main(["report", str(simulated / "auto"), "--trace-requests", "5", "--out", str(out)]) == 0
    assert "the first 5 requests" in capsys.readouterr().out
    found = slices(tmp_path / "short.trace.json")
    assert {(event["pid"], event["args"]["request"]) for event in found} == {(1, id) for id in range(5)}

import pytest

from agentsched.metrics.records import RequestRecord, Span
from agentsched.metrics.summary import Tally, stats


def test_percentiles_are_by_nearest_rank():
    assert stats([10, 10, 20, 20]) == {"mean": 15, "p50": 10, "p90": 20, "p99": 20}
    assert stats(range(1, 101)) == {"mean": 50.5, "p50": 50, "p90": 90, "p99": 99}


def test_a_worked_summary():
    tally = Tally()
    tally.add_request(RequestRecord(0, "rag", "cpu", "completed", 0.0, 1.0, 8.0))
    tally.add_request(RequestRecord(1, "chat", "gpu", "failed", 2.0, 2.0, 10.0))
    tally.add_span(Span(0, 0, (), "tool", "search", "completed", 1.0, 1.0, 3.0, cpu_s=2.0))
    tally.add_span(Span(1, 0, (0,), "prefill", "llm", "completed", 3.0, 3.5, 4.0))
    tally.add_span(Span(2, 0, (1,), "decode", "llm", "completed", 4.0, 4.0, 8.0, output_tokens=9))
    summary = tally.summary("fcfs", "measured", cores=2, gpu_busy_s=5.0)

    assert summary["counts"] == {"offered": 2, "completed": 1, "failed": 1, "rejected": 0, "cancelled": 0}
    assert (summary["makespan_s"], summary["throughput_rps"]) == (10.0, 0.1)
    assert {part: s["mean"] for part, s in summary["latency_s"].items()} == {
        "total": 8,
        "wait": 1,
        "service": 7,
    }
    assert (summary["llm"]["ttft_s"]["mean"], summary["llm"]["tpot_s"]["mean"]) == (1.0, 0.5)
    assert summary["utilization"] == {"cpu": 0.1, "gpu": 0.5}
    assert summary["classes"]["chat"]["latency_s"]["total"]["p50"] is None
    assert summary["bottleneck"] == {"resource": "llm", "share": pytest.approx(5 / 7)}


def test_a_stage_tells_how_much_its_calls_vary():
    tally = Tally()
    for cpu_s in (1.0, 3.0):
        tally.add_span(Span(0, 0, (), "tool", "search", "completed", 0.0, 0.0, 4.0, cpu_s=cpu_s))
    assert tally.summary("fcfs", "measured", 2, None)["stages"][0]["cpu_cv"] == 0.5


def test_what_is_unavailable_is_null():
    summary = Tally().summary("fcfs", "measured", cores=2, gpu_busy_s=None)
    assert summary["makespan_s"] is summary["throughput_rps"] is summary["bottleneck"] is None
    assert summary["utilization"] == summary["energy_j"] == {"cpu": None, "gpu": None}

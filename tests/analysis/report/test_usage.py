import numpy as np
import pytest

from agentsched.analysis.report import folder, usage
from agentsched.metrics.records import RequestRecord, Span


def recording(path, policy="fcfs"):
    return folder.read(path, [policy], keep=10, text=True).cases[0].recording


RECORDS = [
    RequestRecord(7, "a", "cpu", "completed", 0.0, 1.0, 12.0),
    Span(1, 7, (), "tool", "two threads", "completed", 1.0, 2.0, 6.0, 2, 4.0, 1.0),
    # From 4 to 6 it overlaps the tool, so each is given half of that time.
    Span(2, 7, (), "llm", "llm", "completed", 4.0, 4.0, 10.0, first_token_s=7.0),
    Span(3, 7, (), "tool", "abandoned", "cancelled", 11.0, 11.0, 20.0),
    RequestRecord(8, "b", "cpu", "failed", 0.0, 0.0, 3.0),
    Span(4, 8, (), "tool", "broken", "failed", 0.0, 0.0, 3.0, 1, 3.0),
]


def test_time_is_split_as_worked_out_by_hand(store):
    assert usage.time_spent_s(recording(store(RECORDS))) == pytest.approx(
        {
            "waiting for admission": 1,
            "tool queued": 1,
            "tool kept off a core": 0.75,
            "tool computing": 1.5,
            "tool waiting (I/O, locks)": 0.75 + 1,
            "LLM queued": 0,
            "LLM prefill": 2,
            "LLM decode": 3,
            "between calls": 1,
        }
    )


def test_a_guessed_call_counts_only_while_the_request_waits_for_it(store):
    records = [
        RequestRecord(0, "a", "cpu", "completed", 0.0, 0.0, 5.0),
        Span(1, 0, (), "decode", "llm", "completed", 0.0, 0.0, 4.0),
        Span(2, 0, (), "tool", "t", "completed", 1.0, 1.0, 5.0, 1, 4.0, guess="adopted", asked_s=4.0),
        Span(3, 0, (), "tool", "t", "completed", 1.0, 1.0, 3.0, 1, 2.0, guess="wasted"),
    ]
    spent_s = usage.time_spent_s(recording(store(records)))
    assert {key: part_s for key, part_s in spent_s.items() if part_s} == {
        "LLM decode": 4,
        "tool computing": 1,
    }


def test_a_class_with_no_completed_request_has_no_split(store):
    assert usage.time_spent_s(recording(store(RECORDS)), "b") is None


def test_levels_are_means_over_each_step(store):
    levels = usage.levels(recording(store(RECORDS)), np.array([0.0, 4.0, 8.0, 20.0]))
    assert levels["cores busy"] == pytest.approx([(3 + 2) / 4, 2 / 4, 0])
    assert levels["tool calls queued"] == pytest.approx([1 / 4, 0, 0])
    assert levels["LLM calls running"] == pytest.approx([0, 1, 2 / 12], abs=1e-4)
    assert levels["requests in service"] == pytest.approx([6 / 4, 1, 4 / 12], abs=1e-4)


def test_the_charts_figures_agree_with_the_summary(simulated):
    for case in folder.read(simulated, None, keep=10, text=True).cases:
        for name, part in {None: case.summary, **case.summary["classes"]}.items():
            spent_s = usage.time_spent_s(case.recording, name)
            assert sum(spent_s.values()) == pytest.approx(part["latency_s"]["total"]["mean"])
            assert spent_s["between calls"] == pytest.approx(0, abs=1e-9)
        cores = usage.levels(case.recording, np.linspace(*usage.extent_s(case.recording), 50))["cores busy"]
        assert cores.mean() / 4 == pytest.approx(case.summary["utilization"]["cpu"], rel=1e-3)

from agentsched.analysis import answers, comparison
from agentsched.core.records import RequestRecord, Span
from agentsched.core.summary import Tally


def run(policy, *latencies_s):
    tally = Tally()
    for id, latency_s in enumerate(latencies_s):
        tally.add_request(RequestRecord(id, "rag", "cpu", "completed", 0.0, 0.0, latency_s))
        tally.add_span(Span(id, id, (), "tool", "search", "completed", 0.0, 0.0, latency_s))
    return tally.summary(policy, "measured", 2, None) | {"notes": []}


def test_a_loss_is_printed_as_plainly_as_a_gain():
    text = comparison.render([run("fcfs", 4.0, 4.0), run("comb", 2.0, 6.0)], {"cores": 2})
    assert "comb against fcfs: mean the same, P50 2.00x lower, P90 1.50x higher." in text
    assert "Bottleneck: the tools, above all search" in text


def test_a_users_text_cannot_drive_the_terminal():
    record = RequestRecord(
        0, "x", "cpu", "completed", 0.0, 0.0, 1.0, "\x1b[2Jhi\nthere", {"answer": "\x07[b]"}
    )
    assert answers.samples([record]) == "Q: ?[2Jhi there\nA: ?[b]"

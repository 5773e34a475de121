from agentsched.analysis import answers, comparison
from agentsched.metrics.records import RequestRecord, Span
from agentsched.metrics.summary import Tally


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


def test_each_class_shows_its_p99():
    tally = Tally()
    for id in range(100):
        tally.add_request(RequestRecord(id, "short", "cpu", "completed", 0.0, 0.0, 1.0))
        tally.add_request(RequestRecord(100 + id, "long", "cpu", "completed", 0.0, 0.0, id + 1.0))
    text = comparison.render([tally.summary("auto", "measured", 2, None) | {"notes": []}], {"cores": 2})
    header, _, long, short = (line.split() for line in text.partition("By class\n")[2].splitlines()[:4])
    assert (long[header.index("P99")], short[header.index("P99")]) == ("99.00", "1.00")


def test_what_a_policy_learned_is_explained():
    limits = [{"tools": {"search": 2}, "llm": None}, {"tools": {"search": 5, "fetch\x07": 8}, "llm": 16}]
    learned = {"limits": limits, "held_s": {"kv": 0.5, "cores": 31.0, "llm": 0.0}, "bottleneck": "cores"}
    text = comparison.render([run("fcfs", 4.0), run("auto", 2.0) | {"learned": learned}], {"cores": 2})
    assert "Calls at once that auto allowed: search 2 to 5, fetch? 8, LLM 16." in text
    assert "auto held calls back for the cores (31 s), the KV cache (0.50 s)." in text
    assert "fcfs held" not in text

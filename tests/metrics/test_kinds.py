from agentsched.metrics.kinds import KindLearner
from agentsched.metrics.records import RequestRecord, Span


def serve(history, cpu_s, llm_s, name="a", status="completed"):
    """The kind that the request was given."""
    kind = history.begin(0, name, "cpu")
    history.add_span(Span(0, 0, (), "tool", "t", "completed", 0.0, 0.0, 50.0, cpu_s=cpu_s))
    history.add_span(Span(1, 0, (), "llm", "llm", "completed", 0.0, 50.0, 50.0 + llm_s))
    history.add_request(RequestRecord(0, name, kind, status, 0.0, 0.0, 1.0))
    return kind


def test_a_tool_that_only_waits_does_not_make_a_class_cpu_heavy():
    history = KindLearner()
    assert [serve(history, 0.01, 1.0) for _ in range(2)] == ["cpu", "gpu"]
    assert serve(history, 0.01, 1.0, name="other") == "cpu"


def test_a_class_changes_kind_only_beyond_the_far_threshold():
    history = KindLearner()
    serve(history, 0.0, 1.0)
    assert {serve(history, 0.1, 0.9) for _ in range(50)} == {"gpu"}
    assert [serve(history, 0.5, 0.5) for _ in range(4)] == ["gpu", "gpu", "cpu", "cpu"]
    assert {serve(history, 0.1, 0.9) for _ in range(50)} == {"cpu"}


def test_failures_teach_nothing():
    history = KindLearner()
    assert {serve(history, 0.0, 1.0, status="failed") for _ in range(3)} == {"cpu"}

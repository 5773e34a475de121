from agentsched.analysis.report.conclusion import sentences
from agentsched.metrics.records import RequestRecord
from agentsched.metrics.summary import Tally


def run(policy, latencies_s, lost=0, **extra):
    """The first request is of the class "first"."""
    tally = Tally()
    for id, latency_s in enumerate([*latencies_s, *[None] * lost]):
        status = "rejected" if latency_s is None else "completed"
        tally.add_request(RequestRecord(id, "rest" if id else "first", "cpu", status, 0, 0, latency_s or 0))
    return tally.summary(policy, "measured", 2, None) | extra


def test_it_names_the_best_at_p90_and_what_that_one_loses():
    lines = sentences([run("fcfs", [1, 1, 1, 8]), run("comb", [3, 3, 3, 4])], {})
    assert lines[:4] == [
        "comb has the lowest P90 latency: 4.00 s, against 8.00 s under fcfs (2.00x).",
        "The median is lowest under fcfs: 1.00 s, against 3.00 s under comb.",
        "The mean is lowest under fcfs: 2.75 s, against 3.25 s under comb.",
        "The class first does better under fcfs: a P90 of 1.00 s, against 3.00 s under comb.",
    ]


def test_a_near_tie_has_no_winner():
    headline = sentences([run("fcfs", [1.01]), run("mas", [3]), run("auto", [1])], {})[0]
    assert headline.startswith("auto and fcfs tie for the lowest P90")
    assert "3.00 s under mas" in headline


def test_a_policy_cannot_win_by_losing_requests_or_while_overloaded():
    lines = sentences(
        [run("mas", [1], lost=1), run("comb", [2, 2], overloaded=True), run("auto", [5, 5])], {}
    )
    assert lines[0].startswith("auto served the load best: 2 of 2")
    assert "Of 2 requests under mas, 1 was rejected. Only completed requests are in a latency." in lines
    assert any("overloaded under comb" in line for line in lines)


def test_a_policy_that_has_fewer_requests_left_after_a_warm_up_has_lost_none():
    lines = sentences([run("fcfs", [5, 5, 5]), run("auto", [1, 1])], {})
    assert lines[0].startswith("auto has the lowest P90") and "Not ranked" not in " ".join(lines)


def test_several_seeds_outrank_the_first():
    def seeds(mean):
        interval = {"mean": mean, "low": mean - 1, "high": mean + 1}
        return {"count": 5, "latency_s": dict.fromkeys(("mean", "p50", "p90"), interval)}

    lines = sentences([run("fcfs", [1], seeds=seeds(4)), run("auto", [9], seeds=seeds(3))], {})
    assert lines[0].startswith("auto has the lowest P90 latency: 3.00 s")
    assert lines[-1].endswith("overlaps that of fcfs.")


def test_a_request_that_a_timer_began_early_does_not_stop_it():
    assert sentences([run("fcfs", [-0.001])], {})[0].startswith("Under fcfs, 1 of 1")


def test_with_nothing_completed_it_says_so():
    assert sentences([run("fcfs", [], lost=2)], {})[0] == "No request completed."

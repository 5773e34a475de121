import pickle
import random

import pytest

from agentsched.metrics.digest import EXACT
from agentsched.metrics.records import RequestRecord
from agentsched.metrics.summary import Tally


def feed(tallies, count, name=lambda id: "x"):
    rng = random.Random(count)
    for id in range(count):
        wait_s = rng.choice([0.0, rng.expovariate(1)])
        times_s = id, id + wait_s, id + wait_s + rng.lognormvariate(0, 1)
        for tally in tallies:
            tally.add_request(RequestRecord(id, name(id), "cpu", "completed", *times_s, None, None, None))


def summary(tally):
    return tally.summary("auto", "measured", 2, None)


@pytest.mark.parametrize(("count", "error"), [(1, 1e-12), (EXACT, 1e-12), (30_000, 0.01)])
def test_an_endless_tally_is_exact_at_first_and_then_within_a_percent(count, error):
    feed(tallies := (Tally(), Tally(endless=True)), count)
    exact, endless = (summary(tally)["latency_s"] for tally in tallies)
    for part, figures in exact.items():
        assert endless[part] == pytest.approx(figures, rel=error)
        assert endless[part]["mean"] == pytest.approx(figures["mean"])


def test_it_grows_with_neither_requests_nor_names():
    feed([tally := Tally(endless=True)], 10_000)
    size = len(pickle.dumps(tally))
    feed([tally], 30_000)
    assert len(pickle.dumps(tally)) < 1.05 * size
    feed([tally], 1000, str)
    assert len(summary(tally)["classes"]) == 257 and summary(tally)["counts"]["completed"] == 41_000

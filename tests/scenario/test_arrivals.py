import itertools
import statistics

import pytest

from agentsched import InputError
from agentsched.config.shared_options import LoadOptions
from agentsched.scenario.arrivals import Load, mix


def test_poisson_gaps_are_exponential_and_follow_the_seed():
    times_s = Load(rate=4.0, seed=1).times_s(20_000)
    gaps_s = [later - earlier for earlier, later in itertools.pairwise(times_s)]
    assert statistics.mean(gaps_s) == pytest.approx(0.25, rel=0.03)
    assert statistics.stdev(gaps_s) == pytest.approx(0.25, rel=0.03)
    assert times_s == Load(rate=4.0, seed=1).times_s(20_000) != Load(rate=4.0, seed=2).times_s(20_000)


def test_a_batch_arrives_whole_and_a_closed_loop_starts_with_its_clients():
    assert Load().times_s(3) == [0, 0, 0]
    assert Load(concurrency=2).times_s(5) == [0, 0]
    assert Load(concurrency=9).times_s(2) == [0, 0]


@pytest.mark.parametrize(
    "bad", [{"rate": 0}, {"rate": float("nan")}, {"concurrency": 0}, {"rate": 1, "concurrency": 1}]
)
def test_bad_loads_are_refused(bad):
    with pytest.raises(InputError):
        LoadOptions.of(bad)


def test_a_mix_has_its_shares_exactly_in_a_shuffled_order():
    classes = mix([0.75, 0.25], 16, seed=0)
    assert sorted(classes) == [0] * 12 + [1] * 4 != classes
    assert sorted(mix([1, 1, 2], 5, seed=0)) == [0, 1, 2, 2, 2]

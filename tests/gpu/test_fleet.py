import pytest

from agentsched.core.errors import InputError
from agentsched.gpu.fleet import Fleet, Generation
from agentsched.gpu.profile import FittedRange, GpuProfile, StepTime
from agentsched.scenario.demand import LlmDemand

STEP = StepTime(base_s=1.0, per_prefill_s=0.01)


def serve(fleet, *demands, now_s=0.0):
    generations = [Generation(demand) for demand in demands]
    for generation in generations:
        fleet.add(now_s, generation)
    for _ in range(10):
        if (due_s := fleet.next_s()) is None:
            return generations
        fleet.advance(due_s)
    pytest.fail("too many wake-ups")


def test_calls_of_one_instant_share_the_first_step():
    first, second = serve(Fleet(GpuProfile("t", STEP)), LlmDemand(100, 3), LlmDemand(200, 0))
    assert (first.first_token_s, second.end_s, first.end_s) == pytest.approx((4, 4, 6))


def test_a_billion_tokens_take_a_few_wake_ups():
    (generation,) = serve(Fleet(GpuProfile("t", StepTime(1.0, per_context_s=1.0))), LlmDemand(1, 10**9))
    assert generation.end_s == pytest.approx(10**9 + 10**9 * (10**9 + 1) / 2 - 1, rel=1e-12)


def test_a_cached_prefix_is_not_computed_again():
    fleet = Fleet(GpuProfile("t", STEP))
    serve(fleet, LlmDemand(250, 1, [1, 2, 3], 100))
    (again,) = serve(fleet, LlmDemand(300, 1, [1, 2, 4], 100), now_s=10.0)
    assert (again.cached_tokens, again.end_s) == pytest.approx((200, 12))


def test_a_call_may_fill_the_cache_but_no_more():
    fleet = Fleet(GpuProfile("t", STEP, kv_tokens=10))
    assert serve(fleet, LlmDemand(6, 5))[0].end_s is not None
    assert not fleet.fits(LlmDemand(6, 6))
    with pytest.raises(InputError, match="does not fit"):
        serve(fleet, LlmDemand(6, 6))


def test_the_least_loaded_replica_is_chosen():
    fleet = Fleet(GpuProfile("t", STEP), replicas=2)
    generations = [Generation(LlmDemand(1, tokens)) for tokens in (50, 1, 1)]
    for now_s, generation in zip((0, 0, 5), generations, strict=True):
        fleet.add(now_s, generation)
    assert [generation.replica for generation in generations] == [0, 1, 1]


def test_notes_say_how_far_a_run_left_the_fitted_range():
    fleet = Fleet(GpuProfile("t", STEP, "fitted", fitted=FittedRange((1, 2), (10, 100), (10, 5000))))
    serve(fleet, LlmDemand(50, 5))
    assert fleet.notes() == []
    serve(fleet, *[LlmDemand(300, 5)] * 3, now_s=100.0)
    (note,) = fleet.notes()
    assert "batches of up to 3 " in note and "up to 300 tokens (fitted on 10 to 100; 75% of calls)" in note
    assert "contexts" not in note

    fleet = Fleet(GpuProfile("t", STEP))
    serve(fleet, LlmDemand(1, 1))
    assert "is an estimate" in fleet.notes()[0]

from types import SimpleNamespace

import pytest

from agentsched.features.prefill.routing import PrefillEstimate, PrefillLimits, Router

SECOND = PrefillEstimate(tokens=100, prefill_s=1.0, handover_s=0.5, room=True)


def behind(seconds, cap=2):
    """A router whose engine was sent this much work at time 0."""
    router = Router(PrefillLimits("auto", cap, threads=2))
    for key in range(seconds):
        assert not route(router, 0.0, cpu_s=1e9, key=key)
    return router


def route(router, now_s, cpu_s, key=None, outlook=SECOND, idle_cores=8):
    """A call with no `key` leaves at once."""
    on_cpu = router.route(now_s, key, SimpleNamespace(first_token_s=None), outlook, cpu_s, idle_cores)
    router.left(None)
    return on_cpu


def test_without_a_queue_even_a_faster_cpu_gets_nothing():
    assert not route(behind(0), 0.0, cpu_s=0.01)


def test_the_transfer_counts():
    assert route(behind(9), 0.0, cpu_s=5.0)
    assert not route(behind(9), 0.0, cpu_s=5.0, outlook=SECOND._replace(handover_s=5.5))


def test_a_small_gain_does_not_open_the_path_but_keeps_it_open():
    router = behind(9)
    assert not route(router, 0.0, cpu_s=8.0)  # 8.5 s against 10 s
    assert route(router, 0.0, cpu_s=7.0)
    assert route(router, 0.0, cpu_s=8.0)
    assert not route(router, 0.0, cpu_s=9.6), "an open path still takes no call that would lose"
    assert route(router, 4.0, cpu_s=5.0)  # 5.5 s against 6 s
    assert not route(router, 5.0, cpu_s=4.0), "the queue has halved"
    assert router.figures()["openings"] == 1


def test_a_prompt_leaves_the_queue_with_its_first_token():
    router, call = Router(PrefillLimits("auto", 1, 1)), SimpleNamespace(first_token_s=None)
    router.route(0.0, "long", call, SECOND._replace(prefill_s=50.0), 1e9, 8)
    assert router.queue_s(1.0) == 49.0
    call.first_token_s = 1.5
    assert router.queue_s(2.0) == 0.0


def test_a_prompt_that_is_still_being_tokenised_is_in_nobodys_way():
    router = behind(0)
    route(router, 0.0, 1e9, "long", SECOND._replace(prefill_s=50.0, delay_s=2.0))
    assert not route(router, 1.0, cpu_s=1.0)
    assert route(router, 1.0, cpu_s=1.0, outlook=SECOND._replace(delay_s=2.0))


def test_the_cap_frees_up_when_a_job_has_stopped():
    router = behind(9)
    assert [route(router, 0.0, 1.0, key) for key in "abc"] == [True, True, False]
    router.left("a")
    assert route(router, 0.0, 1.0)


def test_it_needs_idle_cores_and_room_in_the_engine():
    router = behind(9)
    assert not route(router, 0.0, 1.0, idle_cores=1)
    assert not route(router, 0.0, 1.0, outlook=SECOND._replace(room=False))
    assert route(router, 0.0, 1.0, "a", idle_cores=3)
    assert not route(router, 0.0, 1.0, idle_cores=3), "two of those are promised"
    router.began("a")
    assert route(router, 0.0, 1.0, idle_cores=2)


@pytest.mark.parametrize(
    ("mode", "cores", "cap", "threads"),
    [("cpu", 1, 1, 1), ("auto", 1, 1, 1), ("cpu", 2, 2, 1), ("auto", 16, 1, 8), ("auto", 128, 4, 16)],
)
def test_defaults(mode, cores, cap, threads):
    assert PrefillLimits.of(mode, cores) == PrefillLimits(mode, cap, threads)

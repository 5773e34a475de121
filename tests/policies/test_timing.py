"""Hand-worked schedules."""

import heapq
import itertools

import pytest

import agentsched as ags
from agentsched import policies
from agentsched.core.decisions import Admit, Start, Wake
from agentsched.core.policy import Setting
from agentsched.core.scheduler import Scheduler
from agentsched.core.work import Call, Request


def admissions(policy, scripts, *, batch=True):
    """When each request is admitted, if all arrive at 0 and their steps take fixed times."""
    scheduler = Scheduler(policy.build(Setting(2, batch)), 2)
    steps, ids, events, now_s = [list(script) for script in scripts], itertools.count(), [], 0.0
    requests = [Request(id, "x", "cpu", 0.0) for id in range(len(scripts))]

    def advance(request):
        if steps[request.id]:
            scheduler.ready(now_s, Call(next(ids), request, steps[request.id][0][0], "step"))
        else:
            scheduler.leave(now_s, request, "completed")

    for request in requests:
        scheduler.arrive(now_s, request)
    while True:
        while decisions := scheduler.decide(now_s):
            for decision in decisions:
                match decision:
                    case Admit(request):
                        advance(request)
                    case Start(call):
                        heapq.heappush(events, (now_s + steps[call.request.id].pop(0)[1], next(ids), call))
                    case Wake(at_s):
                        heapq.heappush(events, (at_s, next(ids), None))
        if not events:
            return [request.admitted_s for request in requests]
        now_s, _, call = heapq.heappop(events)
        if call:
            scheduler.done(now_s, call)
            advance(call.request)


FAST, SLOW = [("tool", 3), ("llm", 10)], [("tool", 4), ("llm", 10)]


def test_microbatch_waits_for_the_whole_batch_to_end():
    assert admissions(ags.Microbatch(b_cap=2), [FAST, SLOW, FAST, FAST, SLOW]) == [0, 0, 14, 14, 27]


def test_comb_starts_a_batch_when_the_last_has_left_its_cpu_stage():
    assert admissions(ags.Comb(b_cap=2), [FAST, SLOW, FAST, FAST, SLOW]) == [0, 0, 4, 4, 7]


def test_an_llm_call_before_any_tool_does_not_end_the_cpu_stage():
    planner = [("llm", 2), ("tool", 3), ("llm", 10), ("tool", 50)]
    assert admissions(ags.Comb(b_cap=1), [planner, planner]) == [0, 5]


def test_a_request_that_ends_has_left_its_cpu_stage():
    assert admissions(ags.Comb(b_cap=1), [[("tool", 3)], [("llm", 2)], FAST]) == [0, 3, 5]


@pytest.mark.parametrize(
    ("overlap_s", "expected"), [(1.5, [0, 0, 1.5, 1.5, 3]), (20, [0, 0, 20, 20, 40]), (0, [0] * 5)]
)
def test_comb_with_an_overlap_follows_the_clock_alone(overlap_s, expected):
    assert admissions(ags.Comb(b_cap=2, overlap_s=overlap_s), [FAST, SLOW, FAST, FAST, SLOW]) == expected


def test_comb_in_open_loop_is_a_cap_on_requests_in_service():
    assert admissions(ags.Comb(b_cap=2), [FAST, SLOW, FAST, FAST, SLOW], batch=False) == [0, 0, 13, 14, 26]


class MasRun:
    """Requests are named by their class and a number: c1, g2."""

    def __init__(self, **caps):
        self.scheduler = Scheduler(ags.Mas(**caps).build(Setting(2)), 2)
        self.requests = {}

    def arrive(self, names):
        for name in names.split():
            self.requests[name] = Request(len(self.requests), name, "cpu" if name[0] == "c" else "gpu", 0.0)
            self.scheduler.arrive(0.0, self.requests[name])
        return self.admitted()

    def complete(self, name):
        self.scheduler.leave(0.0, self.requests[name], "completed")
        return self.admitted()

    def admitted(self):
        return " ".join(decision.request.name for decision in self.scheduler.decide(0.0))


def test_mas_passes_the_shared_slot_between_the_classes_in_turn():
    run = MasRun(e_cap_cpu=1, e_cap_gpu=1, e_cap_shared=1)
    assert run.arrive("c1 c2 c3 c4 c5 g1 g2 g3") == "c1 c2 g1"
    assert run.complete("c2") == "c3"
    assert run.complete("c3") == "g2"
    assert run.complete("g2") == "c4"
    # It is the GPU class's turn, but only a CPU-heavy slot is free; that admission leaves it the turn.
    assert run.complete("c1") == "c5"
    assert run.arrive("c6") == ""
    assert run.complete("c4") == "g3"


def test_a_shared_slot_stays_shared_until_its_request_ends():
    run = MasRun(e_cap_cpu=1, e_cap_gpu=1, e_cap_shared=1)
    assert run.arrive("c1 c2 g1 g2") == "c1 c2 g1"
    assert run.complete("c1") == ""
    assert run.complete("c2") == "g2"


def test_a_full_cpu_class_does_not_hold_back_the_gpu_class():
    run = MasRun(e_cap_cpu=1, e_cap_gpu=2, e_cap_shared=0)
    assert run.arrive("c1 c2 c3 g1 g2 g3") == "c1 g1 g2"


@pytest.mark.parametrize(
    ("policy", "cores", "limits"),
    [
        ("fcfs", 16, {"n_max": 256}),
        ("microbatch", 16, {"b_cap": 32}),
        ("mas", 16, {"e_cap_cpu": 32, "e_cap_shared": 16, "e_cap_gpu": 208}),
        ("mas", 128, {"e_cap_cpu": 256, "e_cap_shared": 128, "e_cap_gpu": 64}),
    ],
)
def test_caps_default_from_the_cores(policy, cores, limits):
    assert policies.resolve(policy).build(Setting(cores)).limits == limits


@pytest.mark.parametrize("value", [0, -1, 1.5, True, "4"])
def test_a_cap_must_be_a_positive_whole_number(value):
    with pytest.raises(ags.InputError, match="b_cap must be a whole number of at least 1"):
        ags.Comb(b_cap=value)


def test_an_unknown_policy_suggests_the_nearest():
    with pytest.raises(ags.InputError, match="Did you mean 'per-core'"):
        policies.resolve("percore")


def test_mas_fits_its_default_pools_into_a_small_n_max():
    assert ags.Mas(n_max=14).build(Setting(64)).limits == {"e_cap_cpu": 4, "e_cap_gpu": 8, "e_cap_shared": 2}
    assert "more than N_max" in ags.Mas(n_max=14, b_cap=20).build(Setting(64)).notes[0]

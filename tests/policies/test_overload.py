"""Caps that follow the cores, and what stays bounded when more arrives than can be served."""

import heapq
import itertools
from collections import Counter

import pytest

import agentsched as ags
from agentsched import policies
from agentsched.core.decisions import Admit, Reject, Start
from agentsched.core.events import Cost
from agentsched.core.lines import CallLine
from agentsched.core.policy import N_MAX, Setting
from agentsched.core.scheduler import Scheduler
from agentsched.core.work import HOME, Call, Request


def admitted(scheduler):
    return [decision.request for decision in scheduler.decide(0.0) if isinstance(decision, Admit)]


def crowded(policy, cores):
    scheduler = Scheduler(policy.build(Setting(cores)), cores)
    for id in range(200):
        scheduler.arrive(0.0, Request(id, "x", "cpu", 0.0))
    return scheduler


@pytest.mark.parametrize(
    ("policy", "caps"),
    [
        (ags.Comb(), [8, 16, 2]),
        (ags.Comb(mode="batch"), [8, 16, 2]),
        (ags.Microbatch(), [8, 16, 2]),
        (ags.Mas(), [12, 24, 3]),
        (ags.Mas(e_cap_shared=1), [9, 17, 3]),
        (ags.Comb(b_cap=5), [5, 5, 5]),
        (ags.Microbatch(b_cap=5), [5, 5, 5]),
        (ags.Mas(b_cap=4), [6, 6, 6]),
        (ags.PerCore(n_max=5), [5, 5, 5]),
    ],
)
def test_default_caps_follow_the_cores_and_given_ones_stay(policy, caps):
    scheduler, serving, seen = crowded(policy, 4), [], []
    for cores in (4, 8, 1):
        scheduler.resources.set_node(HOME, cores)
        for request in serving:
            scheduler.leave(0.0, request, "completed")
        seen.append(len(serving := admitted(scheduler)))
    assert seen == caps


@pytest.mark.parametrize(("policy", "small", "large"), [(ags.Comb(), 2, 8), (ags.Mas(), 3, 12)])
def test_a_cap_rises_at_once_and_falls_as_requests_end(policy, small, large):
    scheduler = crowded(policy, 1)
    serving = admitted(scheduler)
    scheduler.resources.set_node(HOME, 4)
    serving += admitted(scheduler)
    assert len(serving) == large
    scheduler.resources.set_node(HOME, 1)
    for _ in range(2 * large):
        scheduler.leave(0.0, serving.pop(0), "completed")
        serving += admitted(scheduler)
    assert len(serving) == small


def test_autos_overtakers_follow_the_cores():
    scheduler = Scheduler(ags.Auto().build(Setting(64)), 64)
    scheduler.resources.set_node(HOME, 4)
    scheduler.arrive(0.0, request := Request(0, "x", "cpu", 0.0))
    scheduler.decide(0.0)
    for id in range(30):
        scheduler.ready(0.0, Call(id, request, "tool", f"new tool {id}", 1))
    scheduler.decide(0.0)
    assert scheduler.usage.threads == 4 + 1


class Flood:
    """Two cores, calls of 10 ms, and 400 arrivals a second. Agents of the class "stuck" make no call."""

    def __init__(self, policy, max_queue, names, requests):
        self.scheduler = Scheduler(
            policies.resolve(policy).build(Setting(2, max_queue=max_queue)), 2, max_queue
        )
        self.most_present = self.longest_refusal_s = 0
        self.rejected, self.ends, self.free_s = Counter(), [], 0.0
        for id, name in zip(range(requests), names, strict=False):
            while self.ends and self.ends[0][0] <= id / 400:
                now_s, _, call = heapq.heappop(self.ends)
                self.scheduler.done(now_s, call, Cost(0.01, now_s - call.start_s - 0.01))
                self.scheduler.leave(now_s, call.request, "completed")
                self.decide(now_s)
            self.scheduler.arrive(id / 400, Request(id, name, "cpu", id / 400))
            self.decide(id / 400)
            self.most_present = max(self.most_present, self.scheduler.waiting + self.scheduler.in_service)

    def decide(self, now_s):
        while decisions := self.scheduler.decide(now_s):
            for decision in decisions:
                match decision:
                    case Admit(request) if request.name != "stuck":
                        self.scheduler.ready(now_s, Call(request.id, request, "tool", "work", 1))
                    case Start(call):
                        self.free_s = max(self.free_s + 0.005, now_s + 0.01)
                        heapq.heappush(self.ends, (self.free_s, call.id, call))
                    case Reject(request):
                        self.rejected[request.name] += 1
                        self.longest_refusal_s = max(self.longest_refusal_s, now_s - request.arrival_s)


@pytest.mark.parametrize("policy", ["fcfs", "per-core", "microbatch", "comb", "mas", "auto"])
def test_at_twice_the_capacity_the_excess_is_rejected_as_it_arrives(policy):
    flood = Flood(policy, 16, itertools.repeat("x"), 2000)
    assert flood.most_present <= 16 + {"fcfs": N_MAX, "per-core": N_MAX, "auto": 16 + 3}.get(policy, 6)
    assert flood.longest_refusal_s == 0
    assert flood.rejected["x"] >= 1000 - flood.most_present
    assert flood.scheduler.counts["completed"] >= 750


def test_a_name_for_each_request_neither_unbounds_auto_nor_keeps_a_regular_class_out():
    names = ("regular" if id % 50 == 0 else f"user {id}" for id in itertools.count())
    flood = Flood("auto", 16, names, 1500)
    assert flood.most_present <= 16 + 16 + 3 + 17
    assert flood.rejected.total() > 650 and not flood.rejected["regular"]


def test_auto_bounds_agents_that_wait_out_of_its_sight_and_serves_the_others():
    flood = Flood("auto", 16, itertools.cycle(["stuck"] * 9 + ["x"]), 2000)
    assert flood.most_present <= 4 * N_MAX + 16 + 3
    assert flood.rejected["stuck"] > 700 and not flood.rejected["x"]


def test_withdrawn_calls_leave_nothing_behind_one_that_waits():
    line, request = CallLine(), Request(0, "x", "cpu", 0.0)
    line.push(first := Call(0, request, "llm", "llm"))
    for id in range(1, 1000):
        line.push(call := Call(id, request, "llm", "llm"))
        line.discard(call)
    assert len(line._ids) < 100 and line.pop_first() is first

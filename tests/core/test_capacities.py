"""Capacities, through the scheduler: cases worked out by hand, and random event sequences."""

import itertools
import random

import pytest

import agentsched as ags
from agentsched.core.decisions import Start
from agentsched.core.events import Cost
from agentsched.core.policy import Setting
from agentsched.core.scheduler import Scheduler
from agentsched.core.work import HOME, Call, Request


class Driver:
    """One request makes all the calls. It checks each start against its own record of the limits."""

    def __init__(self, policy=None, nodes=None, **limits):
        self.nodes, self.limits = dict(nodes or {HOME: 64}), {}
        self.scheduler = Scheduler(
            (policy or ags.Fcfs()).build(Setting(sum(self.nodes.values()))), self.nodes
        )
        self.resources = self.scheduler.resources
        self.ids, self.now_s, self.running = itertools.count(), 0.0, []
        self.scheduler.arrive(0.0, request := Request(0, "x", "cpu", 0.0))
        self.request = request
        self.set_limits(**limits)
        self.decide()

    def set_limits(self, **limits):
        self.limits |= limits
        for name, limit in limits.items():
            self.resources.capacities.set_limit(name, limit)

    def set_node(self, node, cores):
        self.nodes[node] = cores
        self.resources.set_node(node, cores)
        if not cores:
            del self.nodes[node]
            self.done(*(call for call in self.running if call.node == node))

    def ready(self, name="t", pool=None, only_node=None, threads=1, **needs):
        call = Call(
            next(self.ids), self.request, "tool", name, threads, pool, needs=needs, only_node=only_node
        )
        self.scheduler.ready(self.now_s, call)
        return call

    def done(self, *calls):
        for call in calls:
            self.running.remove(call)
            self.scheduler.done(self.now_s, call, Cost(self.now_s - call.start_s, 0.0))

    def decide(self):
        started = [each.call for each in self.scheduler.decide(self.now_s) if isinstance(each, Start)]
        for call in started:
            assert call.node in self.nodes and call.only_node in (None, call.node)
            assert self.fits(call, call.node)
            self.running.append(call)
        return started

    def fits(self, call, node):
        for name, amount in call.needs.items():
            limit, others = self.limits[name], self.running
            if isinstance(limit, dict):
                limit, others = limit.get(node, 0), [other for other in others if other.node == node]
            held = sum(other.needs.get(name, 0) for other in others)
            if not limit or (held and held + amount > limit + 1e-9):
                return False
        return True


def test_calls_share_a_limit_and_the_oldest_goes_next():
    driver = Driver(gpu=1.0)
    calls = [driver.ready(gpu=0.1) for _ in range(12)]
    assert driver.decide() == calls[:10]
    driver.done(calls[3])
    assert driver.decide() == [calls[10]]


def test_a_call_over_the_limit_runs_alone_and_smaller_ones_do_not_pass_it():
    driver = Driver(memory=10)
    first, huge, small, free = (driver.ready(**needs) for needs in [{"memory": n} for n in (1, 50, 1)] + [{}])
    assert driver.decide() == [first, free]
    driver.done(first)
    assert driver.decide() == [huge]
    driver.done(huge)
    assert driver.decide() == [small]


def test_a_limit_of_zero_admits_nothing_until_it_is_raised():
    driver = Driver(slots=0)
    call = driver.ready(slots=1)
    assert not driver.decide()
    driver.set_limits(slots=1)
    assert driver.decide() == [call]


def test_a_limit_may_change_its_form_under_running_calls():
    driver = Driver(nodes={"a": 4, "b": 4}, slots=2)
    calls = [driver.ready(slots=1) for _ in range(4)]
    assert driver.decide() == calls[:2]
    driver.set_limits(slots={"a": 1, "b": 2})
    assert [call.node for call in driver.decide()] == ["b"]
    driver.done(*calls[:3])
    assert driver.decide() == calls[3:]


def test_room_on_several_nodes_is_used_at_once():
    driver = Driver(nodes={"a": 4, "b": 4, "c": 4}, slots={"a": 1, "b": 1})
    calls = [driver.ready(slots=1) for _ in range(4)]
    assert {call.node for call in driver.decide()} == {"a", "b"}
    driver.done(*calls[:2])
    assert driver.decide() == calls[2:]


@pytest.mark.parametrize("node_leaves", [False, True])
def test_a_pinned_call_holds_back_no_call_on_another_node(node_leaves):
    driver = Driver(nodes={"a": 4, "b": 4}, memory={"a": 2, "b": 2})
    on_a, on_b = (driver.ready(only_node=node, memory=2) for node in "ab")
    _, small = driver.ready(only_node="a", memory=2), driver.ready(memory=1)
    assert driver.decide() == [on_a, on_b]
    if node_leaves:
        driver.set_node("a", 0)
    driver.done(on_b)
    assert driver.decide() == [small]


def test_room_that_a_recalled_call_cannot_use_goes_to_the_next_at_once():
    driver = Driver(slots=1)
    first, no_worker, last = driver.ready(slots=1), driver.ready(pool="cold", slots=1), driver.ready(slots=1)
    driver.decide()
    driver.done(first)
    assert driver.decide() == [last]
    assert no_worker.state == "parked"


def test_a_worker_that_a_recalled_call_cannot_use_goes_to_the_next_at_once():
    driver = Driver(slots=1)
    driver.ready(pool="cold", slots=1)
    last, _ = driver.ready(pool="cold"), driver.ready(slots=1)
    driver.decide()
    driver.resources.resize("cold", {HOME: 1})
    assert driver.decide() == [last]


@pytest.mark.parametrize("state", ["parked", "recalled"])
def test_a_withdrawn_call_gives_up_its_place(state):
    driver = Driver(ags.PerCore(), {HOME: 4}, memory=4)
    first, _ = driver.ready(memory=1), driver.ready()
    large, small = driver.ready(threads=2, memory=4), driver.ready(memory=1)
    driver.decide()
    if state == "recalled":
        driver.resources.reserve(2)
        driver.done(first)
        assert not driver.decide()
    assert large.state == state
    driver.scheduler.withdraw(0.0, large)
    assert driver.decide() == [small]


@pytest.mark.parametrize("needs", [{"x": 4}, {"x": 4, "y": 4}])
@pytest.mark.parametrize("policy", [ags.Fcfs(), ags.PerCore(), ags.Auto()], ids=lambda policy: policy.name)
def test_a_stream_of_small_calls_does_not_starve_a_large_one(policy, needs):
    driver, large = Driver(policy, {HOME: 16}, x=4, y=4), None
    for step in range(200):
        for name in "xy":
            while sum(call.name == name for call in driver.request.calls.values()) < 6:
                driver.ready(name, **{name: 1})
        if step == 20:
            large = driver.ready("large", **needs)
        driver.decide()
        driver.now_s += 0.1
        driver.done(driver.running[0])
    assert large.state == "gone"


class RandomDriver(Driver):
    def __init__(self, policy, nodes, seed):
        self.rng, self.names = random.Random(seed), list(nodes)
        super().__init__(policy, nodes, x=self.limit(), y=self.limit())
        self.resources.resize("pool", dict.fromkeys(nodes, 2))

    def limit(self):
        sizes = [0, 1, 2, 4, 4]
        return self.rng.choice(
            [self.rng.choice(sizes), {node: self.rng.choice(sizes) for node in self.names}]
        )

    def event(self):
        rng, roll = self.rng, self.rng.random()
        waiting = [call for call in self.request.calls.values() if call.state != "running"]
        if roll < 0.4:
            needs = {name: rng.choice([0.5, 1, 1, 3, 9]) for name in rng.sample("xy", rng.randint(0, 2))}
            pool, pin = rng.choice([None, None, "pool"]), rng.choice([None] * 4 + self.names)
            self.ready(f"t{(threads := rng.choice([1, 1, 2]))}", pool, pin, threads, **needs)
        elif roll < 0.8 and self.running:
            self.now_s += rng.random()
            self.done(rng.choice(self.running))
        elif roll < 0.88 and waiting:
            self.scheduler.withdraw(self.now_s, rng.choice(waiting))
        elif roll < 0.94:
            self.set_limits(**{rng.choice("xy"): self.limit()})
        elif self.names != [HOME]:
            node = rng.choice(self.names)
            self.set_node(node, 0 if node in self.nodes else 3)

    def drain(self):
        for node in self.names:
            self.set_node(node, 3)
        self.set_limits(x=2, y=dict.fromkeys(self.names, 2))
        while self.decide() or self.running:
            self.now_s += 0.1
            self.done(self.running[0])


@pytest.mark.parametrize("nodes", [{HOME: 4}, {"a": 2, "b": 3, "c": 4}], ids=["one machine", "nodes"])
@pytest.mark.parametrize("policy", [ags.Fcfs(), ags.PerCore(), ags.Auto()], ids=lambda policy: policy.name)
def test_limits_hold_nothing_starves_and_every_amount_comes_back(policy, nodes):
    for seed in range(60):
        driver = RandomDriver(policy, nodes, seed)
        for _ in range(150):
            driver.event()
            driver.decide()
            if policy.name == "fcfs":
                assert not driver.decide(), "a call that could start was left for the next event"
        driver.drain()
        assert not driver.request.calls, seed
        calls = [driver.ready(x=1, y=1) for _ in range(3)]
        assert driver.decide() == calls[:2]

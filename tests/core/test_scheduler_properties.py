"""Random event sequences against every policy, checked with books that the test keeps for itself."""

import itertools
import random
from collections import Counter

import pytest

import agentsched as ags
from agentsched.core.decisions import Admit, Expire, Reject, Start, Stop, Wake
from agentsched.core.events import Cost, LlmLoad
from agentsched.core.policy import Setting
from agentsched.core.scheduler import ProtocolError, Scheduler
from agentsched.core.work import HOME, Call, Request

CORES = 3
MEMORY = 4
POLICIES = {
    "fcfs": ags.Fcfs(n_max=5),
    "per-core": ags.PerCore(n_max=5),
    "microbatch": ags.Microbatch(b_cap=3),
    "comb open": ags.Comb(b_cap=3, mode="open"),
    "comb by stage": ags.Comb(b_cap=3, mode="batch"),
    "comb by clock": ags.Comb(b_cap=3, overlap_s=2.0, mode="batch"),
    "mas": ags.Mas(e_cap_cpu=2, e_cap_gpu=3, e_cap_shared=1),
    "auto": ags.Auto(),
}


class World:
    def __init__(self, name, seed):
        self.name, self.rng = name, random.Random(seed)
        self.max_queue = self.rng.choice([None, 4])
        self.scheduler = Scheduler(POLICIES[name].build(Setting(CORES)), CORES, self.max_queue)
        self.ids = itertools.count()
        self.now_s, self.wake_s, self.batch_s = 0.0, None, None
        self.waiting, self.active, self.queued, self.running = [], [], [], []
        self.past_cpu_stage, self.used_tool = set(), set()
        self.counts = Counter()
        self.slots = {"a": 2, "b": 1}
        self.reserved = 0
        self.batches = {}
        self.needs_memory = seed % 3 == 0
        self.scheduler.resources.capacities.set_limit("memory", MEMORY)
        for pool, slots in self.slots.items():
            self.scheduler.resources.resize(pool, {HOME: slots})

    def holding(self):
        """A request keeps its admission for as long as any of its work runs."""
        return {*self.active, *(call.request for call in self.running)}

    def arrive(self, kind=None, deadline=True):
        deadline_s = self.now_s + self.rng.uniform(0, 6) if deadline and self.rng.random() < 0.2 else None
        request = Request(
            next(self.ids), "x", kind or self.rng.choice(["cpu", "gpu"]), self.now_s, deadline_s
        )
        self.counts["offered"] += 1
        self.waiting.append(request)
        self.scheduler.arrive(self.now_s, request)

    def call(self):
        request = self.rng.choice(self.active)
        if self.rng.random() < 0.6:
            call = Call(
                next(self.ids), request, "tool", "t", self.rng.choice([1, 1, 2, 5]), self.rng.choice("ab")
            )
            if self.name == "auto":
                call.name = f"{call.pool}{call.threads}"
                call.most_together, call.batch_key = (4, call.name) if call.pool == "a" else (1, None)
            if self.needs_memory and self.rng.random() < 0.5:
                call.needs = {"memory": self.rng.choice([1, 2, 7])}
            self.used_tool.add(request)
        else:
            call = Call(next(self.ids), request, "llm", "llm")
            self.past_cpu_stage |= {request} & self.used_tool
        self.queued.append(call)
        self.scheduler.ready(self.now_s, call)

    def leave(self, request, status):
        (self.waiting if request in self.waiting else self.active).remove(request)
        self.queued = [call for call in self.queued if call.request is not request]
        self.counts[status] += 1
        self.scheduler.leave(self.now_s, request, status)

    def done(self, call):
        batch = self.batches.get(call, [call])
        cpu_s = self.rng.choice([None, 0.0, 0.01, self.now_s - call.start_s])
        for member in batch:
            self.running.remove(member)
            self.scheduler.done(
                self.now_s, member, Cost(cpu_s, self.rng.choice([None, 0.0]), len(batch), 9, 9)
            )
        self.scheduler.report_load(self.now_s, LlmLoad(self.rng.randrange(12), self.rng.random()))

    def random_event(self):
        rng, roll = self.rng, self.rng.random()
        if roll < 0.2:
            for _ in range(rng.randint(1, 3)):
                self.arrive()
        elif roll < 0.45 and self.active:
            self.call()
        elif roll < 0.65 and self.running:
            self.done(rng.choice(self.running))
        elif roll < 0.8 and self.active:
            self.leave(rng.choice(self.active), rng.choice(["completed", "failed", "cancelled"]))
        elif roll < 0.83 and self.waiting:
            self.leave(rng.choice(self.waiting), "cancelled")
        elif roll < 0.87 and self.queued + self.running:
            call = rng.choice(self.queued + self.running)
            self.queued = [other for other in self.queued if other is not call]
            self.scheduler.withdraw(self.now_s, call)
        elif roll < 0.91:
            pool = rng.choice("ab")
            self.slots[pool] = rng.randint(0, 3)
            self.scheduler.resources.resize(pool, {HOME: self.slots[pool]})
        elif roll < 0.93:
            self.reserved = rng.randint(0, 4)
            self.scheduler.resources.reserve(self.reserved)
        else:
            self.now_s += rng.uniform(0, 2)

    def decide(self):
        before, admitted, expired = self.holding(), [], []
        for decision in self.scheduler.decide(self.now_s):
            match decision:
                case Admit(request):
                    line = [r for r in self.waiting if self.name != "mas" or r.kind == request.kind]
                    assert request is line[0], "a request overtook its line"
                    self.waiting.remove(request)
                    self.active.append(request)
                    admitted.append(request)
                case Reject(request):
                    late = request.deadline_s is not None and request.deadline_s <= self.now_s
                    hopeless = self.name == "auto" and request.deadline_s is not None
                    assert late or hopeless or len(self.waiting) > self.max_queue
                    self.waiting.remove(request)
                    self.counts["rejected"] += 1
                case Expire(request):
                    assert request.deadline_s <= self.now_s
                    expired.append(request)
                case Start(call, batched_calls):
                    self.check_start(call)
                    assert len(batched_calls) < call.most_together
                    for member in (batch := [call, *batched_calls]):
                        assert member.batch_key == call.batch_key
                        self.batches[member] = batch
                        self.queued.remove(member)
                        self.running.append(member)
                case Stop(call):
                    assert call in self.running
                case Wake(at_s):
                    assert at_s > self.now_s
                    self.wake_s = at_s
        self.check_caps(before, admitted)
        self.check_nothing_idles()
        self.check_counts()
        for request in expired:
            self.leave(request, "cancelled")
        if expired:
            self.decide()

    def has_worker(self, call):
        busy = sum(other.pool == call.pool and not other.batched for other in self.running)
        return call.pool is None or busy < self.slots[call.pool]

    def held_memory(self):
        return sum(call.needs["memory"] for call in self.running if call.needs and not call.batched)

    def fits(self, call):
        busy = sum(other.threads for other in self.running)
        return call.kind == "llm" or not busy or busy + call.threads <= max(1, CORES - self.reserved)

    def check_start(self, call):
        assert self.has_worker(call)
        if call.needs and (held := self.held_memory()):
            assert held + call.needs["memory"] <= MEMORY
        assert self.name != "per-core" or self.fits(call)

    def check_caps(self, before, admitted):
        kinds = Counter(request.kind for request in self.holding())
        if self.name == "mas":
            assert max(0, kinds["cpu"] - 2) + max(0, kinds["gpu"] - 3) <= 1
        elif self.name in ("fcfs", "per-core", "comb open", "microbatch"):
            assert kinds.total() <= (5 if self.name in ("fcfs", "per-core") else 3)
        if admitted and self.name == "microbatch":
            assert not before
        if admitted and self.name == "comb by stage":
            assert len(admitted) <= 3 and before <= self.past_cpu_stage
        if admitted and self.name == "comb by clock":
            assert len(admitted) <= 3 and (self.batch_s is None or self.now_s >= self.batch_s + 2.0)
            self.batch_s = self.now_s
        assert self.max_queue is None or len(self.waiting) <= self.max_queue

    def check_nothing_idles(self):
        memory_free = not self.held_memory()
        startable = [
            call for call in self.queued if self.has_worker(call) and (memory_free or not call.needs)
        ]
        if self.name == "per-core":
            # Tool calls keep their order, so one that does not fit holds back those behind it.
            assert all(call.kind == "tool" for call in startable)
            assert not startable or not all(map(self.fits, self.queued))
        elif self.name == "auto":
            assert self.running or not startable
        else:
            assert not startable
        if self.waiting and not self.holding():
            assert self.name == "comb by clock" and self.now_s < self.wake_s <= self.batch_s + 2.0

    def check_counts(self):
        assert {name: count for name, count in self.scheduler.counts.items() if count} == self.counts
        assert self.scheduler.waiting == len(self.waiting)
        assert self.scheduler.in_service == len(self.holding())
        assert self.scheduler.usage.threads == sum(call.threads for call in self.running if not call.batched)

    def drain(self):
        """Finish only what the scheduler starts. Anything that it starves keeps this from ending."""
        for pool in self.slots:
            self.slots[pool] = 1
            self.scheduler.resources.resize(pool, {HOME: 1})
        for _ in range(2000):
            self.decide()
            idle = [r for r in self.active if all(call.request is not r for call in self.queued)]
            if self.running:
                self.done(self.running[0])
            elif idle:
                self.leave(idle[0], "completed")
            elif self.waiting or self.active:
                self.now_s = max(self.now_s, self.wake_s)
            else:
                return
        pytest.fail("some work never started")


@pytest.mark.parametrize("name", POLICIES)
def test_caps_hold_nothing_starves_and_every_slot_comes_back(name):
    for seed in range(60):
        world = World(name, seed)
        for _ in range(250):
            world.random_event()
            world.decide()
        world.drain()
        counts = world.scheduler.counts
        assert counts["offered"] == sum(counts[s] for s in ("completed", "failed", "rejected", "cancelled"))

        world.now_s += 10
        for kind in ["cpu", "gpu"] * 4:
            world.arrive(kind, deadline=False)
        world.decide()
        assert len(world.active) == {"fcfs": 5, "per-core": 5, "mas": 6, "auto": 8}.get(name, 3)


def admitted_request(policy):
    scheduler = Scheduler(policy.build(Setting(2)), 2)
    request = Request(0, "x", "cpu", 0.0)
    scheduler.arrive(0.0, request)
    scheduler.decide(0.0)
    return scheduler, request


def test_illegal_transitions_raise():
    scheduler, request = admitted_request(ags.Fcfs())
    with pytest.raises(ProtocolError, match="admitted, not new"):
        scheduler.arrive(0.0, request)
    with pytest.raises(ProtocolError, match="new, not running"):
        scheduler.done(0.0, Call(1, request, "llm", "llm"))
    scheduler.leave(0.0, request, "completed")
    with pytest.raises(ProtocolError, match="gone, not admitted"):
        scheduler.leave(0.0, request, "completed")
    with pytest.raises(ProtocolError, match="gone, not admitted"):
        scheduler.ready(0.0, Call(2, request, "llm", "llm"))


@pytest.mark.parametrize(("policy", "waits"), [(ags.Fcfs(), 3), (ags.PerCore(), 0)])
def test_only_calls_that_the_policy_would_start_count_as_waiting_for_a_worker(policy, waits):
    scheduler, request = admitted_request(policy)
    scheduler.resources.resize("pool", {HOME: 2})
    for id in range(5):
        scheduler.ready(0.0, Call(id, request, "tool", "t", 1, "pool"))
    assert len(scheduler.decide(0.0)) == 2
    assert scheduler.resources.worker_waits["t"] == waits
    assert scheduler.resources.demand("pool", [HOME]) == ({HOME: 2 + waits} if waits else {})

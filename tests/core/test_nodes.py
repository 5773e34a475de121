"""Where calls are placed: random event sequences under every policy, and the cases worked out by hand."""

import itertools
import random
from collections import Counter

import pytest

import agentsched as ags
from agentsched.core.decisions import Admit, Start
from agentsched.core.events import Cost
from agentsched.core.policy import Setting
from agentsched.core.scheduler import Scheduler
from agentsched.core.work import HOME, Call, Request

POLICIES = {
    "fcfs": ags.Fcfs(),
    "per-core": ags.PerCore(),
    "microbatch": ags.Microbatch(),
    "comb": ags.Comb(),
    "mas": ags.Mas(),
    "auto": ags.Auto(),
}
TOOLS = {"quick": (1, 1.0), "fetch": (1, 0.02), "pair": (2, 1.0), "wide": (4, 0.5), "huge": (9, 1.0)}
"""The threads of each, and the share of its time for which they compute."""


class Cluster:
    """A driver in which each request makes one call. It keeps its own books of what runs where."""

    def __init__(self, name, **nodes):
        self.name, self.nodes, self.held = name, {}, Counter()
        cores = sum(nodes.values())
        self.scheduler = Scheduler(POLICIES[name].build(Setting(cores)), nodes)
        self.ids, self.now_s = itertools.count(), 0.0
        self.slots, self.asked, self.queued, self.running = {}, {}, [], {}
        for node, size in nodes.items():
            self.set_node(node, size)

    def set_node(self, node, cores):
        self.nodes[node] = cores
        self.scheduler.resources.set_node(node, cores)
        if not cores:
            del self.nodes[node], self.held[node]
            for call in self.on(node):
                self.done(call, lost=True)

    def resize(self, pool, slots):
        self.slots[pool] = slots
        self.scheduler.resources.resize(pool, slots)

    def submit(self, tool, count=1, pool=None, threads=None):
        calls = []
        for _ in range(count):
            request = Request(next(self.ids), tool, "cpu", self.now_s)
            calls.append(Call(request.id, request, "tool", tool, threads or TOOLS[tool][0], pool))
            if tool == "quick" and pool:
                calls[-1].most_together, calls[-1].batch_key = 3, tool
            self.asked[request] = calls[-1]
            self.scheduler.arrive(self.now_s, request)
        return calls

    def done(self, call, lost=False):
        batch = self.running.pop(call)
        cpu_s = (self.now_s - call.start_s) * call.threads * TOOLS[call.name][1] / len(batch)
        for member in batch:
            self.scheduler.done(self.now_s, member, None if lost else Cost(cpu_s, 0.0, len(batch)))
            self.scheduler.leave(self.now_s, member.request, "completed")

    def cancel(self, call):
        self.queued.remove(call)
        self.scheduler.leave(self.now_s, call.request, "cancelled")

    def decide(self):
        admitted = []
        for decision in self.scheduler.decide(self.now_s):
            match decision:
                case Admit(request):
                    admitted.append(self.asked.pop(request))
                case Start(call, batched_calls):
                    self.check_start(call)
                    self.running[call] = [call, *batched_calls]
                    for member in self.running[call]:
                        assert member.node == call.node
                        self.queued.remove(member)
        for call in admitted:
            self.queued.append(call)
            self.scheduler.ready(self.now_s, call)
        if admitted:
            self.decide()

    def on(self, node):
        return [call for call in self.running if call.node == node]

    def spare(self, node):
        return max(1, self.nodes[node] - self.held[node]) - sum(call.threads for call in self.on(node))

    def has_worker(self, call, node):
        busy = sum(other.pool == call.pool for other in self.on(node))
        return call.pool is None or busy < self.slots.get(call.pool, {}).get(node, 0)

    def check_start(self, call):
        assert call.node in self.nodes
        assert self.has_worker(call, call.node)
        if self.name == "per-core":
            assert call.threads <= self.spare(call.node) or not self.on(call.node)

    def spread(self, tool=None):
        return Counter(call.node for call in self.running if tool in (None, call.name))

    def play(self, until_s, seconds, between=lambda: None):
        """Each running call ends after the `seconds` that it is given."""
        ends_s = {}
        while self.now_s < until_s:
            between()
            self.decide()
            ends_s = {call: ends_s.get(call) or self.now_s + seconds(call) for call in self.running}
            if not ends_s:
                return
            first = min(ends_s, key=ends_s.get)
            self.now_s = ends_s[first]
            self.done(first)


class Turmoil(Cluster):
    def __init__(self, name, seed, pooled):
        self.rng = rng = random.Random(seed)
        super().__init__(name, **{node: rng.choice([1, 2, 3, 4, 6]) for node in "abcd"[: rng.randint(1, 4)]})
        self.tools = rng.choice([["quick", "fetch"], ["pair", "wide"], list(TOOLS)])
        self.pooled = pooled
        for tool in self.tools if pooled else ():
            self.redeploy(tool)

    def redeploy(self, pool):
        allowed = [node for node in self.nodes if self.rng.random() < 0.7]
        self.resize(pool, {node: max(self.rng.randint(0, 4), self.busy(pool, node)) for node in allowed})

    def busy(self, pool, node):
        return sum(call.pool == pool for call in self.on(node))

    def event(self):
        rng, roll = self.rng, self.rng.random()
        tool, node = rng.choice(self.tools), rng.choice("abcd")
        if roll < 0.3:
            self.submit(tool, rng.randint(1, 3), tool if self.pooled else None)
        elif roll < 0.7 and self.running:
            self.now_s += rng.uniform(0, 1)
            self.done(rng.choice(list(self.running)))
        elif roll < 0.78 and self.queued:
            self.cancel(rng.choice(self.queued))
        elif roll < 0.84:
            self.set_node(node, rng.choice([0, 0, 2, 5]) if node in self.nodes else rng.randint(1, 6))
        elif roll < 0.87 and node in self.nodes:
            self.held[node] = rng.randint(0, 3)
            self.scheduler.resources.reserve(self.held[node], node)
        elif self.pooled:
            self.redeploy(tool)

    def check_nothing_idles(self):
        assert self.scheduler.usage.threads == sum(call.threads for call in self.running)
        # A worker that was taken away under its call, and a node that is over its budget, count against all.
        if any(call.pool and call.node not in self.slots[call.pool] for call in self.running):
            return
        places = [(call, node) for call in self.queued for node in self.nodes if self.has_worker(call, node)]
        if self.name not in ("per-core", "auto"):
            assert not places
        elif all(call.threads == 1 for call in self.queued):
            assert self.running or not places
            if self.name == "per-core" and all(self.spare(node) >= 0 for node in self.nodes):
                assert not any(self.spare(node) for _, node in places)

    def drain(self):
        """Workers come only where they are asked for. Whatever is starved keeps this from ending."""
        if not self.nodes:
            self.set_node("z", 2)
        for _ in range(3000):
            self.decide()
            for pool in self.slots:
                if wanted := self.scheduler.resources.demand(pool, list(self.nodes)):
                    slots = self.slots[pool]
                    self.resize(pool, {node: max(slots.get(node, 0), wanted[node]) for node in wanted})
            self.decide()
            self.now_s += 0.1
            if self.running:
                self.done(next(iter(self.running)))
            elif not self.queued and not self.asked:
                return
        pytest.fail("some calls never started")


@pytest.mark.parametrize("pooled", [False, True])
@pytest.mark.parametrize("name", POLICIES)
def test_budgets_hold_nothing_idles_and_everything_drains(name, pooled):
    for seed in range(60 if name in ("per-core", "auto") else 10):
        world = Turmoil(name, seed, pooled)
        for _ in range(120):
            world.event()
            world.decide()
            world.check_nothing_idles()
        world.drain()
        world.decide()
        scheduler = world.scheduler
        assert (scheduler.in_service, scheduler.waiting, scheduler.usage.threads) == (0, 0, 0)
        assert scheduler.usage.cores == sum(world.spare(node) for node in world.nodes)
        assert not any(scheduler.resources.demand(pool, world.nodes) for pool in world.slots)


@pytest.mark.parametrize("name", POLICIES)
def test_calls_go_to_uneven_nodes_in_proportion(name):
    cluster = Cluster(name, a=2, b=4, c=6)
    cluster.submit("quick", 6)
    cluster.decide()
    assert cluster.spread() == {"a": 1, "b": 2, "c": 3}


@pytest.mark.parametrize("name", POLICIES)
def test_calls_wait_while_there_is_no_node(name):
    cluster = Cluster(name, a=2)
    cluster.set_node("a", 0)
    calls = cluster.submit("quick", 2 if name == "microbatch" else 4)
    cluster.decide()
    assert not cluster.running
    cluster.set_node("b", 4)
    cluster.decide()
    assert list(cluster.running) == calls


@pytest.mark.parametrize("pooled", [False, True])
@pytest.mark.parametrize("name", ["per-core", "auto"])
def test_narrow_calls_do_not_starve_a_wide_one(name, pooled):
    """Under auto the narrow ones, being far shorter, would be the first to get any core that came free."""
    for seed in range(3):
        cluster, rng = Cluster(name, a=4, b=4, c=2), random.Random(seed)
        pools = {tool: tool if pooled else None for tool in ("fetch", "pair")}
        for pool in pools if pooled else ():
            cluster.resize(pool, dict.fromkeys(cluster.nodes, 6))

        def seconds(call, rng=rng):
            return rng.uniform(0.05, 0.15) if call.threads == 1 else 2.0

        def flood(cluster=cluster):
            cluster.submit("quick", max(0, 20 - len(cluster.queued)))

        for _ in range(3):
            cluster.play(cluster.now_s + 1, seconds, flood)
            (wide,) = cluster.submit("pair", pool=pools["pair"], threads=4)
            cluster.play(cluster.now_s + 7, seconds, flood)
            assert wide.state == "gone"


def test_a_wide_call_reserves_one_node_and_the_others_stay_full():
    cluster = Cluster("per-core", a=4, b=4, c=4)
    cluster.submit("quick", 12)
    cluster.decide()
    (wide,), _ = cluster.submit("wide"), cluster.submit("quick", 9)
    for node in "aabc":
        cluster.done(cluster.on(node)[0])
    cluster.decide()
    assert cluster.spread() == {"a": 2, "b": 4, "c": 4}
    for node in "ab":
        cluster.done(cluster.on(node)[0])
    cluster.decide()
    assert cluster.spread() == {"a": 1, "b": 4, "c": 4}
    cluster.done(cluster.on("a")[0])
    cluster.decide()
    assert cluster.on("a") == [wide]


def test_a_reserved_node_opens_when_its_call_is_cancelled():
    cluster = Cluster("per-core", a=2, b=2)
    cluster.submit("quick", 2)
    (pair,), (behind, last) = cluster.submit("pair"), cluster.submit("quick", 2)
    cluster.decide()
    assert (pair.node, behind.node, last.node) == (HOME, "b", HOME)
    cluster.cancel(pair)
    cluster.decide()
    assert last.node == "a"


@pytest.mark.parametrize("name", ["per-core", "auto"])
def test_calls_wider_than_any_node_take_one_node_each(name):
    cluster = Cluster(name, a=4, b=4, c=4)
    cluster.submit("huge", 5)
    cluster.decide()
    assert cluster.spread() == {"a": 1, "b": 1, "c": 1}


@pytest.mark.parametrize("name", ["per-core", "auto"])
def test_a_pool_on_one_node_holds_back_no_other(name):
    cluster = Cluster(name, a=2, b=4)
    cluster.resize("local", {"a": 8})
    cluster.submit("pair", 6, "local", threads=1)
    cluster.submit("quick", 6)
    cluster.decide()
    assert (cluster.spread("pair"), cluster.spread("quick")["b"]) == ({"a": 2}, 4)
    assert not cluster.scheduler.resources.worker_waits


def test_auto_spreads_computing_calls_among_many_that_wait():
    """The first calls that wait were placed as if they computed, and are still there."""
    cluster = Cluster("auto", a=4, b=4)
    cluster.resize("fetch", {"a": 50})
    first, *_ = cluster.submit("fetch", 30, "fetch")
    cluster.decide()
    cluster.now_s = 1.0
    cluster.done(first)
    cluster.decide()
    assert cluster.spread("fetch") == {"a": 29}
    cluster.submit("quick", 6)
    cluster.decide()
    assert cluster.spread("quick") == {"a": 3, "b": 3}


@pytest.mark.parametrize(
    ("name", "wanted"),
    [("fcfs", {"a": 3, "b": 9}), ("per-core", {"a": 2, "b": 6}), ("auto", {"a": 2, "b": 6})],
)
def test_workers_are_wanted_where_the_cores_are(name, wanted):
    cluster = Cluster(name, a=2, b=6)
    cluster.submit("fetch", 12, "cold")
    cluster.decide()
    assert cluster.scheduler.resources.demand("cold", "ab") == wanted
    assert cluster.scheduler.resources.demand("cold", ["a", "gone"]).keys() == {"a"}


def test_workers_for_calls_that_wait_are_spread_too():
    cluster = Cluster("auto", a=4, b=4)
    cluster.submit("fetch")
    cluster.play(1, lambda call: 1.0)
    cluster.submit("fetch", 8, "cold")
    cluster.decide()
    assert cluster.scheduler.resources.demand("cold", "ab") == {"a": 4, "b": 4}

"""Nodes, CPU prefill, DVFS, the KV rules and deadlines in one simulation."""

import dataclasses
import itertools
from collections import Counter

import pytest

import agentsched as ags
from agentsched.features.prefill.routing import CPU_PREFILL
from agentsched.features.prefill.sim import NO_HOST
from agentsched.profiling.measure import Together
from agentsched.sim import runs, sources

PROMPT = {"input_tokens": {"mean": 1500, "cv": 1}, "output_tokens": 40, "continues": True}
BRANCHES = [
    [{"tool": "wide", "cpu_s": {"mean": 1.0, "cv": 0.5}, "threads": 3, "bandwidth": 0.1, "idempotent": True}],
    [{"tool": "embed", "cpu_s": 0.2, "wait_s": 0.1, "max_batch": 4, "further_cost": 0.1}],
    [{"pause_s": 0.2}, {"input_tokens": 800, "output_tokens": 20}],
]
STEPS = [PROMPT, {"parallel": BRANCHES}, PROMPT]
CHURN = [
    {"name": "host"},
    {"name": "spot", "cores": 4, "left_s": 4.0},
    {"name": "late", "cores": 4, "speed": 0.5, "joined_s": 2.0},
]


class HalfClock:
    def choose(self, activity):
        return 0.5


def simulate(steps, policy, nodes, load, dvfs="off", deadline_s=None, **system):
    entry = {"name": "job", "steps": steps} | ({"deadline_s": deadline_s} if deadline_s else {})
    table = {"format": 1, "system": {"cores": 8, "nodes": nodes}, "load": load, "class": [entry]}
    scenario = sources.read_source(table)
    system = scenario.system.model_copy(update={"prefill_gflops": 4000.0, **system})
    scenario = dataclasses.replace(scenario, system=system, dvfs=dvfs)
    return runs.simulate(scenario, sources.policy_for(scenario, policy))


def cpu_prefills(result):
    return [span for span in result.spans if span.name == CPU_PREFILL]


@pytest.mark.parametrize("policy", ["fcfs", "per-core", "auto"])
@pytest.mark.parametrize("prefill", ["cpu", "auto"])
def test_one_node_is_one_machine_with_every_feature(policy, prefill):
    features = {"dvfs": "phase", "prefill": prefill, "kv": "ttl", "kv_tokens": 30_000}
    alone, cluster = (
        simulate(STEPS, policy, nodes, {"requests": 30, "concurrency": 20}, **features)
        for nodes in (1, [{"name": "only"}])
    )
    assert cpu_prefills(alone) and alone.summary["dvfs"]["changes"]
    assert [span._replace(node=None) for span in cluster.spans] == list(alone.spans)
    assert cluster.summary | {"nodes": None} == alone.summary


@pytest.mark.parametrize("policy", ["fcfs", "per-core", "comb", "auto"])
@pytest.mark.parametrize("deadline_s", [None, 0.3, 5.0])
def test_every_request_ends_once_whatever_is_combined(policy, deadline_s):
    for prefill, kv, load in itertools.product(
        ["cpu", "auto"], ["ttl", "workflow"], [{"rate": 8.0}, {"concurrency": 20}]
    ):
        features = {"prefill": prefill, "kv": kv, "kv_tokens": 30_000, "transfer_gbs": 2.0}
        result = simulate(STEPS, policy, CHURN, {"requests": 36, **load}, "phase", deadline_s, **features)
        assert [request.id for request in result.requests] == list(range(36))
        assert len({span.id for span in result.spans}) == len(result.spans)
        assert all(span.ready_s <= span.start_s <= span.end_s for span in result.spans)
        assert {span.node for span in cpu_prefills(result)} <= {"host"}
        assert not any(span.node == "spot" and span.end_s > 4.0 for span in result.spans)
        statuses = Counter(request.status for request in result.requests)
        assert bool(statuses["cancelled"] + statuses["rejected"]) == bool(deadline_s)
        for request in result.requests if deadline_s else ():
            assert request.finished_s <= request.arrival_s + deadline_s


@pytest.mark.parametrize(("gpus", "hosts"), [(1, "a"), (2, "ab")])
def test_prefills_run_on_the_servers_nodes_and_each_has_its_own_cap(gpus, hosts):
    nodes, steps = [{"name": name} for name in "abc"], [{"input_tokens": 2000, "output_tokens": 2}]
    limits = {"prefill": "cpu", "prefill_cap": 2, "prefill_threads": 1, "gpus": gpus}
    result = simulate(steps, "fcfs", nodes, {"requests": 12}, **limits)
    at_once = Counter(span.node for span in cpu_prefills(result) if span.start_s == 0)
    assert at_once == dict.fromkeys(hosts, 2)
    assert {span.node for span in cpu_prefills(result)} == set(hosts)
    assert result.summary["counts"]["completed"] == len(cpu_prefills(result)) == 12


def test_with_no_node_that_hosts_a_server_prompts_stay_on_the_gpu():
    nodes = [{"name": "a", "left_s": 500.0}, {"name": "b", "joined_s": 1.0}]
    result = simulate([PROMPT], "fcfs", nodes, {"requests": 3}, prefill="cpu")
    assert NO_HOST in result.summary["notes"]
    assert result.summary["counts"]["completed"] == 3 and not cpu_prefills(result)


def test_the_clock_slows_every_node_including_one_that_joins():
    nodes = [{"name": "a", "cores": 1}, {"name": "b", "cores": 1, "joined_s": 0.5}]
    result = simulate([{"tool": "t", "cpu_s": 1.0}], "per-core", nodes, {"requests": 2}, HalfClock())
    assert [(span.node, span.end_s) for span in result.spans] == [
        ("a", pytest.approx(2.0)),
        ("b", pytest.approx(2.5)),
    ]


@pytest.mark.parametrize(("deadline_s", "cpu_s"), [(0.1, 0.4), (1.5, None)], ids=["job", "transfer"])
def test_a_prefill_that_is_cut_short_keeps_its_cpu_time(deadline_s, cpu_s):
    steps, system = [{"input_tokens": 1000, "output_tokens": 2}], {"prefill": "cpu", "transfer_gbs": 0.01}
    (whole,) = cpu_prefills(simulate(steps, "fcfs", 1, {"requests": 1}, **system))
    (span,) = simulate(steps, "fcfs", 1, {"requests": 1}, deadline_s=deadline_s, **system).spans
    assert (span.kind, span.name, span.status) == ("prefill", CPU_PREFILL, "cancelled")
    assert span.cpu_s == pytest.approx(cpu_s or whole.cpu_s, rel=0.01)


def test_a_deadline_cancels_what_runs_and_rejects_what_waits():
    steps = [{"tool": "t", "cpu_s": 2.0}]
    result = simulate(steps, ags.Fcfs(n_max=1), 1, {"requests": 3}, deadline_s=3.0)
    assert [(each.status, each.finished_s, (each.error or "").split(":")[0]) for each in result.requests] == [
        ("completed", 2.0, ""),
        ("cancelled", 3.0, "TimeoutError"),
        ("rejected", 3.0, "Rejected"),
    ]
    assert [(span.status, span.cpu_s) for span in result.spans] == [("completed", 2.0), ("cancelled", 1.0)]
    assert result.summary["latency_s"]["total"]["mean"] == 2.0
    assert any("Deadlines ended 2 of the requests" in note for note in result.summary["notes"])


def test_a_batch_runs_on_while_one_of_its_requests_wants_it():
    step = {"tool": "t", "cpu_s": 1.0, "max_batch": 4, "further_cost": 0.0}
    classes = [{"name": "hasty", "deadline_s": 0.5, "steps": [step]}, {"name": "patient", "steps": [step]}]
    table = {"format": 1, "system": {"cores": 1}, "load": {"requests": 2}, "class": classes}
    result = ags.simulate(table, policy=Together())
    assert sorted((each.status, each.finished_s) for each in result.requests) == [
        ("cancelled", 0.5),
        ("completed", 1.0),
    ]
    assert sorted((span.status, span.end_s) for span in result.spans) == [("cancelled", 1), ("completed", 1)]


@pytest.mark.parametrize("policy", ["fcfs", "per-core", "comb", "auto"])
@pytest.mark.parametrize(("rate", "overloaded"), [(4.0, False), (12.0, True)])
def test_work_that_deadlines_drop_still_shows_overload(policy, rate, overloaded):
    steps = [{"tool": "t", "cpu_s": 0.25}] * 4
    result = simulate(steps, policy, 1, {"requests": 300, "rate": rate}, deadline_s=2.0)
    assert result.summary["overloaded"] == overloaded

"""Nodes in the simulator: against one machine, queueing theory, and cases worked out by hand."""

import json
import random
from collections import Counter

import pytest

import agentsched as ags
from agentsched.cli.main import main
from agentsched.experiments.benchmarks import theory
from agentsched.gpu.profile import GpuProfile, StepTime, dump_profile

POLICIES = ["fcfs", "per-core", "microbatch", "comb", "mas", "auto"]
ANSWER = {"input_tokens": 200, "output_tokens": 30}
VARIED = [
    {"tool": "fetch", "wait_s": {"mean": 0.3, "cv": 1}, "cpu_s": 0.01, "idempotent": True},
    {
        "parallel": [
            [{"tool": "wide", "cpu_s": {"mean": 1.0, "cv": 0.5}, "threads": 3, "bandwidth": 0.4}],
            [{"tool": "embed", "cpu_s": {"mean": 0.2, "cv": 0.5}, "max_batch": 4, "further_cost": 0.1}],
            [{"pause_s": 0.2}, {"tool": "locked", "cpu_s": {"mean": 0.2, "cv": 1}, "gil": 0.5}],
            [{"input_tokens": 3000, "output_tokens": 60, "continues": True}],
        ]
    },
    ANSWER | {"continues": True},
]


def scenario(steps, nodes, requests=1, load=None, **system):
    return {
        "format": 1,
        "system": {"cores": 2, "nodes": nodes, **system},
        "load": {"requests": requests, **(load or {})},
        "class": [{"name": "job", "steps": steps}],
    }


def work(cpu_s, name="work", **keys):
    return {"tool": name, "cpu_s": cpu_s, **keys}


def outcomes(result):
    return [(request.status, pytest.approx(request.finished_s)) for request in result.requests]


@pytest.fixture
def gpu(tmp_path):
    """Every step takes 10 ms."""

    def make(**host):
        host = {"host_cores": 0, "tokenize_s": 0, "detokenize_s": 0} | host
        (path := tmp_path / "gpu.toml").write_text(dump_profile(GpuProfile("flat", StepTime(0.01), **host)))
        return str(path)

    return make


@pytest.mark.parametrize("policy", POLICIES)
def test_a_cluster_of_one_node_is_one_machine(policy):
    machine = {"cores": 6, "contention": 0.1, "background_cores": 0.2, "idle_worker_cores": 0.002}
    alone, cluster = (
        ags.simulate(scenario(VARIED, nodes, 60, {"rate": 3.0}, **machine), policy=policy)
        for nodes in (1, [{"name": "only"}])
    )
    assert cluster.requests == alone.requests
    assert [span._replace(node=None) for span in cluster.spans] == list(alone.spans)
    assert {span.node for span in cluster.spans if span.kind == "tool"} == {"only"}
    assert cluster.summary | {"nodes": None} == alone.summary


def test_under_per_core_equal_nodes_are_one_queue():
    """Four nodes of one core are M/M/4, and serve each request just when one machine of four would."""
    source = theory.scenario(4, 0.7, 1.0, 8000)
    alone, cluster = (ags.simulate(source, policy="per-core", **on) for on in ({}, {"nodes": 4, "cores": 1}))
    assert cluster.summary["latency_s"]["total"] == pytest.approx(alone.summary["latency_s"]["total"])
    mean_s = cluster.summary["latency_s"]["total"]["mean"]
    assert mean_s == pytest.approx(theory.expected_s(4, 0.7, "per-core"), rel=0.08)
    assert (cluster.environment["cores"], cluster.environment["nodes"]) == (4, 4)
    assert cluster.summary["energy_j"]["cpu"] == pytest.approx(alone.summary["energy_j"]["cpu"])


def test_a_call_cannot_use_the_cores_of_another_node():
    assert outcomes(ags.simulate(scenario([work(1)], 2, 3, cores=1), policy="fcfs")) == [
        ("completed", 2),
        ("completed", 1),
        ("completed", 2),
    ]
    result = ags.simulate(scenario([work(8, threads=8)], 2, 2), policy="per-core")
    assert outcomes(result) == [("completed", 4)] * 2
    assert [span.threads for span in result.spans] == [8, 8]


def test_each_node_has_its_own_speed_lock_and_memory():
    nodes = [{"name": "slow", "cores": 1, "speed": 0.5}, {"name": "fast", "cores": 1, "speed": 2}]
    spans = ags.simulate(scenario([work(4)], nodes, 2, cpu_speed=2), policy="fcfs").spans
    assert {span.node: span.end_s for span in spans} == {"slow": 4, "fast": 1}
    for limit in ("gil", "bandwidth"):
        result = ags.simulate(scenario([work(1, **{limit: 1})], 2, 4), policy="fcfs")
        assert result.summary["makespan_s"] == pytest.approx(2)


@pytest.mark.parametrize(
    ("keys", "outcome"),
    [({}, ("failed", 1)), ({"idempotent": True}, ("completed", 6)), ({"gil": 0.1}, ("completed", 6))],
)
def test_a_lost_call_runs_again_only_if_its_tool_is_idempotent(keys, outcome):
    source = scenario([work(3, **keys)], [{"cores": 1}, {"cores": 1, "left_s": 1}], 2)
    result = ags.simulate(source, policy="per-core")
    assert outcomes(result) == [("completed", 3), outcome]
    lost, *again = (span for span in result.spans if span.request == 1)
    assert (lost.status, lost.node, lost.end_s, lost.cpu_s) == ("failed", "node-2", 1, 1)
    assert [(span.after, span.node) for span in again] == [((lost.id,), "node-1")] * bool(keys)
    assert "The node node-2 was lost at 1 s, with 1 running call." in result.summary["notes"]


def test_a_call_runs_at_most_twice():
    nodes = [{"left_s": 1}, {"joined_s": 2, "left_s": 3}, {"joined_s": 3}]
    result = ags.simulate(scenario([work(1, wait_s=1.5, idempotent=True)], nodes), policy="auto")
    assert outcomes(result) == [("failed", 3)]
    assert "second attempt" in result.requests[0].error
    assert [(span.start_s, span.end_s) for span in result.spans] == [(0, 1), (2, 3)]


def test_a_failed_request_stops_its_other_calls(gpu):
    branches = [[work(9, "kept")], [work(9, "lost")], [{"input_tokens": 1, "output_tokens": 900}]]
    source = scenario([{"parallel": branches}, work(1, "never")], [{}, {"left_s": 1.005}], gpu=gpu())
    result = ags.simulate(source, policy="fcfs")
    assert {(span.name, span.kind): (span.status, span.end_s) for span in result.spans} == {
        ("lost", "tool"): ("failed", 1.005),
        ("kept", "tool"): ("cancelled", 1.005),
        ("llm", "prefill"): ("completed", 0.01),
        ("llm", "decode"): ("cancelled", 1.005),
    }
    assert result.summary["utilization"] == pytest.approx({"cpu": 0.5, "gpu": 1}, rel=0.01)


@pytest.mark.parametrize("load", [{}, {"rate": 5.0}, {"concurrency": 3}])
@pytest.mark.parametrize("policy", POLICIES)
def test_requests_fail_once_no_node_is_left(policy, load):
    source = scenario([work(0.7, idempotent=True), ANSWER], [{"left_s": 2}], 50, load)
    result = ags.simulate(source, policy=policy)
    counts = result.summary["counts"]
    assert counts["completed"] == 50 - counts["failed"] <= 5
    assert {r.error for r in result.requests if r.error} == {"ToolError: no node is left to run work"}
    assert f"No node was left, so {counts['failed']} of the requests failed." in result.summary["notes"]
    assert not result.summary["overloaded"]


@pytest.mark.parametrize("policy", POLICIES)
def test_every_request_is_accounted_for_however_nodes_come_and_go(policy):
    statuses = Counter()
    for seed in range(12):
        rng = random.Random(seed)
        nodes = [{"cores": rng.randint(1, 5), "left_s": rng.choice([None, 3, 6])} for _ in range(3)]
        nodes += [{"joined_s": (at_s := rng.uniform(1, 9)), "left_s": at_s + 1} for _ in range(seed % 4)]
        load = rng.choice([{}, {"rate": 3.0, "warmup_s": 1}, {"concurrency": 5}]) | {"seed": seed}
        kv = rng.choice(["lru", "ttl", "workflow"])
        result = ags.simulate(scenario(VARIED, nodes, 25, load, kv=kv, gpus=2), policy=policy)
        summary = result.summary
        assert summary["counts"]["offered"] + summary["warmup_requests"] == 25
        assert 0 <= summary["utilization"]["cpu"] <= 1
        assert "workers" not in (summary["learned"] or {}).get("held_s", {})
        stays = {node["name"]: (node["joined_s"], node["left_s"] or 1e9) for node in summary["nodes"]}
        for span in result.spans:
            statuses[span.kind, span.status] += 1
            if span.kind == "tool":
                assert stays[span.node][0] <= span.start_s <= span.end_s <= stays[span.node][1]
    assert all(statuses[key] for key in [("tool", "failed"), ("tool", "cancelled"), ("decode", "cancelled")])


def test_utilisation_and_energy_count_the_cores_that_were_there():
    nodes = [
        {"cores": 1},
        {"cores": 3, "joined_s": 2, "left_s": 6},
        {"joined_s": 50},
        {"cores": 2, "left_s": 60},
    ]
    result = ags.simulate(scenario([work(10)], nodes), power={"core_idle_w": 1, "core_busy_w": 5})
    core_s = 10 + 3 * 4 + 2 * 10
    assert result.summary["utilization"]["cpu"] == pytest.approx(10 / core_s)
    assert result.summary["energy_j"]["cpu"] == pytest.approx(core_s + 5 * 10)
    assert result.environment["cores"] == 3
    assert result.summary["nodes"] == [
        {"name": "node-1", "cores": 1, "joined_s": 0.0, "left_s": None},
        {"name": "node-4", "cores": 2, "joined_s": 0.0, "left_s": None},
        {"name": "node-2", "cores": 3, "joined_s": 2.0, "left_s": 6.0},
    ]


def test_llm_servers_are_dealt_over_the_nodes_that_stay(gpu):
    nodes = [{"name": "spot", "left_s": 99}, {"name": "a"}, {"name": "b"}]
    steps = [work(1), ANSWER]
    for gpus, calls in [(1, {"spot": 2, "a": 1, "b": 2}), (2, {"spot": 2, "a": 1, "b": 1})]:
        result = ags.simulate(scenario(steps, nodes, 6, gpu=gpu(host_cores=1), gpus=gpus), policy="per-core")
        assert Counter(span.node for span in result.spans if span.start_s == 0) == calls
    # 200 tokens take 2 s to read, on the one core that the server leaves of its node.
    source = scenario([ANSWER], nodes, 2, gpu=gpu(host_cores=1, tokenize_s=0.01))
    assert ags.simulate(source).summary["makespan_s"] == pytest.approx(4.3)
    assert ags.simulate(source, nodes=[{"left_s": 99}]).summary["makespan_s"] == pytest.approx(0.3)


@pytest.mark.parametrize(
    ("second", "overloaded"),
    [
        ([{}], False),
        ([{"left_s": 140}], True),
        ([{"joined_s": 140}], False),
        ([{"name": "b", "left_s": 100}, {"name": "b", "joined_s": 120}], False),
    ],
)
def test_overload_is_judged_on_the_nodes_that_remain(second, overloaded):
    source = scenario([work(1, idempotent=True)], [{}, *second], 600, {"rate": 3.0})
    assert ags.simulate(source, policy="per-core").summary["overloaded"] is overloaded


LISTED = """
format = 1
load = { requests = 40, rate = 2.0 }
class = [{ name = "job", steps = [{ tool = "work", cpu_s = { mean = 2, cv = 0.3 }, idempotent = true }] }]

[[system.nodes]]
name = "head"
cores = 2

[[system.nodes]]
name = "<spot>"
cores = 4
left_s = 6

[[system.nodes]]
name = "<spot>"
cores = 3
joined_s = 11
"""


@pytest.fixture
def folder(tmp_path, capsys):
    (source := tmp_path / "listed.toml").write_text(LISTED)
    assert main(["simulate", str(source), "--policy", "per-core", "--out", str(tmp_path / "out")]) == 0
    assert "(simulated, 6 cores on 2 nodes at the start)" in capsys.readouterr().out
    return tmp_path / "out"


@pytest.mark.parametrize("real", [False, True])
def test_a_run_folder_is_replayed_on_its_nodes(folder, real):
    stored = json.loads((folder / "summary.json").read_text())
    if real:
        stored["environment"] = {"cores": 6}
        (folder / "summary.json").write_text(json.dumps(stored))
    (run,), replay = stored["runs"], ags.simulate(folder).summary
    assert run["stages"][0]["calls"] == replay["stages"][0]["calls"] > 40
    assert replay["latency_s"]["total"] == pytest.approx(run["latency_s"]["total"])
    assert replay["utilization"]["cpu"] == pytest.approx(run["utilization"]["cpu"])

    def sizes(**settings):
        return [node["cores"] for node in ags.simulate(folder, **settings).summary["nodes"] or ()]

    assert [sizes(), sizes(cores=8), sizes(nodes=3), sizes(nodes=1)] == [[2, 4, 3], [8] * 3, [2] * 3, []]


def test_the_report_names_the_nodes(folder):
    assert main(["report", str(folder)]) == 0
    page = (folder / "report.html").read_text(encoding="utf-8")
    assert "6 cores on 2 nodes at the start" in page
    assert "The node &lt;spot&gt; was lost at 6 s" in page
    assert "the cores of all nodes" in page


@pytest.mark.parametrize("nodes", [7, [3], [{"name": "a"}], [{"name": "a", "cores": "2", "joined_s": 0}]])
def test_a_damaged_list_of_nodes_is_refused(folder, capsys, nodes):
    stored = json.loads((folder / "summary.json").read_text())
    stored["runs"][0]["nodes"] = nodes
    (folder / "summary.json").write_text(json.dumps(stored))
    for command in ("simulate", "report"):
        assert main([command, str(folder)]) == 2
        assert "node" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"nodes": 0}, "nodes must be a whole number from 1 to 4,096"),
        ({"nodes": []}, "at least one that is there from the start"),
        ({"nodes": [{"joined_s": 1}]}, "at least one that is there from the start"),
        ({"nodes": [{}] * 5000}, "over the limit of 4,096"),
        ({"nodes": [{}, {"joined_s": 2, "left_s": 2}]}, "node 2: left_s must be a number above 2"),
        ({"nodes": [{"speed": float("nan")}]}, "speed must be a number"),
        ({"nodes": [{"core": 2}]}, "cores"),
        ({"nodes": [{"name": "a", "left_s": 2}, {"name": "a", "joined_s": 1}]}, "at the same time"),
    ],
)
def test_bad_settings_are_refused(settings, cause):
    with pytest.raises(ags.InputError, match=cause):
        ags.simulate(scenario([work(1), ANSWER], 2), **settings)

"""Seeded simulations against their saved results, so that no change moves a figure unnoticed.

After a change that is meant to move them, refresh the file and read its diff:

    python tests/sim/test_saved_results.py
"""

import json
import math
import random
import tempfile
from pathlib import Path

import pytest

import agentsched as ags

SAVED = Path(__file__).with_name("saved_results.json")
TRACE = "a trace"
POLICIES = ["fcfs", "per-core", "microbatch", "comb", "mas", "auto"]
ANSWER = {"input_tokens": 200, "output_tokens": 30, "continues": True}
BRANCHES = [
    [{"tool": "wide", "cpu_s": {"mean": 1.0, "cv": 0.5}, "threads": 3, "bandwidth": 0.4, "idempotent": True}],
    [{"tool": "embed", "cpu_s": {"mean": 0.2, "cv": 0.5}, "max_batch": 4, "further_cost": 0.1}],
    [{"pause_s": 0.2}, {"tool": "locked", "cpu_s": {"mean": 0.2, "cv": 1}, "gil": 0.5}],
    [{"input_tokens": 3000, "output_tokens": 600, "continues": True}],
]
FETCH = {"tool": "fetch", "wait_s": {"mean": 0.3, "cv": 1}, "cpu_s": 0.01, "idempotent": True}
GRAPH = [FETCH, {"parallel": BRANCHES}, ANSWER]
PROMPT = [{"input_tokens": {"mean": 1500, "cv": 1.5}, "output_tokens": 20}, FETCH, ANSWER]
CHURN = [
    {"name": "a"},
    {"name": "b", "cores": 2, "speed": 0.5, "left_s": 6.0},
    {"name": "c", "joined_s": 4.0, "left_s": 11.0},
    {"name": "d", "joined_s": 9.0},
]


def scenario(*classes, **system):
    classes = [{"name": f"class{number}", "steps": steps} for number, steps in enumerate(classes)]
    return {"format": 1, "system": {"cores": 6, **system}, "load": {"requests": 60}, "class": classes}


def cases():
    agents = {"requests": 40, "cores": 8}
    tight = {"requests": 40, "cores": 4, "rate": 1.0, "kv_tokens": 30_000}
    prompts = scenario(PROMPT, cores=32, prefill_gflops=2000.0)
    undeclared = scenario([{"tool": "t", "cpu_s": 0.01}, ANSWER], [{"tool": "u", "cpu_s": 1.0}], cores=4)
    for name, source, policies, settings in [
        ("batch", "swe_agent", POLICIES, agents),
        ("mix", "web_langchain:1,chat:2", POLICIES, {"requests": 60, "cores": 8, "rate": 4.0}),
        ("closed", "rag_haystack", ["comb", "auto"], agents | {"concurrency": 12}),
        ("warm-up", "chemcrow", ["fcfs", "auto"], agents | {"rate": 0.5, "warmup_s": 20.0}),
        ("replicas", "swe_agent", ["fcfs", "auto"], agents | {"gpus": 3, "cores": 16, "rate": 2.0}),
        ("graph", scenario(GRAPH, contention=0.1), ["per-core", "auto"], {"rate": 3.0}),
        ("undeclared", undeclared, ["mas", "auto"], {"rate": 8.0}),
        ("kv ttl", "swe_agent", ["per-core", "auto"], tight | {"kv": "ttl"}),
        ("kv workflow", "swe_agent", ["per-core", "auto"], tight | {"kv": "workflow"}),
        ("prefill cpu", prompts, ["fcfs", "auto"], {"prefill": "cpu", "rate": 4.0}),
        ("prefill auto", prompts, ["per-core", "auto"], {"prefill": "auto", "rate": 30.0}),
        ("dvfs phase", "toolformer", ["comb", "auto"], agents | {"rate": 0.5, "dvfs": "phase"}),
        ("dvfs slack", "swe_agent", ["comb", "auto"], tight | {"dvfs": "slack", "dvfs_target_s": 90.0}),
        ("coalescing", scenario(BRANCHES[1], cores=2), ["auto"], {"rate": 20.0}),
        ("nodes", "swe_agent", ["comb", "auto"], agents | {"nodes": 3, "cores": 4}),
        ("churn", scenario(GRAPH, nodes=CHURN), ["fcfs", "per-core", "auto"], {"rate": 4.0}),
        ("no node left", scenario(GRAPH, nodes=CHURN[1:3]), ["per-core"], {"rate": 4.0}),
        ("waiting tools", scenario([{"tool": "t", "wait_s": 3.0, "cpu_s": 0.3}], cores=4), ["auto"], {}),
        ("no prompts", scenario(PROMPT[:2] * 2, gpus=2, prefix_cache=False), ["auto"], {"rate": 8.0}),
        ("trimming", "swe_agent", ["auto"], agents | {"trim_share": 0.5}),
        ("trace", TRACE, ["fcfs", "auto"], {"kv_tokens": 40_000}),
    ]:
        for policy in policies:
            yield f"{name}, {policy}", (source, {"policy": policy, "seed": 7, **settings})


CASES = dict(cases())


def write_trace(path):
    rng = random.Random(1)
    with path.open("w") as file:
        for number in range(60):
            first, blocks = 100 * rng.randrange(6), rng.randint(1, 12)
            sizes = {"input_length": 512 * blocks, "output_length": rng.randint(10, 300)}
            row = {"timestamp": 150 * number, **sizes, "hash_ids": list(range(first, first + blocks))}
            print(json.dumps(row), file=file)
    return path


def figures(name, folder):
    source, settings = CASES[name]
    result = ags.simulate(write_trace(folder / "trace.jsonl") if source == TRACE else source, **settings)
    summary, spans = result.summary, result.spans
    found = {
        **{status: count for status, count in summary["counts"].items() if count},
        **{key: summary[key] for key in ("makespan_s", "throughput_rps", "overloaded", "preemptions")},
        **{f"{key}_s": summary["latency_s"]["total"][key] for key in ("mean", "p90")},
        **{f"{device}_use": share for device, share in summary["utilization"].items()},
        "cpu_j": summary["energy_j"]["cpu"],
        "hit_rate": (summary["kv"] or {}).get("hit_rate"),
        "cpu_prefills": (summary["prefill"] or {}).get("on_cpu"),
        "mean_clock": (summary["dvfs"] or {}).get("mean_clock"),
        "spans": len(spans),
        "batched": sum(span.together > 1 for span in spans),
        "span_checksum": math.fsum(
            span.ready_s + 2 * span.start_s + 3 * span.end_s + (span.cpu_s or 0) + (span.threads or 0)
            for span in spans
        ),
    }
    return {key: float(f"{value:.9g}") for key, value in found.items() if value}


@pytest.mark.parametrize("name", CASES)
def test_a_seeded_simulation_gives_its_saved_figures(name, tmp_path):
    assert figures(name, tmp_path) == pytest.approx(json.loads(SAVED.read_text())[name], rel=1e-7)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        lines = [f"{json.dumps(name)}: {json.dumps(figures(name, Path(scratch)))}" for name in CASES]
    SAVED.write_text("{\n" + ",\n".join(lines) + "\n}\n")

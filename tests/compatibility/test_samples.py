"""Files that version 0.1 wrote still open, and nothing in them is lost. A sample is never edited or remade.

A new version of a format gets a new sample beside the old.
"""

import json
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import numpy as np
import pytest

import agentsched as ags
from agentsched.cli.main import main
from agentsched.features.speculation.runtime.pattern_file import read_patterns, write_patterns
from agentsched.formats.scenario_file import read_scenario
from agentsched.formats.stored import read_folder
from agentsched.gpu.profile import dump_profile, load_profile
from agentsched.workloads.rag_haystack import cache, flat_file

SAMPLES = Path(__file__).with_name("samples")
RESULTS = {"real": (["comb"], "emulated-llm", 4), "simulated": (["fcfs", "auto"], "simulated", 3)}


def holds(now, then):
    """Whether `now` has all that `then` has. It may have more keys."""
    if isinstance(then, dict):
        return all(key in now and holds(now[key], value) for key, value in then.items())
    if isinstance(then, list):
        return len(now) == len(then) and all(map(holds, now, then))
    return now == then


def rows(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.mark.parametrize("name", RESULTS)
def test_every_field_of_a_result_is_read(name):
    stored, (policies, basis, requests) = read_folder(SAMPLES / name), RESULTS[name]
    assert stored.policies == policies
    for policy in policies:
        assert (stored.runs[policy]["basis"], stored.runs[policy]["counts"]["offered"]) == (basis, requests)
        read = [record._asdict() | {"class": record.name} for record in stored.each_request(policy)]
        assert len(read) == requests
        assert holds(read, rows(SAMPLES / name / policy / "requests.jsonl"))
        spans = [span._asdict() for span in stored.each_span(policy)]
        assert holds(spans, rows(SAMPLES / name / policy / "spans.jsonl"))


@pytest.mark.parametrize("name", RESULTS)
def test_a_result_is_replayed_and_reported(tmp_path, name):
    replayed = ags.simulate(SAMPLES / name, policy="fcfs")
    assert replayed.summary["counts"]["completed"] == 3
    assert {span.name for span in replayed.spans if span.kind == "tool"} == {"words", "weigh"}
    assert main(["report", str(SAMPLES / name), "--out", str(tmp_path)]) == 0
    assert "weigh" in (tmp_path / "report.html").read_text(encoding="utf-8")


def test_a_summary_written_today_has_every_old_key(tmp_path):
    ags.simulate(SAMPLES / "scenario.toml", policy="fcfs", requests=3, rate=2, out=tmp_path)
    now, then = (
        json.loads((path / "summary.json").read_text()) for path in (tmp_path, SAMPLES / "simulated")
    )

    def keys(value, at=""):
        for key, item in value.items() if isinstance(value, dict) else ():
            yield f"{at}.{key}"
            yield from keys(item[0] if isinstance(item, list) and item else item, f"{at}.{key}")

    assert set(keys(then)) - set(keys(now)) == set()


def test_the_scenario_from_profile():
    table, scenario = (
        tomllib.loads((SAMPLES / "scenario.toml").read_text()),
        read_scenario(SAMPLES / "scenario.toml"),
    )
    assert holds(dict(scenario.system), table["system"])
    assert scenario.requests == table["load"]["requests"]
    (entry,) = scenario.classes
    programs = entry.programs(0)
    first, *rest = (next(programs).steps for _ in range(3))
    assert [step[:3] for step in first[:2]] == [("words", 0.00176, 0.0248), ("weigh", 0.00437, 0.0183)]
    assert (first[2][:2], [len(steps) for steps in rest]) == ((11, 3), [4, 4])


def test_a_result_from_a_cluster_keeps_its_nodes(tmp_path):
    stored = read_folder(SAMPLES / "cluster")
    names = {node["name"] for node in stored.runs["per-core"]["nodes"]}
    assert {span.node for span in stored.each_span("per-core") if span.kind == "tool"} == names
    replayed = ags.simulate(SAMPLES / "cluster", policy="per-core")
    assert len(names) == 2 and {node["name"] for node in replayed.summary["nodes"]} == names
    assert main(["report", str(SAMPLES / "cluster"), "--out", str(tmp_path)]) == 0


def test_the_scenario_with_nodes():
    result = ags.simulate(SAMPLES / "nodes.toml", policy="per-core")
    # The second call is lost with its node, and runs again on the slow one after the first.
    assert [request.finished_s for request in result.requests] == pytest.approx([2.0, 4.0])
    assert (result.spans[0].node, result.spans[0].status) == ("spot", "failed")


def test_the_gpu_profile_from_calibrate():
    path = SAMPLES / "gpu.toml"
    assert holds(tomllib.loads(dump_profile(load_profile(path))), tomllib.loads(path.read_text()))
    # It was fitted to a sweep in which one client with 512 tokens saw 10.1 ms a token.
    assert load_profile(path).step.step_s(1, 544) == pytest.approx(0.0101, rel=0.1)


def test_the_patterns_from_speculation(tmp_path):
    write_patterns(tmp_path, read_patterns(SAMPLES / "real"), store_text=True)
    now, then = (
        json.loads((path / "patterns.json").read_text()) for path in (tmp_path, SAMPLES / "real/comb")
    )
    assert then["contexts"]
    assert holds(now, json.loads(json.dumps(then), parse_float=lambda text: pytest.approx(float(text))))


def test_the_plan():
    plan = ags.Plan(json.loads((SAMPLES / "plan.json").read_text()))
    assert plan.feasible
    assert (plan.best["cores"], plan.best["gpus"], plan.best["policy"]) == (1, 1, "comb")
    assert "comb" in repr(plan)
    assert plan.figure().axes


def test_the_index_is_used_and_not_rebuilt(tmp_path):
    root = shutil.copytree(SAMPLES / "index", tmp_path / "index")
    (root / "corpus.sample").touch()  # An entry that has been idle for a month is removed.
    entry = cache.open_entry(root, "corpus", "sample", lambda _: pytest.fail("it was built again"))
    assert np.array_equal(flat_file.read(entry.folder / "index.faiss")[:2], np.eye(2, 384))
    # FAISS must not share a process with torch.
    code = (
        "import sys; from agentsched.workloads.rag_haystack.index_search import Searcher;"
        "print(Searcher(sys.argv[1], 2)([0, 1] + [0] * 382))"
    )
    found = subprocess.check_output([sys.executable, "-c", code, entry.folder / "index.faiss"], text=True)
    assert found == "[(1, 1.0), (0, 0.0)]\n"

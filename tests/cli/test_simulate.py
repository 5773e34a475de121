import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from agentsched.cli.main import main

TRACES = Path(__file__).parents[3] / "shared/data/traces"
SCENARIO = """format = 1
[system]
cores = 2
[policy]
name = "microbatch"
b_cap = 2
[[class]]
name = "job"
steps = [{ tool = "work", cpu_s = 1.0 }]
"""


@pytest.fixture
def simulate(capsys):
    def call(*words):
        assert main(["simulate", *map(str, words), "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    return call


@pytest.fixture
def scenario(tmp_path):
    (path := tmp_path / "my scenario.txt").write_text(SCENARIO)
    return path


def test_flags_win_over_the_scenario(simulate, scenario):
    (run,) = simulate(scenario, "--requests", 4)["runs"]
    assert (run["policy"], run["basis"], run["limits"], run["makespan_s"]) == (
        "microbatch",
        "simulated",
        {"b_cap": 2},
        2,
    )
    runs = simulate(scenario, "--requests", 4, "--cores", 4, "--b-cap", 1, "--policy", "fcfs,comb")["runs"]
    assert [run["makespan_s"] for run in runs] == [1, 4]


def test_a_folder_that_a_killed_run_left_can_be_simulated(simulate, scenario, tmp_path):
    simulate(scenario, "--requests", 4, "--out", out := tmp_path / "out")
    assert (out / "timeline.png").exists()
    log = out / "microbatch/requests.jsonl"
    log.write_text(log.read_text()[:-20])
    assert simulate(out)["runs"][0]["counts"]["offered"] == 3


def test_a_damaged_folder_is_named_with_its_line(simulate, scenario, tmp_path, capsys):
    simulate(scenario, "--requests", 4, "--out", out := tmp_path / "out")
    log = out / "microbatch/spans.jsonl"
    log.write_text(log.read_text().replace('"cpu_s": 1.0', '"cpu_s": -1.0'))
    assert main(["simulate", str(out)]) == 2
    assert "spans.jsonl, line 1: cpu_s must be" in capsys.readouterr().err


def test_a_trace_is_cut_or_repeated_only_with_a_note(simulate, tmp_path):
    rows = "".join(f"2024-01-01 00:00:0{second},300,10\n" for second in range(4))
    (path := tmp_path / "trace").write_text("TIMESTAMP,ContextTokens,GeneratedTokens\n" + rows)
    assert "Only the first 2 of the 4" in str(simulate(path, "--requests", 2)["runs"][0]["notes"])
    (run,) = simulate(path, "--requests", 8)["runs"]
    assert "repeated to make 8" in str(run["notes"]) and 7 < run["makespan_s"] < 8


@pytest.mark.skipif(not TRACES.exists(), reason="needs the public traces")
@pytest.mark.parametrize(
    ("name", "requests"), [("mooncake_conversation.jsonl", 3000), ("weka", 48), ("otel/agno.json", 1)]
)
def test_public_traces_are_accounted_for_whole(simulate, name, requests):
    counts = simulate(TRACES / name, "--policy", "fcfs", "--kv-tokens", 100_000)["runs"][0]["counts"]
    assert counts["completed"] + counts["rejected"] == counts["offered"] == requests
    assert (counts["rejected"] > 0) == (requests > 1)


def test_a_name_that_the_locale_cannot_print_is_escaped(scenario):
    scenario.write_text(SCENARIO.replace("work", "café"), encoding="utf-8")
    command = [sys.executable, "-m", "agentsched", "simulate", scenario, "--requests", "1"]
    assert rb"caf\xe9" in subprocess.check_output(command, env=os.environ | {"PYTHONIOENCODING": "ascii"})

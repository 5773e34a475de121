"""The real half of `bench policies`: plain Ray, runs that are kept, and the arithmetic of the report."""

import argparse
import subprocess
import sys
import time

import pytest

from agentsched.experiments.benchmarks import _policy_real, _rig
from agentsched.experiments.benchmarks._neighbours import Neighbours
from agentsched.policies.per_core import PerCore
from agentsched.scenario.arrivals import Load


@pytest.mark.usefixtures("cluster")
def test_plain_ray_gives_the_same_outputs_and_a_kept_run_is_not_made_again(tmp_path, monkeypatch):
    monkeypatch.setattr(_rig, "MOST_NEIGHBOURS", 2.0)
    words = ["toolformer", "--requests", 3, "--llm", "emulated", "--max-tokens", 2]
    with _rig.Rig(tmp_path, words) as rig:
        plain, ours = rig.run("a", None, Load()), rig.run("b", PerCore(), Load())
    assert (plain["policy"], plain["counts"]["completed"]) == ("plain-ray", 3)
    assert plain["outputs"] == ours["outputs"]
    assert all("result" in output["calls"][0] for output in plain["outputs"])
    with _rig.Rig(tmp_path, words) as rig:
        assert rig.run("a", None, Load()) == plain


def test_our_own_children_are_not_neighbours(monkeypatch):
    monkeypatch.setattr("agentsched.host.load.CoreWatch.busy_cores", lambda self: 1.0)
    monkeypatch.setattr(f"{Neighbours.__module__}.allowed_cpus", lambda: [0, 1])
    idle, busy = Neighbours(1), Neighbours(1)
    idle.begin()
    time.sleep(0.5)
    idle.add_request(None)
    busy.begin()
    start_s = time.monotonic()
    subprocess.run([sys.executable, "-c", "import time\nwhile time.process_time() < 0.4: pass"], check=True)
    own_cores = 0.4 / (time.monotonic() - start_s)
    busy.add_request(None)
    assert idle.share == pytest.approx(0.5, abs=0.15)
    assert busy.share <= (1 - 0.8 * own_cores) / 2


def test_ratios_are_taken_within_a_round_and_misses_are_said(tmp_path, monkeypatch):
    def run(self, name, policy, load):
        number, label = name.split("-", 1)
        seconds = {"per-core": 6, "auto": 4, "plain-ray": 6.25}.get(label, 5) * (1 + int(number))
        latency = {"latency_s": {"total": dict.fromkeys(("mean", "p50", "p90", "p99"), seconds)}}
        outputs = [label == "without-order"]
        return {**latency, "classes": {"rag": latency}, "outputs": outputs, "tries": 1, "neighbours": None}

    monkeypatch.setattr(_rig.Rig, "run", run)
    _policy_real.add_arguments(parser := argparse.ArgumentParser())
    args = parser.parse_args(["--cases", "rag", "--rounds", "3", "--ablation-rounds", "1"])
    report = _policy_real.measure(tmp_path, args)
    case = report["cases"]["rag"]
    assert case["gain"] == {"ratio": 1.5, "least": 2.0, "met": False}
    assert (case["plain_ray"]["gap"], case["plain_ray"]["met"]) == (pytest.approx(-0.04), True)
    assert case["rows"]["without-order"]["over_auto"] == 1.25
    text = _policy_real.render(report)
    assert "1.50x, of at least 2x: MISSED" in text and "1 outputs differ" in text

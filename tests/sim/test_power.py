"""The power model and the governors, on cases that can be worked by hand."""

import json

import pytest

import agentsched as ags
from agentsched.cli.main import main
from agentsched.experiments.benchmarks import energy
from agentsched.gpu.profile import GpuProfile, StepTime, dump_profile

POWER = {"core_idle_w": 2, "core_busy_w": 10, "gpu_idle_w": 100, "gpu_busy_w": 300}
POWER |= {"min_clock": 0.5, "min_voltage": 0.8, "idle_scaling": 0.5}


def scenario(steps, load=None, **system):
    return {
        "format": 1,
        "system": {"cores": 2, **system},
        "load": load or {"requests": 1},
        "power": POWER,
        "class": [{"name": "job", "steps": steps}],
    }


def run(document, **settings):
    return ags.simulate(document, policy="per-core", **settings).summary


def p90_s(summary):
    return summary["latency_s"]["total"]["p90"]


class Steady(ags.Governor):
    def __init__(self, clock):
        self.clock = clock

    def choose(self, activity):
        return self.clock


@pytest.fixture
def tool_then_llm(tmp_path):
    """Two requests: 3 s on a core each, and then 2 s on one of two GPUs each."""
    profile = GpuProfile("flat", StepTime(base_s=0.01), host_cores=0, tokenize_s=0, detokenize_s=0)
    (path := tmp_path / "gpu.toml").write_text(dump_profile(profile))
    steps = [{"tool": "work", "cpu_s": 3}, {"input_tokens": 10, "output_tokens": 200}]
    return scenario(steps, {"requests": 2}, gpu=str(path), gpus=2)


def test_energy_is_idle_power_and_that_of_the_work(tool_then_llm):
    summary = run(tool_then_llm)
    assert summary["energy_j"] == pytest.approx({"cpu": 2 * 2 * 5 + 10 * 6, "gpu": 2 * (100 * 5 + 300 * 2)})
    assert summary["energy"]["per_request_j"] == pytest.approx({"cpu": 40, "gpu": 1100})
    assert summary["energy"]["cpu_share_of_dynamic"] == pytest.approx(60 / 1260)
    assert (summary["energy"]["basis"], summary["dvfs"]) == ({"cpu": "modelled", "gpu": "modelled"}, None)


def test_phase_saves_while_only_the_gpu_works_and_delays_nothing(tool_then_llm):
    summary = run(tool_then_llm, dvfs="phase")
    assert p90_s(summary) == pytest.approx(5)
    assert summary["dvfs"]["clock_s"] == pytest.approx({"1": 3.02, "0.5": 1.98})
    assert summary["energy_j"]["cpu"] == pytest.approx(80 - 2 * 2 * 1.98 * 0.5 * (1 - 0.8**2))


@pytest.mark.parametrize(
    ("step", "seconds"),
    [
        ({"cpu_s": 3}, 6),
        ({"cpu_s": 3, "wait_s": 1}, 7),
        ({"cpu_s": 3, "bandwidth": 0.25}, 3 * (0.3 + 0.7 * 2)),
        ({"cpu_s": 3, "bandwidth": 0.5}, 3 * (0.6 + 0.4 * 2)),
    ],
)
def test_half_the_clock_slows_memory_bound_work_less(step, seconds):
    summary = run(scenario([{"tool": "work", **step}]), dvfs=Steady(0.1))
    assert p90_s(summary) == pytest.approx(seconds)
    busy_s = seconds - step.get("wait_s", 0)
    assert summary["energy"]["dynamic_j"] == {"cpu": pytest.approx(10 * 0.5 * 0.8**2 * busy_s), "gpu": None}


def test_a_governor_is_woken_and_changes_the_speed_of_a_running_call():
    class Later:
        def __init__(self):
            self.seen = []

        def choose(self, activity):
            self.seen.append((activity.now_s, activity.threads, activity.queued, list(activity.latencies_s)))
            return 1 if activity.now_s < 1 else 0.5

        def wake_s(self):
            return 1

    document = scenario([{"tool": "work", "cpu_s": 3}], {"requests": 3})
    result = ags.simulate(document, policy="per-core", dvfs=(governor := Later()))
    assert [request.finished_s for request in result.requests] == [5, 5, 11]
    assert governor.seen[1:] == [(0, 2, 1, []), (1, 2, 1, []), (5, 1, 0, [5, 5]), (11, 0, 0, [11])]


def test_a_governor_that_always_asks_again_lets_the_run_end():
    class Ticker(ags.Governor):
        def choose(self, activity):
            self.now_s = activity.now_s
            return 1

        def wake_s(self):
            return self.now_s + 0.25

    assert p90_s(run(scenario([{"tool": "work", "cpu_s": 3}]), dvfs=Ticker())) == 3


def test_the_full_clock_changes_no_figure():
    settings = {"rate": 8, "requests": 150, "warmup_s": 5}
    off, full = (run("web_langchain:0.5,rag_haystack:0.5", **settings, dvfs=d) for d in ("off", Steady(1)))
    assert full["latency_s"] == off["latency_s"] and full["energy_j"] == pytest.approx(off["energy_j"])


LIGHT = scenario([{"tool": "work", "cpu_s": 1}], {"requests": 600, "rate": 1}, cores=16)


@pytest.mark.parametrize(("target_s", "clock"), [(1.05, "1"), (1.55, "0.7"), (9, "0.5"), (None, "0.9")])
def test_slack_settles_on_the_lowest_clock_that_keeps_its_target(target_s, clock):
    summary = run(LIGHT, dvfs="slack", dvfs_target_s=target_s, warmup_s=200)
    assert summary["dvfs"]["target_s"] == pytest.approx(target_s or 1.25)
    assert set(summary["dvfs"]["clock_s"]) | {"0.5"} == {clock, "0.5"}
    assert p90_s(summary) == pytest.approx(1 / float(clock))


@pytest.mark.parametrize(
    "load",
    [
        {"requests": 300},
        {"requests": 1500, "phases": [{"duration_s": 200, "rate": 1}, {"duration_s": 50, "rate": 7}]},
    ],
    ids=["batch", "bursts"],
)
def test_slack_keeps_its_target_when_a_queue_stands(load):
    document = scenario([{"tool": "work", "cpu_s": {"mean": 1, "cv": 0.3}}], load, cores=8)
    off = run(document)
    slack = run(document, dvfs="slack", dvfs_target_s=1.8 * p90_s(off))
    assert p90_s(slack) <= 1.8 * p90_s(off) < p90_s(run(document, dvfs=Steady(0)))
    assert slack["energy"]["dynamic_j"]["cpu"] < 0.95 * off["energy"]["dynamic_j"]["cpu"]


def test_slack_does_not_take_the_quick_start_of_an_overload_for_slack():
    document = scenario([], {"requests": 600, "rate": 3.2}, cores=8)
    document["class"] = [
        {"name": name, "share": share, "steps": [{"tool": name, "cpu_s": {"mean": cpu_s, "cv": 0.3}}]}
        for name, share, cpu_s in [("heavy", 0.25, 10), ("light", 0.75, 0.3)]
    ]
    target_s = 1.2 * p90_s(run(document))
    assert p90_s(run(document, dvfs="slack", dvfs_target_s=target_s)) <= target_s


def test_auto_does_not_take_a_lowered_clock_for_calls_that_slow_each_other():
    load = {"requests": 500, "rate": 12.8}
    document = scenario([{"tool": "work", "cpu_s": {"mean": 1, "cv": 0.2}}], load, cores=32)

    class Drop(ags.Governor):
        def choose(self, activity):
            return 1 if activity.now_s < 15 else 0.5

    summary = ags.simulate(document, policy="auto", dvfs=Drop()).summary
    assert "slowdown" not in summary["learned"]["held_s"]


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"dvfs": "slak"}, "Did you mean 'slack'"),
        ({"dvfs": Steady}, "an object with a method choose"),
        ({"dvfs": Steady(2400)}, "Steady.choose must return a clock from 0 to 1, not 2400"),
        ({"dvfs": Steady(float("nan"))}, "from 0 to 1"),
        ({"dvfs": "phase", "dvfs_target_s": 1}, "no effect without"),
        ({"dvfs": "slack", "dvfs_target_s": 0}, "above 0"),
        ({"power": {"min_clock": 0}}, "min_clock must be"),
        ({"power": {"memory_stall": 1.5}}, "at most 1"),
        ({"power": [1]}, "must be a table"),
    ],
)
def test_bad_settings_are_named(settings, cause):
    with pytest.raises(ags.InputError, match=cause):
        run(LIGHT, **settings)


def test_flags_win_over_the_scenario_and_a_replay_keeps_the_model(tmp_path, capsys):
    (file := tmp_path / "a.toml").write_text(
        "format = 1\nsystem = {cores = 1}\nload = {requests = 1}\n"
        'power = {dvfs = "slack", dvfs_target_s = 9, core_idle_w = 1}\n'
        'class = [{name = "a", steps = [{tool = "t", cpu_s = 2}]}]'
    )

    def simulate(*words):
        assert main(["simulate", *map(str, words), "--policy", "fcfs", "--json"]) == 0
        return json.loads(capsys.readouterr().out)["runs"][0]

    assert simulate(file)["dvfs"]["target_s"] == 9
    first = simulate(file, "--dvfs", "off", "--power", "core_busy_w=4", "--out", tmp_path / "out")
    assert (first["dvfs"], first["energy_j"]["cpu"]) == (None, 10)
    assert simulate(tmp_path / "out")["energy_j"]["cpu"] == 10
    for flag, value in [("--power", "core_busy_w"), ("--dvfs", "no.py:Such"), ("--dvfs", "fast")]:
        assert main(["simulate", str(file), flag, value]) == 2
        assert value.partition(":")[0] in capsys.readouterr().err


def test_the_benchmark_draws_a_curve(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(energy, "CASES", {"light": ("web_langchain", 0.5)})
    monkeypatch.setattr(energy, "TARGETS", (2.0,))
    words = ["--requests", "60", "--seeds", "1", "--plot", str(tmp_path / "curve.png"), "--json"]
    assert main(["bench", "energy", *words]) == 0
    report = json.loads(capsys.readouterr().out)
    off, phase, slack = report["cases"][0]["points"]
    assert off["cpu_j"] > phase["cpu_j"] > slack["cpu_j"] and slack["p90_s"] > off["p90_s"]
    assert "slack 2x" in energy.render(report) and (tmp_path / "curve.png").stat().st_size

import pytest

import agentsched as ags
from agentsched.experiments.benchmarks import _commands as commands

SCENARIO = """format = 1
[system]
cores = 2
[load]
requests = 4
[[class]]
name = "job"
steps = [{ tool = "work", cpu_s = 1.0 }]
"""


def test_a_slower_machine_shows_as_drift_and_a_wrong_model_does_not(tmp_path):
    (scenario := tmp_path / "s.toml").write_text(SCENARIO)
    assert commands.profiled(scenario) == 1.0

    slower = commands.accuracy(scenario, [], [ags.simulate(scenario, policy="fcfs", cpu_speed=0.5).summary])
    assert (slower["error"]["p50"], slower["cpu_cost"]) == (-0.5, [2.0])
    assert slower["error_at_run_speed"]["p50"] == pytest.approx(0)

    smaller = commands.accuracy(scenario, [], [ags.simulate(scenario, policy="fcfs", cores=1).summary])
    assert smaller["error"]["p50"] == smaller["error_at_run_speed"]["p50"] == -0.5


def test_an_infeasible_plan_stops_a_benchmark_with_its_reason(tmp_path):
    (scenario := tmp_path / "s.toml").write_text(SCENARIO)
    with pytest.raises(ags.InputError, match="Even one at a time"):
        commands.agentsched("plan", scenario, "--p90", 0.5, "--jobs", 1)

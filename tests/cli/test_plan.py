import json
import subprocess
import sys

import pytest

from agentsched.cli.main import main
from agentsched.gpu.profile import dump_profile, load_profile

SCENARIO = """format = 1
[system]
cores = 4
gpu = "mine.toml"
[load]
requests = 8
[[class]]
name = "job"
steps = [{ tool = "work", cpu_s = { mean = 1.0, cv = 0.1 } }, { input_tokens = 400, output_tokens = 20 }]
"""

ON_RAY = """
import json, os, subprocess, sys
import agentsched as ags
from agentsched.planning import workers
from agentsched.runtime.ray.ray_instance import keep_up

workers._processes = None                    # So that only Ray can run them side by side.
with keep_up():
    import ray
    print(json.dumps(ags.plan(sys.argv[1], p90=3, policy="fcfs", jobs=2).summary))
    command = [sys.executable, "-m", "agentsched", "plan", sys.argv[1], "--p90", "3", "--policy", "fcfs"]
    address = ray.get_runtime_context().gcs_address
    home = ray._private.worker._global_node.get_temp_dir_path()      # The cluster's token is in there.
    os.environ.update(HOME=home, RAY_AUTH_MODE="token", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0")
    print(json.dumps(json.loads(subprocess.check_output([*command, "--json", "--address", address]))))
    print(len(ray._private.state.jobs()))
refused = subprocess.run([*command, "--address", address], capture_output=True, text=True)
assert refused.returncode == 2 and "cannot reach" in refused.stderr, refused
"""


@pytest.fixture
def source(tmp_path):
    (tmp_path / "mine.toml").write_text(dump_profile(load_profile()))
    (tmp_path / "s.toml").write_text(SCENARIO)
    return str(tmp_path / "s.toml")


def planned(capsys, *words):
    status = main(["plan", *words, "--json"])
    return status, json.loads(capsys.readouterr().out)


def test_it_prints_and_writes_one_plan_however_many_processes_run(source, tmp_path, capsys):
    status, plan = planned(capsys, source, "--p90", "3,job=4", "--jobs", "2", "--out", str(tmp_path / "out"))
    assert (status, plan["format"], plan["feasible"]) == (0, 1, True)
    assert (plan["best"]["cores"], plan["best"]["gpus"], plan["best"]["policy"]) == (5, 1, "auto")
    assert plan == json.loads((tmp_path / "out/plan.json").read_text())
    assert plan == planned(capsys, source, "--p90", "3", "--p90", "job=4", "--jobs", "1")[1]
    assert (tmp_path / "out").stat().st_mode & 0o077 == 0
    assert (tmp_path / "out/plan.png").read_bytes().startswith(b"\x89PNG")

    assert main(["plan", source, "--p90", "3", "--out", str(tmp_path / "out")]) == 2
    assert "already holds one" in capsys.readouterr().err


def test_auto_can_be_planned_without_a_mechanism(source, capsys):
    assert main(["plan", source, "--p90", "3", "--without", "kv,order", "--jobs", "1"]) == 0
    assert "under auto --without order,kv" in capsys.readouterr().out.splitlines()[0]


def test_an_infeasible_plan_exits_with_1(source, capsys):
    status, plan = planned(capsys, source, "--p90", "0.5", "--jobs", "1")
    assert (status, plan["feasible"], plan["best"], plan["candidates"]) == (1, False, None, [])


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ([], "required: --p90"),
        (["--p90", "soon"], "CLASS=SECONDS"),
        (["--p90", "1,2"], "two targets"),
        (["--p90", "3", "--warmup", "5", "--jobs", "2"], "during the warm-up"),
    ],
)
def test_bad_input_exits_with_2(source, capsys, words, cause):
    assert main(["plan", source, *words]) == 2
    assert cause in capsys.readouterr().err


def test_a_ray_cluster_gives_the_same_plan(source, capsys, offline):
    run = subprocess.run([*offline, sys.executable, "-c", ON_RAY, source], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    own, joined, drivers = map(json.loads, run.stdout.splitlines())
    assert own == joined == planned(capsys, source, "--p90", "3", "--policy", "fcfs", "--jobs", "1")[1]
    assert drivers == 2

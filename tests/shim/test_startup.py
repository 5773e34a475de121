import sys
from pathlib import Path

import pytest

from agentsched import shim
from agentsched.shim.environment import child_environment


@pytest.mark.parametrize("version", ["own", "2.7", "3.6", "3.9", "3.13"])
def test_a_shadowed_sitecustomize_still_runs(daemon, start, find_python, tmp_path, version):
    python = sys.executable if version == "own" else find_python(version)
    (theirs := tmp_path / "theirs").mkdir()
    (theirs / "sitecustomize.py").write_text("import subprocess\nprint('theirs')\nmine = 1")
    code = "import sitecustomize, subprocess; assert sitecustomize.mine; subprocess.call('true')"
    child = start([python, "-c", code], daemon.env(PYTHONPATH=str(theirs)))
    assert child.communicate() == ("theirs\n", "")
    daemon.ended(0 if version in ("2.7", "3.6") else 1)


def test_start_up_loads_only_the_import_hook(daemon, python, start):
    argv = [python, "-c", "import sys; print(sys.path); print(*sys.modules)"]
    (path, plain), (our_path, ours) = (
        start(argv, env, stderr=-2).communicate()[0].splitlines() for env in ({}, daemon.env())
    )
    assert our_path == path
    assert set(ours.split()) - set(plain.split()) == {"_agentsched_shim", "_agentsched_shim.import_hook"}


def test_a_programs_own_modules_are_not_imported_or_shadowed(daemon, program, tmp_path):
    for name in ("json", "socket", "lease"):
        (tmp_path / f"{name}.py").write_text(f"print('my {name}')")
    assert program("subprocess.run('true'); import lease").communicate() == ("my lease\n", "")
    daemon.ended(1)
    on_path = Path(shim.__file__).with_name("pythonpath")
    assert {each.name for each in on_path.iterdir()} - {"__pycache__"} == {"sitecustomize.py"}


def test_a_daemon_inside_another_keeps_the_users_own_values():
    user = {"PYTHONPATH": "mine", "CLAUDE_CODE_SHELL_PREFIX": "/my/prefix", "SHELL": "/bin/zsh"}
    outer = user | child_environment("http://127.0.0.1:1", user)
    inner = outer | child_environment("http://127.0.0.1:2", outer)
    assert inner == outer | {"AGENTSCHED_URL": "http://127.0.0.1:2"}
    assert inner["PYTHONPATH"].endswith(":mine") and inner["SHELL"] == "/bin/zsh"

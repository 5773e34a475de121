import os
import subprocess
import sys
import tempfile

import pytest

import agentsched as ags
from agentsched.workloads.swe_agent.repo_tools import review
from agentsched.workloads.swe_agent.scratch import Scratch, remove_abandoned
from agentsched.workloads.swe_agent.shell import Shell
from agentsched.workloads.swe_agent.shell_jobs import UNITTEST
from agentsched.workloads.swe_agent.tasks import shipped_tasks


def test_a_copy_leaves_out_secrets_and_ways_back_to_the_user_s_files(scratch, tmp_path):
    folder = tmp_path / "my project"
    for name in ("src/a.py", ".env", ".git/config", "env/pyvenv.cfg", "../outside"):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("old\n")
    (folder / "in").symlink_to(folder / "src/a.py")
    (folder / "out").symlink_to(tmp_path / "outside")
    os.mkfifo(folder / "pipe")
    scratch.fill(folder)
    assert sorted(os.listdir(scratch.project)) == ["in", "src"]
    (scratch.project / "in").write_text("new\n")
    assert scratch.diff().split("\n", 2)[2] == "--- a/src/a.py\n+++ b/src/a.py\n@@ -1 +1 @@\n-old\n+new\n"
    assert (folder / "src/a.py").read_text() == "old\n"


def test_a_folder_is_not_copied_into_itself(scratch):
    with pytest.raises(ags.InputError, match="temporary files"):
        scratch.fill(scratch.root)


def test_links_left_by_a_command_are_not_followed(scratch, tmp_path):
    for name in ("project/tests/test_a.py", "project/test_b.py", "private/test_a.py"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("canary" if "private" in name else "original")
    scratch.fill(tmp_path / "project")
    private = tmp_path / "private"
    Shell().run(scratch, f"rm -r *; ln -s {private} tests; ln -s {private}/test_a.py test_b.py; mkfifo pipe")
    assert "canary" not in scratch.diff()
    scratch.restore_tests()
    assert [(scratch.project / name).read_text() for name in ("tests/test_a.py", "test_b.py")] == [
        "original"
    ] * 2
    Shell().run(scratch, f"ln -s {private} link; chmod 0 tests .")
    scratch.remove()
    assert (private / "test_a.py").read_text() == "canary"


def test_emptying_the_tests_does_not_pass_the_review(scratch):
    scratch.fill(shipped_tasks()["knapsack"].files)
    (scratch.project / "test_knapsack.py").write_text("")
    found = review.function(Shell(), scratch, UNITTEST)
    assert found["tests"] == "failed" and "-class Test" in found["diff"]


def test_the_review_tells_no_tests_and_slow_tests_from_a_pass(scratch):
    assert review.function(Shell(), scratch, UNITTEST)["tests"] == "none found"
    assert review.function(Shell(timeout_s=0.05), scratch, "sleep 60")["tests"] == "timed out"


def test_a_killed_run_s_folders_go_and_a_live_run_s_stay(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    program = f"import os, {Scratch.__module__} as module; module.Scratch.create(); os.kill(os.getpid(), 9)"
    subprocess.run([sys.executable, "-c", program], env=os.environ | {"TMPDIR": str(tmp_path)}, check=False)
    (abandoned,) = tmp_path.iterdir()
    live = Scratch.create()
    remove_abandoned()
    assert not abandoned.exists() and live.project.is_dir()
    live.remove()

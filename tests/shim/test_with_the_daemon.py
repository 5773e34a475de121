import json
import os
import re
import sys
import textwrap
import urllib.request

import psutil
import pytest

from agentsched.shim.environment import child_environment

CLI = [sys.executable, "-m", "agentsched"]


@pytest.fixture
def served(start):
    """A real daemon with one core, and the environment of its clients."""
    process = start([*CLI, "serve", "--port", "0", "--cores", "1"], dict(os.environ))
    url = re.search(r"http://[\d.]+:\d+", process.stderr.readline())[0]
    return process, {"PATH": os.environ["PATH"]} | child_environment(url, {})


def counts(env):
    with urllib.request.urlopen(env["AGENTSCHED_URL"] + "/agentsched/stats") as response:
        return json.load(response)["counts"]


def test_each_kind_of_client_gets_one_span_with_its_cpu_time(start, tmp_path):
    (tmp_path / "burn").write_text(
        f"#!{sys.executable}\nimport subprocess, time\nsubprocess.run('true')\n"
        "while time.process_time() < 0.21: pass"
    )
    (tmp_path / "burn").chmod(0o755)
    code = f"""
        import asyncio, os, subprocess
        subprocess.run("./burn #" + "x" * 100_000, shell=True)
        async def main(): await (await asyncio.create_subprocess_exec("./burn")).wait()
        asyncio.run(main())
        os.spawnv(os.P_WAIT, {CLI[0]!r}, {[*CLI, "exec", "./burn"]!r})
        os.system('"$CLAUDE_CODE_SHELL_PREFIX" ./burn')
        """
    argv = [*CLI, "serve", "--cores", "1", "--out", "out", "--", sys.executable, "-c", textwrap.dedent(code)]
    child = start(argv, dict(os.environ))
    assert "warning" not in child.communicate()[1] and child.returncode == 0
    (spans,) = tmp_path.glob("out/**/*spans.jsonl")
    spans = [json.loads(line) for line in spans.read_text().splitlines()]
    assert [(span["name"], span["cpu_s"] >= 0.2) for span in spans] == [("burn", True)] * 4


def test_commands_run_after_the_daemon_is_killed(served, start, daemon):
    process, env = served
    code = """if True:
        import subprocess
        with subprocess.Popen("echo busy; while :; do :; done", shell=True) as busy:
            subprocess.run(["echo", "waited"])
            busy.kill()
        subprocess.run(["echo", "later"])
        """
    child = start([sys.executable, "-c", code], env)
    assert child.stdout.readline() == "busy\n"
    daemon.until(lambda: counts(env)["offered"] == 2)
    process.kill()
    out, err = child.communicate()
    assert (out, err.count("\n"), child.returncode) == ("waited\nlater\n", 1, 0)


def test_the_lease_of_a_killed_client_comes_back(served, start):
    _, env = served
    code = "import subprocess; subprocess.run('echo $$; while :; do :; done', shell=True)"
    client = start([sys.executable, "-c", code], env)
    orphan = psutil.Process(int(client.stdout.readline()))
    try:
        client.kill()
        following = start([*CLI, "exec", "--max-wait", "600", "--", "echo", "a"], env)
        assert following.communicate(timeout=60) == ("a\n", "")
    finally:
        orphan.kill()

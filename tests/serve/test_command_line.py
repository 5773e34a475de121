"""`agentsched serve -- COMMAND` is that command, with a summary on standard error."""

import json
import signal
import socket
import subprocess
import sys

import pytest

from agentsched.cli.main import main

SERVE = [sys.executable, "-m", "agentsched", "serve"]
PROGRAM = """
import json, os, subprocess, sys, urllib.request
body = json.dumps({"messages": [{"role": "user", "content": "run: echo " + input()}]}).encode()
reply = json.load(urllib.request.urlopen(os.environ["OPENAI_BASE_URL"] + "/chat/completions", body))
(call,) = reply["choices"][0]["message"]["tool_calls"]
subprocess.run(json.loads(call["function"]["arguments"])["command"], shell=True)
sys.exit(3)
"""


@pytest.mark.parametrize("token", [[], ["--token-env", "T"]])
def test_the_command_keeps_its_streams_and_its_status(server, tmp_path, monkeypatch, token):
    monkeypatch.setenv("T", "a-long-enough-token")
    flags = ["--llm", server().url, "--out", tmp_path / "out", *token]
    done = subprocess.run(
        [*SERVE, *flags, "--", sys.executable, "-c", PROGRAM], input=b"hi", capture_output=True
    )
    assert (done.returncode, done.stdout) == (3, b"hi\n"), done.stderr
    assert b"LLM calls scheduled: 1. Commands scheduled: 1." in done.stderr
    (run,) = json.loads((tmp_path / "out/summary.json").read_text())["runs"]
    assert list(run["classes"]) == ["session"] and run["counts"]["completed"] == 1


def test_a_signal_reaches_the_command():
    with subprocess.Popen([*SERVE, "--", "sh", "-c", "echo; exec sleep 60"], stdout=-1) as served:
        served.stdout.readline()
        served.terminate()
        assert served.wait() == 128 + signal.SIGTERM


def test_a_missing_command_exits_as_in_a_shell():
    assert subprocess.run([*SERVE, "--", "no-such-program"], capture_output=True).returncode == 127


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--host", "0.0.0.0"], "token"),
        (["--token-env", "UNSET_VARIABLE"], "token_env must name"),
        (["--llm", "emulated"], "must be URLs"),
        (["--policy", "auto,fcfs"], "one policy"),
        (["--port", "TAKEN"], "choose another with --port"),
    ],
)
def test_a_mistake_gets_one_line(words, cause, capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert main(["serve", *(word.replace("TAKEN", str(taken.getsockname()[1])) for word in words)]) == 2
    assert cause in capsys.readouterr().err

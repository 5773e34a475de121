"""`report`, `simulate` and `plan` on the folder of a real served run, against a scripted server."""

import json
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from agentsched.cli.main import main

EVAL = """
import json, os, subprocess, urllib.request
from concurrent.futures import ThreadPoolExecutor

def task(number):
    messages = [{"role": "user", "content": f"task {number}"}]
    for _ in range(2):
        body = json.dumps({"model": "m", "messages": messages}).encode()
        url = os.environ["OPENAI_BASE_URL"] + "/chat/completions"
        reply = json.load(urllib.request.urlopen(url, body))["choices"][0]["message"]
        subprocess.run(json.loads(reply["tool_calls"][0]["function"]["arguments"])["command"], shell=True)
        messages += [reply, {"role": "tool", "content": "it failed"}]

list(ThreadPoolExecutor(3).map(task, range(6)))
"""


class Model(BaseHTTPRequestHandler):
    """Always asks for a command that computes and then fails."""

    def do_POST(self):
        messages = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["messages"]
        command = f"seq 3000000 > /dev/null; exit 1 # {messages[0]['content']}, {len(messages)}"
        function = {"name": "bash", "arguments": json.dumps({"command": command})}
        message = {"role": "assistant", "tool_calls": [{"id": "c", "type": "function", "function": function}]}
        usage = {"prompt_tokens": 640 * len(messages), "completion_tokens": 20}
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps({"choices": [{"message": message}], "usage": usage}).encode())

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    out = str(tmp_path_factory.mktemp("served") / "run")
    with ThreadingHTTPServer(("127.0.0.1", 0), Model) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        flags = ["--llm", f"http://127.0.0.1:{server.server_port}/v1", "--cores", "1", "--out", out]
        done = subprocess.run(
            [sys.executable, "-m", "agentsched", "serve", *flags, "--", sys.executable, "-c", EVAL]
        )
        server.shutdown()
    assert done.returncode == 0
    return out


def printed(capsys, *argv):
    assert main([*argv, "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def test_a_replay_has_every_call_and_can_itself_be_replayed(folder, capsys, tmp_path):
    result = printed(capsys, "simulate", folder, "--concurrency", "2", "--out", str(tmp_path))
    (run,), environment = result["runs"], result["environment"]
    assert (run["policy"], run["counts"]["completed"], environment["gpu"]) == (
        "auto",
        6,
        "the recorded server",
    )
    assert {stage["name"]: stage["calls"] for stage in run["stages"] if stage["kind"] == "tool"} == {
        "seq": 12
    }
    assert run["kv"]["hit_rate"] == 0.25 and any("12 LLM calls" in note for note in run["notes"])
    assert printed(capsys, "simulate", str(tmp_path))["environment"]["gpu"] == "the recorded server"


def test_a_plan_gives_cores_per_gpu(folder, capsys):
    flags = ["--concurrency", "8", "--requests", "24", "--p90", "1000", "--jobs", "1"]
    plan = printed(capsys, "plan", folder, *flags)
    assert (plan["question"]["load"], plan["question"]["gpu"]) == ("closed", "the recorded server")
    assert plan["best"]["cores_per_gpu"] == 1


def test_a_report(folder, tmp_path):
    assert main(["report", folder, "--out", str(tmp_path)]) == 0
    assert "6 of 6 requests completed" in (tmp_path / "report.html").read_text()

"""What a run writes and prints holds no secret, and no text where none was wanted."""

import http.server
import json
import shutil
import sys
import threading
from pathlib import Path
from urllib.parse import quote_plus

import pytest

import agentsched as ags
from agentsched.cli.main import main

SAMPLES = Path(__file__).parents[1] / "compatibility/samples"
KEY = "sk-Zq81/Lm0+x'9\"Tt4é7Yb3"
SECRETS = {
    "SEARCH_API_KEY": KEY,
    "DB_PASSWORD": "hunter22",
    "DATABASE_URL": "postgres://app:Wv5%40pp77@db.internal/app",
    "GH_TOKEN": "ghp_Rr6Jj2Nn8Cc4",
}
TRACES = ("Zq81", "Lm0", "7Yb3", "hunter22", "pp77", "Rr6Jj2")
SETTINGS = {
    "TOKENIZERS_PARALLELISM": "false",
    "MAX_TOKENS": "4096",
    "SORT_KEY": "created_at",
    "KEYBOARD_LAYOUT": "dvorak-2000",
    "TOKEN_URL": "https://login.internal/oauth2",
    "OPENAI_API_KEY": "unused",
    "ADMIN_PASSWORD": "service",
}
ORDINARY = "false 4096 created_at dvorak-2000 https://login.internal/oauth2 unused"
AGENT = """
import os
import agentsched as ags

@ags.tool(name="search-" + "ghp_Rr6Jj2Nn8Cc4", effects="none")
def search(text, key, language):
    if text == "fail":
        raise ValueError("x" * 165 + key + repr(key.encode()))
    return text

async def agent(text):
    print("the key is", os.environ["SEARCH_API_KEY"])
    await ags.generate("Think.", max_tokens=1)
    return {"answer": await search(text, os.environ["SEARCH_API_KEY"], "english")}
"""


@pytest.fixture
def environment(monkeypatch):
    for name, value in (SECRETS | SETTINGS).items():
        monkeypatch.setenv(name, value)


def written(folder):
    return "".join(path.read_text() for path in folder.rglob("*") if path.is_file() and path.suffix != ".png")


@pytest.mark.usefixtures("cluster", "environment")
def test_a_run_its_report_and_its_resumption_hide_secrets(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "path", sys.path[:])
    spelled = [json.dumps(KEY), repr(json.dumps(KEY)), quote_plus(KEY), "y" * 190 + KEY]
    inputs = [*spelled, "user\nhunter22 Wv5@pp77", "fail", ORDINARY]
    (tmp_path / "inputs.json").write_text(json.dumps(inputs))
    (tmp_path / "leaky_agent.py").write_text(AGENT)
    (out := tmp_path / "out").mkdir(0o755)
    command = ["run", f"{tmp_path}/leaky_agent.py", "--inputs", f"{tmp_path}/inputs.json", "--out", str(out)]
    command += ["--llm", "emulated", "--policy", "fcfs", "--speculate", "--concurrency", "1"]

    assert main(command) == 1
    assert main([*command, "--resume"]) == 1
    assert main(["report", str(out)]) == 0

    monkeypatch.setenv("SEARCH_API_KEY", "sk-rotated-since-1")
    assert main([*command, "--resume"]) == 1

    everything = written(out) + "".join(capsys.readouterr())
    assert [trace for trace in TRACES if trace in everything] == []
    last = json.loads((out / "fcfs/requests.jsonl").read_text().splitlines()[-1])
    assert (last["input"], last["output"]) == (ORDINARY, {"answer": ORDINARY})
    assert [path.name for path in (out, *out.rglob("*")) if path.stat().st_mode & 0o077] == []


@ags.tool(effects="none")
def lookup(key, language, **filters):
    return language


@pytest.mark.usefixtures("cluster", "environment")
@pytest.mark.parametrize("store_text", [True, False])
def test_patterns_keep_no_secret_constant(tmp_path, store_text):
    async def agent(_):
        await ags.generate("Think.", max_tokens=1)
        await lookup(f"Bearer {KEY}", language="english")
        await lookup("", "", diagnosis=True)

    options = {"llm": "emulated", "concurrency": 1, "speculate": True, "store_text": store_text}
    ags.run(agent, range(3), policy="fcfs", out=tmp_path, **options)
    patterns = (tmp_path / "fcfs/patterns.json").read_text()
    assert "Bearer" not in patterns and "language" in patterns
    assert ("english" in patterns, "diagnosis" in patterns) == (store_text, store_text)


@pytest.fixture
def old_result(tmp_path):
    """A stored result that quotes a prompt in its notes, and holds a key."""
    folder = Path(shutil.copytree(SAMPLES / "real", tmp_path / "old"))
    summary = json.loads((folder / "summary.json").read_text())
    note = "Last failure: the LLM server at http://127.0.0.1:1/v1 answered 400: cannot read 'my diagnosis'"
    summary["runs"][0]["notes"] = [note, f"Fallback: {note}", f"A node said {KEY}."]
    (folder / "summary.json").write_text(json.dumps(summary))
    return folder


@pytest.mark.usefixtures("environment")
def test_a_report_without_text_does_not_quote_a_server(old_result, tmp_path):
    assert main(["report", str(old_result), "--no-text", "--out", str(tmp_path / "report")]) == 0
    report = written(tmp_path / "report")
    assert "Fallback: Last failure: the LLM server at http://127.0.0.1:1/v1 answered 400" in report
    assert "diagnosis" not in report and "Zq81" not in report


@pytest.fixture
def quoting_server():

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.answer(200, b'{"data": [{"id": "tiny"}]}')

        def do_POST(self):
            self.answer(503, self.rfile.read(int(self.headers["Content-Length"])))

        def answer(self, status, body):
            self.send_response(status)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever).start()
        yield f"http://127.0.0.1:{server.server_port}/v1"
        server.shutdown()


@pytest.mark.usefixtures("cluster")
def test_a_run_without_text_does_not_quote_a_server(quoting_server, tmp_path):
    async def agent(text):
        return await ags.generate(text)

    ags.run(agent, ["my diagnosis"], llm=quoting_server, llm_retries=0, out=tmp_path, store_text=False)
    assert "answered 503" in written(tmp_path) and "diagnosis" not in written(tmp_path)


@pytest.mark.usefixtures("cluster")
def test_the_variable_named_for_the_key_is_secret(quoting_server, tmp_path, monkeypatch):
    monkeypatch.setenv("OPEN_SESAME", "Hh3Kk9Dd5Ss1")

    async def agent(text):
        return text

    ags.run(agent, ["use Hh3Kk9Dd5Ss1"], llm=quoting_server, api_key_env="OPEN_SESAME", out=tmp_path)
    assert "use [hidden]" in written(tmp_path) and "Hh3Kk9" not in written(tmp_path)

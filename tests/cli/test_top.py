"""`agentsched top`, and the statistics server of a `Runtime`."""

import asyncio
import json
import os
import pty
import signal
import socket
import subprocess
import sys
import termios
import threading
import urllib.error
import urllib.request
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from rich.cells import cell_len
from rich.console import Console

import agentsched as ags
from agentsched.analysis.dashboard import dashboard
from agentsched.cli.main import main
from agentsched.metrics.live import Live
from agentsched.metrics.records import RequestRecord, Span
from agentsched.runtime.statistics import snapshot

ODD = "[red]a[/b]:smile:\x1b]0;x\x07\x9b\udce9"
SHOWN = "[red]a[/b]:smile:?]0;x???"


def daemon_stats(names=(ODD,)):
    live = Live()
    for name in names:
        live.add_request(RequestRecord(0, name, "cpu", "completed", 0.0, 1.0, 3.0))
        live.add_span(Span(0, 0, (), "tool", name, "failed", 0.0, 1.0, 3.0))
    session = {"id": 1, "state": "running", "age_s": 61.0, "llm_calls": 2, "commands": 1, "tokens": 1200}
    oldest = [session | {"name": name, "doing": name} for name in names]
    sessions = {"open": len(names), "idle": 0, "waiting": 0, "oldest": oldest}
    return snapshot("auto", None, live) | {"sessions": sessions}


@pytest.fixture
def source():
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            server.paths.append(self.path)
            self.send_response(server.status)
            self.end_headers()
            self.wfile.write(server.body.encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.status, server.body, server.paths = 200, json.dumps(daemon_stats()), []
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def test_off_a_terminal_it_prints_once_and_names_stay_text(source, capsys, monkeypatch):
    monkeypatch.setenv("AGENTSCHED_URL", f"{source.url}/token/s3/")
    assert main(["top"]) == 0
    out = capsys.readouterr().out
    assert out.count(SHOWN) == 4 and out.replace("\n", "").isprintable() and "s3" not in out
    assert source.paths == ["/token/s3/agentsched/stats"]


@pytest.mark.parametrize(
    ("status", "body", "cause"),
    [
        (401, "", "wants its token"),
        (403, "", "refuses"),
        (404, "", "HTTP 404"),
        *((200, body, "does not answer with the statistics") for body in ("<html>", "[]", "{}", "")),
    ],
)
def test_a_source_that_refuses_or_is_something_else(source, capsys, status, body, cause):
    source.status, source.body = status, body
    assert main(["top", f"{source.url}/token/s3"]) == 2
    err = capsys.readouterr().err
    assert source.url in err and cause in err and "s3" not in err


def test_a_source_that_is_gone_or_misspelt(capsys):
    assert main(["top", f"127.0.0.1:{free_port()}"]) == 2 and "is not answering" in capsys.readouterr().err
    for url in ("ftp://127.0.0.1", "http://127.0.0.1:port", "http://"):
        assert main(["top", url]) == 2 and "the URL must be like" in capsys.readouterr().err


@pytest.mark.parametrize(("width", "height"), [(80, 24), (30, 10), (200, 50), (1, 1)])
def test_it_fits_the_terminal(width, height):
    stats, console = daemon_stats([f"{n} {'語' * 90}" for n in range(100)]), Console(width=width)
    with console.capture() as screen:
        console.print(dashboard(stats, "here", width, height, "gone " * 50))
    lines = screen.get().splitlines()
    assert height - 2 <= len(lines) <= height and max(map(cell_len, lines)) <= width
    assert screen.get().count(" of 100)") == 3 or width < 200


@pytest.mark.usefixtures("terminal_signals")
@pytest.mark.parametrize("ending", ["q", signal.SIGINT, signal.SIGTERM])
def test_on_a_terminal_it_follows_the_source_and_restores_the_screen(source, ending):
    ours, theirs = pty.openpty()
    settings = termios.tcgetattr(theirs)

    def wait_for(text):
        seen = b""
        while text not in seen:
            seen += os.read(ours, 65_536)

    command = [sys.executable, "-m", "agentsched", "top", source.url, "--interval", "0.05"]
    top = subprocess.Popen(command, stdin=theirs, stdout=theirs, env=os.environ | {"TERM": "xterm"})
    try:
        wait_for(b"1 open")
        source.status = 401
        wait_for(b"No update for")
        source.status, source.body = 200, json.dumps(daemon_stats("ab"))
        wait_for(b"2 open")
        os.write(ours, b"q") if ending == "q" else top.send_signal(ending)
        wait_for(b"\x1b[?1049l")
        assert top.wait() == 0 and termios.tcgetattr(theirs) == settings
    finally:
        top.kill()
        os.close(ours)
        os.close(theirs)


@ags.tool
def hold(path):
    import time

    while not os.path.exists(path):
        time.sleep(0.01)
    raise ValueError("no")


@pytest.mark.usefixtures("cluster")
def test_a_runtime_shows_its_queued_calls_tokens_and_errors(tmp_path, capsys):
    url = f"http://127.0.0.1:{(port := free_port())}"

    async def agent(path):
        await ags.generate("hello", max_tokens=4)
        await hold(path)

    def get(path, **headers):
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            return opener.open(urllib.request.Request(url + path, headers=headers)).read().decode()
        except urllib.error.HTTPError as error:
            return error.code

    async def scenario():
        async with ags.Runtime(
            "per-core", agents=[agent], llm="emulated", cores=1, stats_port=port
        ) as runtime:
            work = [asyncio.create_task(runtime.submit(agent, str(tmp_path / "go"))) for _ in range(3)]
            while runtime.stats()["tool_calls"] != {"queued": 2, "running": 1}:
                await asyncio.sleep(0.01)
            assert await asyncio.to_thread(main, ["top", url]) == 0
            during = await asyncio.to_thread(get, "/metrics")
            assert await asyncio.to_thread(get, "/metrics", Host="site.test") == 403
            assert await asyncio.to_thread(get, "/") == 404
            (tmp_path / "go").touch()
            await asyncio.gather(*work, return_exceptions=True)
            return during, await asyncio.to_thread(get, "/metrics")

    during, after = asyncio.run(scenario())
    assert "1 running, 2 queued" in (out := capsys.readouterr().out) and "12 out" in out
    assert 'agentsched_tool_queued{tool="hold"} 2.0' in during
    for sample in ('tool_errors_total{tool="hold"} 3', "llm_ttft_seconds_count 3", "llm_server_waiting 0"):
        assert f"\nagentsched_{sample}.0\n" in after
    assert main(["top", url]) == 2


def test_a_port_in_use_is_an_input_error(source):
    with pytest.raises(ags.InputError, match=r"stats_port: cannot listen on .*in use"):
        asyncio.run(ags.Runtime(stats_port=source.server_port).__aenter__())

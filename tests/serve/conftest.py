"""A real daemon in a process of its own, in front of scripted servers on a thread of this one."""

import asyncio
import http.client
import json
import os
import re
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import ExitStack

import pytest
from aiohttp import web


def wait_until(condition, patience_s=20.0):
    deadline_s = time.monotonic() + patience_s
    while not (value := condition()):
        assert time.monotonic() < deadline_s, "it never happened"
        time.sleep(0.01)
    return value


class Server:
    """`answer` is an async function of a request and its body. By default it completes a chat."""

    def __init__(self, stack, answer=None):
        self.seen, self.answer, self.gauges = [], answer or self.chat, None
        self._loop = loop = asyncio.new_event_loop()
        application = web.Application(client_max_size=1 << 30)
        application.router.add_route("*", "/{path:.*}", self._handle)
        runner = web.AppRunner(application, handler_cancellation=True, shutdown_timeout=0.01)
        loop.run_until_complete(runner.setup())
        loop.run_until_complete(web.TCPSite(runner, "127.0.0.1", 0).start())
        self.url = f"http://127.0.0.1:{runner.addresses[0][1]}/v1"
        (thread := threading.Thread(target=loop.run_forever)).start()
        stack.callback(loop.close)
        stack.callback(thread.join)
        stack.callback(loop.call_soon_threadsafe, loop.stop)
        stack.callback(lambda: asyncio.run_coroutine_threadsafe(runner.cleanup(), loop).result())

    @staticmethod
    async def chat(request, body):
        """It asks for the command that the last message gives after `run: `."""
        said = str(json.loads(body)["messages"][-1]["content"])
        message = {"role": "assistant", "content": f"about {said[:50]}"}
        if said.startswith("run: "):
            function = {"name": "bash", "arguments": json.dumps({"command": said[5:]})}
            message["tool_calls"] = [{"id": "1", "type": "function", "function": function}]
        usage = {"prompt_tokens": len(body) // 4, "completion_tokens": 3}
        return web.json_response({"choices": [{"message": message}], "usage": usage})

    async def _handle(self, request):
        if request.path == "/metrics":
            return web.Response(text=self.gauges) if self.gauges else web.Response(status=404)
        self.seen.append((request, body := await request.read()))
        return await self.answer(request, body)


class CommandLease:
    """The client's side of the protocol, by hand."""

    def __init__(self, port, command, **fields):
        self.socket = socket.create_connection(("127.0.0.1", port), timeout=20)
        self.socket.sendall(b"POST /agentsched/command HTTP/1.1\r\nHost: localhost\r\n")
        self.socket.sendall(b"Transfer-Encoding: chunked\r\n\r\n")
        own = {"client_pid": os.getpid(), "pid_namespace": os.stat("/proc/self/ns/pid").st_ino}
        self.send(command=command, **own | fields)
        self._heard = b""

    def send(self, **message):
        line = json.dumps(message).encode() + b"\n"
        self.socket.sendall(b"%x\r\n%s\r\n" % (len(line), line))

    def granted(self):
        while b'"start"' not in self._heard:
            self._heard += (data := self.socket.recv(4096))
            assert data, self._heard
        return self

    def finish(self, status=0):
        self.send(pid=(process := subprocess.Popen(["true"])).pid)
        process.wait()
        self.send(status=status, cpu_s=0.001)
        while self.socket.recv(4096) and not self._heard.endswith(b"0\r\n\r\n"):
            self.socket.shutdown(socket.SHUT_WR)
        self.socket.close()


class Served:
    def __init__(self, stack, out, flags, env):
        self.out, self._stack = out, stack
        command = [sys.executable, "-m", "agentsched", "serve", "--port", "0", "--out", out, *map(str, flags)]
        own = {"AGENTSCHED_TENANTS": f"{out}-tenants"}
        self.process = subprocess.Popen(command, stderr=-1, text=True, env=os.environ | own | env)
        stack.enter_context(self.process)
        stack.callback(self.process.kill)
        first = self.process.stderr.readline()
        found = re.search(r"http://127.0.0.1:(\d+)", first)
        assert found, first + self.process.stderr.read()
        self.url, self.port = found[0], int(found[1])

    def send(self, method, path, body=None, headers=None):
        """Returns the connection, whose response has not been read."""
        self._stack.callback(
            (connection := http.client.HTTPConnection("127.0.0.1", self.port, timeout=20)).close
        )
        data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        connection.request(method, path, data, headers or {})
        return connection

    def ask(self, *said, headers=None):
        """Starts a chat completion. The messages are a user's and an assistant's in turn."""
        messages = [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(said)]
        return self.send("POST", "/v1/chat/completions", {"model": "m", "messages": messages}, headers)

    def chat(self, *said, headers=None):
        return json.load(self.ask(*said, headers=headers).getresponse())["choices"][0]["message"]["content"]

    def lease(self, command, **fields):
        self._stack.callback((lease := CommandLease(self.port, command, **fields)).socket.close)
        return lease

    def stats(self):
        return json.load(self.send("GET", "/agentsched/stats").getresponse())

    def until(self, condition):
        return wait_until(lambda: condition(self.stats()))

    def stop(self):
        """Returns the records of its sessions, each with its `spans`."""
        self.process.send_signal(signal.SIGTERM)
        self.printed = self.process.stderr.read()
        assert self.process.wait() == 0 and "Traceback" not in self.printed, self.printed
        (self.summary,) = json.loads((self.out / "summary.json").read_text())["runs"]
        folder = self.out / self.summary["policy"]
        records, spans = (
            [json.loads(line) for line in (folder / name).read_text().splitlines()]
            for name in ("requests.jsonl", "spans.jsonl")
        )
        records.sort(key=lambda record: record["id"])
        return [each | {"spans": [s for s in spans if s["request"] == each["id"]]} for each in records]


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def server(stack):
    return lambda answer=None: Server(stack, answer)


@pytest.fixture
def serve(stack, tmp_path):
    made = []

    def start(*flags, **env):
        made.append(Served(stack, tmp_path / f"out{len(made)}", flags, env))
        return made[-1]

    return start


@pytest.fixture
def until():
    return wait_until

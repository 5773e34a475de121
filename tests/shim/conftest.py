import json
import os
import socket
import subprocess
import sys
import textwrap
import threading
import time
from contextlib import suppress
from pathlib import Path

import pytest

from agentsched.shim.environment import child_environment


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not (value := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    return value


class MockDaemon:
    """Speaks the lease protocol. `leases` has what each client said, and `closed` once it has hung up."""

    until = staticmethod(wait_until)

    def __init__(self):
        self.leases = []
        self.mode = "grant"  # Or nested, refuse, drop, hang, drop-after-grant.
        self.free = threading.Semaphore(10_000)
        self.listener = socket.create_server(("127.0.0.1", 0), backlog=512)
        self.url = f"http://127.0.0.1:{self.listener.getsockname()[1]}/token/s3cret"
        threading.Thread(target=self._accept, daemon=True).start()

    def cores(self, count):
        self.free = threading.Semaphore(count)

    def stop(self):
        with suppress(OSError):
            self.listener.shutdown(socket.SHUT_RDWR)
        self.listener.close()

    def ended(self, count):
        wait_until(lambda: sum("closed" in lease for lease in self.leases) >= count)
        assert len(self.leases) == count
        return self.leases

    def env(self, command=(), **more):
        base = {"PATH": os.environ["PATH"], "PYTHONDONTWRITEBYTECODE": "1", **more}
        return base | child_environment(self.url, base, command)

    def _accept(self):
        with suppress(OSError):
            while True:
                threading.Thread(target=self._serve, args=self.listener.accept()[:1], daemon=True).start()

    def _serve(self, connection):
        lease, granted = {}, threading.Event()
        with connection, connection.makefile("rb") as reader, suppress(OSError):
            lease["head"] = b""
            while (header := reader.readline()).strip():
                lease["head"] += header
            if not lease["head"]:
                return
            lease |= self._line(reader)
            mode = self.mode
            self.leases.append(lease)
            wait_until(lambda: self.mode != "hang")
            if mode == "refuse":
                connection.sendall(b"HTTP/1.1 403 Forbidden\r\nContent-Length: 0\r\n\r\n")
            elif mode != "drop":
                connection.sendall(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n1\r\n\n\r\n")
                granter = threading.Thread(target=self._grant, args=(connection, lease, granted), daemon=True)
                granter.start()
                if mode == "drop-after-grant":
                    granter.join()
                while mode != "drop-after-grant" and (line := self._line(reader)):
                    lease |= line
        if granted.is_set():
            self.free.release()
        lease["closed"] = True

    def _grant(self, connection, lease, granted):
        if self.free.acquire(timeout=lease["max_wait_s"]):
            granted.set()
        line = json.dumps({"start": True} | ({"nested": True} if self.mode == "nested" else {})) + "\n"
        with suppress(OSError):
            connection.sendall(f"{len(line):x}\r\n{line}\r\n".encode())

    @staticmethod
    def _line(reader):
        size = int(reader.readline() or b"0", 16)
        return json.loads(reader.read(size + 2)) if size else {}


@pytest.fixture
def daemon():
    mock = MockDaemon()
    yield mock
    mock.mode = "drop"
    mock.stop()


@pytest.fixture(scope="session")
def find_python():
    def find(version):
        found = [
            *Path.home().glob(f".pyenv/versions/{version}.*/bin/python"),
            Path(f"/usr/bin/python{version}"),
        ]
        return str(next(filter(Path.exists, found), None) or pytest.skip(f"needs Python {version}"))

    return find


@pytest.fixture(params=["own", "3.9", "3.13"])
def python(request, find_python):
    return sys.executable if request.param == "own" else find_python(request.param)


@pytest.fixture
def start(tmp_path):
    """Starts a process with pipes for its streams, and kills it when the test ends."""
    started = []

    def start(argv, env, **options):
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        started.append(subprocess.Popen(argv, env=env, cwd=tmp_path, text=True, **pipes | options))
        return started[-1]

    yield start
    for process in started:
        with process:
            process.kill()


@pytest.fixture
def program(daemon, python, start):
    """Starts Python code as `agentsched serve` would."""

    def program(code, **env):
        code = "import os, subprocess, sys\n" + textwrap.dedent(code)
        return start([python, "-u", "-W", "error::ResourceWarning", "-c", code], daemon.env(**env))

    return program

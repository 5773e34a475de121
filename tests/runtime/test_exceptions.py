"""A tool's exception reaches the agent with its type, message and attributes."""

import dataclasses
import http.server
import json
import subprocess
import threading
import urllib.error
import urllib.request

import aiohttp
import httpx2
import pytest

import agentsched as ags


class NotFound(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(404)
        self.send_header("X-Why", "gone")
        self.send_header("Content-Length", "7")
        self.end_headers()
        self.wfile.write(b"no page")

    def log_message(self, *_):
        pass


class Quota(Exception):
    def __init__(self, user, *, limit):
        super().__init__(f"{user} is over {limit}")
        self.limit, self.lock = limit, threading.Lock()


class Unprintable(Exception):
    def __str__(self):
        raise ValueError


@dataclasses.dataclass(frozen=True)
class Frozen(Exception):
    code: int


class Empty(Exception):
    def __len__(self):
        return 0


class Halt(BaseException):
    pass


@ags.tool
async def fail(how, url):
    match how:
        case "httpx":
            httpx2.get(url, trust_env=False).raise_for_status()
        case "urllib":
            urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url)
        case "aiohttp":
            async with aiohttp.ClientSession(raise_for_status=True) as session:
                await session.get(url)
        case "file":
            open("/no/such/file")  # noqa: SIM115
        case "json":
            json.loads("{")
        case "process":
            subprocess.run("echo out; exit 3", shell=True, check=True, capture_output=True)
        case "decode":
            b"\xff".decode()
    raise {
        "quota": Quota("ann", limit=5),
        "group": ExceptionGroup("two", [Quota("bob", limit=1), KeyError("k")]),
        "unprintable": Unprintable(),
        "frozen": Frozen(7),
        "empty": Empty(),
        "halt": Halt("now"),
    }[how]


CASES = {
    "httpx": (
        httpx2.HTTPStatusError,
        lambda e: (e.response.status_code, e.response.text, e.request.method),
        (404, "no page", "GET"),
    ),
    "urllib": (
        urllib.error.HTTPError,
        lambda e: (e.code, e.headers["X-Why"], e.read(), str(e)),
        (404, "gone", b"no page", "HTTP Error 404: Not Found"),
    ),
    "aiohttp": (
        aiohttp.ClientResponseError,
        lambda e: (e.status, e.headers["x-why"], e.request_info.method, str(e)[:3]),
        (404, "gone", "GET", "404"),
    ),
    "file": (FileNotFoundError, str, "[Errno 2] No such file or directory: '/no/such/file'"),
    "json": (json.JSONDecodeError, lambda e: (e.pos, e.doc), (1, "{")),
    "process": (subprocess.CalledProcessError, lambda e: (e.returncode, e.stdout), (3, b"out\n")),
    "decode": (
        UnicodeDecodeError,
        lambda e: (e.object, e.start, e.end, e.encoding),
        (b"\xff", 0, 1, "utf-8"),
    ),
    "quota": (Quota, lambda e: (str(e), e.limit), ("ann is over 5", 5)),
    "group": (ExceptionGroup, lambda e: [str(each) for each in e.exceptions], ["bob is over 1", "'k'"]),
    "unprintable": (Unprintable, lambda e: "in fail" in e.__notes__[0], True),
    "frozen": (Frozen, lambda e: e.code, 7),
    "empty": (Empty, len, 0),
    "halt": (ags.ToolError, str, "Halt: now"),
}


@pytest.fixture(scope="module")
def result(cluster):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), NotFound) as server:
        threading.Thread(target=server.serve_forever).start()

        async def agent(how):
            try:
                await fail(how, f"http://127.0.0.1:{server.server_port}/")
            except Exception as error:
                return error

        try:
            return ags.run(agent, CASES, policy="per-core", cores=1)
        finally:
            server.shutdown()


@pytest.mark.parametrize("how", CASES)
def test_it_arrives_whole(result, how):
    kind, read, expected = CASES[how]
    error = dict(zip(CASES, result.outputs, strict=True))[how]
    assert type(error) is kind
    assert read(error) == expected


def test_each_call_is_recorded_as_failed(result):
    assert [span.status for span in result.spans] == ["failed"] * len(CASES)

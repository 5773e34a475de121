import contextlib
import gzip
import socket
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

HTML = {"Content-Type": "text/html"}
ROUTES = {
    "/cats": (200, HTML, b"<nav>Home</nav><p>Cats purr when they rest.</p>"),
    "/caf%C3%A9": (200, {"Content-Type": "text/html; charset=KOI8-R"}, "<p>чай</p>".encode("koi8-r")),
    "/moved": (302, {"Location": "cats"}, b""),
    "/loop": (302, {"Location": "/loop"}, b""),
    "/to-file": (302, {"Location": "file:///no/such/page.html"}, b""),
    "/pdf": (200, {"Content-Type": "application/pdf"}, b"%PDF"),
    "/untyped": (200, {}, b"\x89PNG"),
    "/huge": (200, HTML, b" " * 5_000_001),
    "/gzip": (200, {**HTML, "Content-Encoding": "gzip"}, gzip.compress(b"<p>Small</p>")),
    "/huge-gzip": (200, {**HTML, "Content-Encoding": "gzip"}, gzip.compress(b" " * 6_000_000)),
    "/cut": (200, {**HTML, "Content-Length": "100"}, b"<p>"),
    "/trickle": (200, HTML, b""),
}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.seen.append(self.path)
        if self.path == "/silent":
            self.rfile.read()
            return
        status, headers, body = ROUTES.get(self.path, (404, HTML, b"<p>Gone</p>"))
        if self.path == "http://pages.invalid/inwards":  # asked of us as a proxy
            status, headers = 302, {"Location": f"{self.server.url}/cats"}
        with contextlib.suppress(ConnectionError):
            self.send_response(status)
            for name, value in headers.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body)
            while self.path == "/trickle":
                self.wfile.write(b" ")
                time.sleep(0.02)

    do_POST = do_PATCH = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def web():
    """A server with pages good and bad. `seen` lists the paths asked for."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.seen, server.url = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def refusing():
    """The URL of a port that we hold and do not listen on."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{held.getsockname()[1]}"

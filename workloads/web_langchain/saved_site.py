"""The saved pages: text from this Python's own documentation, served as HTML on loopback."""

import contextlib
import functools
import html
import math
import re
import socketserver
import sysconfig
import threading
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from http.server import BaseHTTPRequestHandler
from pathlib import Path

import agentsched as ags

from .subjects import PAGES, QUESTIONS

PAGE_WORDS = 2500
"""A page ends with the paragraph that reaches this many words."""


class SavedSite:
    """Serves pages from a daemon thread, for as long as the process lives."""

    def __init__(self, texts: Mapping[str, Sequence[str]]) -> None:
        self.pages = {f"/{name}.html": _html(name, paragraphs) for name, paragraphs in texts.items()}
        self._counts = {name: Counter(_keywords(" ".join(paragraphs))) for name, paragraphs in texts.items()}
        server = _Server(("127.0.0.1", 0), _Handler)
        server.pages = self.pages
        self.address = f"http://127.0.0.1:{server.server_address[1]}"
        threading.Thread(target=server.serve_forever, args=(60,), name="saved-site", daemon=True).start()

    def urls_for(self, question: str) -> list[str]:
        """A built-in question's own two pages, or else the two that match its words best."""
        names = QUESTIONS.get(question) or self._best_two(question)
        return [f"{self.address}/{name}.html" for name in names]

    def _best_two(self, question: str) -> list[str]:
        """By BM25, with no term for length, since the pages are equally long."""
        scores = dict.fromkeys(self._counts, 0.0)
        for word in dict.fromkeys(_keywords(question)):
            found = {name: counts[word] for name, counts in self._counts.items() if word in counts}
            rarity = math.log((len(scores) + 1) / (len(found) + 0.5))
            for name, count in found.items():
                scores[name] += rarity * count / (count + 1.2)
        return sorted(scores, key=lambda name: -scores[name])[:2]


@functools.cache
def serve() -> SavedSite:
    """The one site of this process."""
    return SavedSite({name: _article(name, sources.split()) for name, sources in PAGES.items()})


class _Server(socketserver.ThreadingTCPServer):  # HTTPServer would look its own name up in the DNS
    daemon_threads = True
    request_queue_size = 1024  # a connection that finds the backlog full is retried a second later
    pages: Mapping[str, bytes]


class _Handler(BaseHTTPRequestHandler):
    server: _Server
    timeout = 60

    def do_GET(self) -> None:
        if (page := self.server.pages.get(self.path)) is None:
            self.send_error(404)
            return
        self.send_response(200)
        self.send_header("Content-Type", "text/html; charset=utf-8")
        self.send_header("Content-Length", str(len(page)))
        self.end_headers()
        self.wfile.write(page)

    def handle(self) -> None:
        with contextlib.suppress(ConnectionError):  # the fetch was cancelled
            super().handle()

    def log_message(self, format: str, *args: object) -> None:
        pass


def _article(name: str, sources: Sequence[str]) -> list[str]:
    paragraphs: dict[str, None] = {}
    words = 0
    for paragraph in (paragraph for source in sources for paragraph in _prose(source)):
        if words >= PAGE_WORDS:
            break
        if paragraph not in paragraphs:
            paragraphs[paragraph] = None
            words += len(paragraph.split())
    if not paragraphs:
        raise ags.InputError(f"this Python lacks the documentation for the saved page on {name}")
    return list(paragraphs)


def _prose(source: str) -> Iterator[str]:
    """The source's paragraphs, less its examples and tables."""
    for text in _documentation(source):
        for block in re.split(r"\n\s*\n", text):
            if not re.search(r">>>|::=|[-=*~]{4}", block) and (paragraph := " ".join(block.split())):
                yield paragraph


def _documentation(source: str) -> list[str]:
    """A topic of `help()`, or the docstrings in a file. None, where this Python lacks the source."""
    try:
        if not source.endswith(".py"):
            from pydoc_data.topics import topics

            return [topics[source]]
        pieces = Path(sysconfig.get_path("stdlib"), source).read_text("utf-8").split('"""')
    except (ImportError, KeyError, OSError):
        return []
    # Triple-quoted strings that open a line. Importing or parsing so many modules would take seconds.
    return [
        text
        for before, text in zip(pieces[::2], pieces[1::2], strict=False)
        if before.rpartition("\n")[2].strip() in ("", "r")
    ]


def _keywords(text: str) -> list[str]:
    return [word.removesuffix("s") for word in re.findall(r"[^\W_]+", text.lower())]


def _html(name: str, paragraphs: Sequence[str]) -> bytes:
    title = f"Python {name.replace('-', ' ')}"
    menu = "".join(f'<li><a href="/{other}.html">{other}</a></li>' for other in PAGES)
    body = "\n".join(f"<p>{html.escape(paragraph)}</p>" for paragraph in paragraphs)
    return (
        f'<!doctype html>\n<html lang="en"><head><meta charset="utf-8"><title>{title}</title></head>\n'
        f"<body><nav><ul>{menu}</ul></nav>\n<article><h1>{title}</h1>\n{body}\n</article></body></html>\n"
    ).encode()

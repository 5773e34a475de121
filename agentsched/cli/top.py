"""Watch the sessions, queues, cores and LLM of `agentsched serve`, or of a Runtime with a stats_port."""

import asyncio
import os
import signal
import sys
import termios
import time
import tty
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import aiohttp
from rich.console import Console
from rich.live import Live
from rich.text import Text
from yarl import URL

from agentsched.analysis.dashboard import dashboard
from agentsched.analysis.text_table import printable
from agentsched.cli import flags
from agentsched.core.errors import InputError

_DEFAULT_URL = "http://127.0.0.1:8642"
_TIMEOUT_S = 3.0
_REFUSALS = {
    401: "wants its token: give the URL as http://HOST:PORT/token/TOKEN",
    403: "refuses this request: without a token, name it as localhost or 127.0.0.1",
}


def main(argv: Sequence[str]) -> int:
    parser = flags.Parser("top", __doc__)
    parser.add_argument("url", nargs="?", help=f"default: $AGENTSCHED_URL, or else {_DEFAULT_URL}")
    parser.add_argument("--once", action="store_true", help="print once and exit, as when not on a terminal")
    parser.add_argument(
        "--interval", type=flags.amount(), default=1.0, metavar="S", help="time between updates (default: 1)"
    )
    args = parser.parse_args(argv)
    url = _parse_url(args.url or os.environ.get("AGENTSCHED_URL") or _DEFAULT_URL)
    on_terminal = sys.stdout.isatty()
    console = Console(force_terminal=on_terminal, width=None if on_terminal else 120)
    if args.once or not on_terminal or console.is_dumb_terminal:
        console.print(dashboard(asyncio.run(_fetch(url)), str(url.origin()), console.width))
    else:
        asyncio.run(_watch_until_quit(url, console, args.interval))
    return 0


def _parse_url(text: str) -> URL:
    with suppress(ValueError):
        url = URL(text if "://" in text else f"http://{text}")
        if url.scheme in ("http", "https") and url.host:
            return url
    # The text may hold a token, so it is not repeated.
    raise InputError("the URL must be like http://HOST:PORT, or http://HOST:PORT/token/TOKEN")


async def _fetch(url: URL) -> dict[str, Any]:
    """Statistics that `dashboard` can show. The `InputError` names the server, and never its token."""
    try:
        async with (
            aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(total=_TIMEOUT_S)) as client,
            client.get(url / "agentsched/stats", allow_redirects=False) as reply,
        ):
            if reply.status == 200:
                stats: dict[str, Any] = await reply.json(content_type=None)
                dashboard(stats, "", 80)
                return stats
            cause = _REFUSALS.get(reply.status, f"has no agentsched statistics (HTTP {reply.status})")
    except TimeoutError:
        cause = f"did not answer within {_TIMEOUT_S:g} s"
    except aiohttp.ClientError:
        cause = "is not answering: is `agentsched serve` running there, or a Runtime with that stats_port?"
    except (ArithmeticError, AttributeError, LookupError, RecursionError, TypeError, ValueError):
        cause = "does not answer with the statistics of this version of agentsched"
    raise InputError(f"{url.origin()} {cause}")


async def _watch_until_quit(url: URL, console: Console, interval_s: float) -> None:
    watching = asyncio.create_task(_watch(url, console, interval_s))
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, watching.cancel)
    with _cancelled_by_q(watching), suppress(asyncio.CancelledError):
        await watching


async def _watch(url: URL, console: Console, interval_s: float) -> None:
    """While the source fails, its last figures stay on the screen, and it is asked again."""
    stats: dict[str, Any] | None = None
    fetched_s, problem = 0.0, ""

    def draw() -> None:
        if stats is None:
            live.update(Text(f"{problem}\nTrying again. q quits." if problem else ""), refresh=True)
            return
        alert = problem and f"No update for {time.monotonic() - fetched_s:.0f} s: {problem}"
        live.update(dashboard(stats, str(url.origin()), console.width, console.height, alert), refresh=True)

    with Live(console=console, screen=True, auto_refresh=False) as live:
        asyncio.get_running_loop().add_signal_handler(signal.SIGWINCH, draw)
        while True:
            try:
                stats, fetched_s, problem = await _fetch(url), time.monotonic(), ""
            except InputError as error:
                problem = printable(error)
            draw()
            await asyncio.sleep(interval_s)


@contextmanager
def _cancelled_by_q(task: asyncio.Task[None]) -> Iterator[None]:
    if not os.isatty(0):
        yield
        return

    def read_keys() -> None:
        if not (keys := os.read(0, 1024)) or b"q" in keys.lower():
            task.cancel()

    loop, settings = asyncio.get_running_loop(), termios.tcgetattr(0)
    tty.setcbreak(0, termios.TCSANOW)
    loop.add_reader(0, read_keys)
    try:
        yield
    finally:
        loop.remove_reader(0)
        termios.tcsetattr(0, termios.TCSAFLUSH, settings)

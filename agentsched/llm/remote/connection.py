"""The HTTP exchanges with one server. Whatever goes wrong in them is raised as a `Fault`."""

import asyncio
import json
import os
import ssl
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from agentsched.llm.remote.endpoint import Endpoint
from agentsched.llm.remote.faults import TRANSIENT, Fault, Stalled, explain, retry_after_s
from agentsched.llm.remote.gauges import ServerLoad, read_load
from agentsched.llm.remote.stream import Assembly

if TYPE_CHECKING:
    import aiohttp

_CONNECT_S = 10.0
_LOOK_UP_S = 15.0
_KEEP_ALIVE_S = 3.0
"""Under uvicorn's 5 s, so that a call is not sent on a connection that the server is just closing."""
_AFTER_FINISH_S = 2.0
"""How long a whole reply waits for its token counts and the end of the body."""
_MAX_BODY_BYTES = 8 << 20


class BadStatus(Fault):
    def __init__(self, response: "aiohttp.ClientResponse", body: bytes) -> None:
        headers, self.status = response.headers, response.status
        detail = "a redirect, which is not followed" if 300 <= self.status < 400 else explain(body).strip()
        super().__init__(
            f"answered {self.status}" + (f": {detail}" if detail else ""),
            transient=self.status in TRANSIENT,
            retry_after_s=retry_after_s(headers.get("Retry-After"), headers.get("Date"), time.time()),
        )


class Connection:
    def __init__(self, endpoint: Endpoint, key: str | None) -> None:
        self._endpoint = endpoint
        self._proxy = endpoint.proxy()
        authorization = endpoint.basic_auth or (key and f"Bearer {key}")
        self._headers = {"Authorization": authorization} if authorization else {}
        self._session: aiohttp.ClientSession | None = None
        self.secrets = (key or "", *endpoint.secrets, urlsplit(self._proxy or "").password or "")

    async def models(self) -> list[str] | None:
        """None if the server does not list them."""
        try:
            body = await self._get(self._endpoint.url("models"))
        except BadStatus as fault:
            if fault.status in (404, 405):
                return None
            raise
        try:
            return [str(model["id"]) for model in json.loads(body)["data"]]
        except (ValueError, LookupError, TypeError, RecursionError):
            raise Fault("is not an OpenAI-compatible server: its /models is no list of models") from None

    async def load(self) -> ServerLoad | None:
        return read_load((await self._get(self._endpoint.metrics_url)).decode(errors="replace"))

    async def stream(
        self, body: bytes, assembly: Assembly, on_piece: Callable[[str], None], stall_s: float
    ) -> None:
        """Fill `assembly` with a whole reply. `on_piece` gets "" for reasoning and for tool calls."""
        loop, pieces = asyncio.get_running_loop(), 0
        try:
            async with (
                _limit(stall_s, Stalled(stall_s)) as limit,
                self._request("POST", self._endpoint.url("chat/completions"), body) as response,
            ):
                while data := await _read(response):
                    text = assembly.feed(data)
                    # Keep-alive comments are no progress: a server can send them while its engine hangs.
                    if assembly.pieces > pieces:
                        pieces = assembly.pieces
                        limit.reschedule(loop.time() + stall_s)
                        on_piece(text)
                    if assembly.done or assembly.finish_reason:
                        limit.reschedule(loop.time() + min(stall_s, _AFTER_FINISH_S))
        except Fault as fault:
            if not (isinstance(fault, Stalled | _Broken) and (assembly.done or assembly.finish_reason)):
                raise
        text = assembly.end()
        if assembly.pieces > pieces:
            on_piece(text)

    async def close(self) -> None:
        session, self._session = self._session, None
        if session is not None:
            await session.close()

    async def _get(self, url: str) -> bytes:
        silent = Fault(f"did not answer in {_LOOK_UP_S:g} s", transient=True)
        async with _limit(_LOOK_UP_S, silent), self._request("GET", url) as response:
            return await _read_all(response)

    @asynccontextmanager
    async def _request(
        self, method: str, url: str, body: bytes | None = None
    ) -> AsyncIterator["aiohttp.ClientResponse"]:
        import aiohttp

        if self._session is None:
            self._session = aiohttp.ClientSession(
                # The scheduler is the only queue, so the pool has no limit.
                connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_KEEP_ALIVE_S),
                timeout=aiohttp.ClientTimeout(total=None, sock_connect=_CONNECT_S),
                cookie_jar=aiohttp.DummyCookieJar(),
            )
        # A compressing proxy would hold tokens back.
        posting = {"Content-Type": "application/json", "Accept-Encoding": "identity"} if body else {}
        try:
            response = await self._session.request(
                method,
                url,
                data=body,
                headers=self._headers | posting,
                proxy=self._proxy,
                allow_redirects=False,
            )
        except (aiohttp.ClientError, OSError, ValueError) as error:
            transient = not isinstance(error, aiohttp.ClientSSLError | ValueError)
            raise Fault(f"cannot be reached: {_cause(error)}", transient=transient) from None
        try:
            if response.status != 200:
                raise BadStatus(response, await _read_all(response))
            yield response
        finally:
            # A body read to its end has freed its connection. Closing any other stops the generation.
            response.close()


class _Broken(Fault):
    """The connection was lost in the middle of a body."""


@asynccontextmanager
async def _limit(seconds: float, fault: Fault) -> AsyncIterator[asyncio.Timeout]:
    limit = asyncio.timeout(seconds)
    try:
        async with limit:
            yield limit
    except TimeoutError:
        if not limit.expired():
            raise
        raise fault from None


async def _read(response: "aiohttp.ClientResponse") -> bytes:
    try:
        return await response.content.readany()
    except Exception:  # aiohttp's parser and transport each raise their own kinds.
        raise _Broken("cut the connection before the reply was whole", transient=True) from None


async def _read_all(response: "aiohttp.ClientResponse") -> bytes:
    body = bytearray()
    while len(body) < _MAX_BODY_BYTES and (data := await _read(response)):
        body += data
    return bytes(body)


def _cause(error: BaseException) -> str:
    """The library's own text often repeats the URL, so it is the last resort."""
    error = getattr(error, "os_error", error)
    if isinstance(error, TimeoutError):
        return f"no connection in {_CONNECT_S:g} s"
    if isinstance(error, OSError) and not isinstance(error, ssl.SSLError) and (error.errno or 0) > 0:
        return os.strerror(error.errno or 0)
    text = getattr(error, "strerror", None) or getattr(error, "message", None)
    return text if isinstance(text, str) and text else type(error).__name__

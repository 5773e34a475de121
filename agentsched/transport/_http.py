"""The transport, and clients that use it."""

import functools
import sys
from collections.abc import AsyncIterator, Iterator
from types import ModuleType
from typing import Any

import httpx2

from agentsched.core.errors import check_count
from agentsched.llm.messages import Reply
from agentsched.transport import _wire
from agentsched.transport._call import AsyncCall, Event, ThreadCall


class Transport(httpx2.BaseTransport, httpx2.AsyncBaseTransport):
    """Answers POST .../chat/completions from the LLM of the run that the calling agent belongs to.

    It fits the sync and the async clients of both httpx2 and httpx, and holds no state, so one can serve
    every request and every run. `max_tokens` applies to requests that set no limit of their own.
    """

    def __init__(self, max_tokens: int | None = None) -> None:
        check_count("max_tokens", max_tokens)
        self.max_tokens = max_tokens

    def handle_request(self, request: Any) -> Any:
        try:
            _wire.check_route(request.method, request.url.path)
            completion = _wire.parse(request.read(), request.headers, self.max_tokens)
            call = ThreadCall(completion)
        except Exception as error:
            return _failure(request, error)
        return _response(request, completion, call, call.next())

    async def handle_async_request(self, request: Any) -> Any:
        try:
            _wire.check_route(request.method, request.url.path)
            completion = _wire.parse(await request.aread(), request.headers, self.max_tokens)
            call = AsyncCall(completion)
        except Exception as error:
            return _failure(request, error)
        return _response(request, completion, call, await call.next())


def async_client(max_tokens: int | None = None) -> httpx2.AsyncClient:
    """The `http_client` of an `openai.AsyncOpenAI`."""
    return httpx2.AsyncClient(transport=Transport(max_tokens), trust_env=False)


def client(max_tokens: int | None = None) -> httpx2.Client:
    """The `http_client` of an `openai.OpenAI`, which an agent calls through `asyncio.to_thread`."""
    return httpx2.Client(transport=Transport(max_tokens), trust_env=False)


class _Events:
    """The body of a streamed response. Closing it cancels the call."""

    def __init__(self, completion: _wire.CompletionResponse, call: Any, first: Event) -> None:
        self._completion = completion
        self._call = call
        self._first = first
        self._streamed: set[str] = set()

    def __iter__(self) -> Iterator[bytes]:
        event = self._first
        yield self._completion.opening() + self._encode(event)
        while isinstance(event, dict):
            event = self._call.next()
            yield self._encode(event)

    async def __aiter__(self) -> AsyncIterator[bytes]:
        event = self._first
        yield self._completion.opening() + self._encode(event)
        while isinstance(event, dict):
            event = await self._call.next()
            yield self._encode(event)

    def close(self) -> None:
        self._call.cancel()

    async def aclose(self) -> None:
        self._call.cancel()

    def _encode(self, event: Event) -> bytes:
        if isinstance(event, dict):
            self._streamed.update(event)
            return self._completion.piece(event)
        if isinstance(event, Reply):
            return self._completion.closing(event, self._streamed)
        return _wire.event(_wire.describe(event)[1])


def _response(
    request: Any, completion: _wire.CompletionResponse, call: AsyncCall | ThreadCall, first: Event
) -> Any:
    """Build the response after the first event, so that a call that fails at once gets an error status."""
    library = _library(request)
    if isinstance(first, BaseException):
        return _failure(request, first)
    if isinstance(first, Reply) and not completion.stream:
        headers = {"content-type": "application/json"}
        return library.Response(200, headers=headers, content=completion.whole(first))
    body = _body_type(library)(completion, call, first)
    return library.Response(200, headers={"content-type": "text/event-stream"}, stream=body)


def _failure(request: Any, error: BaseException) -> Any:
    # The back end has already retried what is worth retrying, and did so through the scheduler.
    status, body = _wire.describe(error)
    headers = {"content-type": "application/json", "x-should-retry": "false"}
    return _library(request).Response(status, headers=headers, content=_wire.encode(body))


def _library(request: Any) -> ModuleType:
    """OpenAI's client uses httpx2 and Haystack uses httpx. Each accepts only its own kind of response."""
    legacy = sys.modules.get("httpx")
    return legacy if legacy is not None and isinstance(request, legacy.Request) else httpx2


@functools.cache
def _body_type(library: ModuleType) -> type:
    return type("Events", (_Events, library.SyncByteStream, library.AsyncByteStream), {})

"""The LLM servers behind the gateway: which replica gets a call, and whether a failed one is sent again."""

import asyncio
import random
import time
from collections.abc import Iterable

import aiohttp
from multidict import CIMultiDict
from yarl import URL

from agentsched.core.events import LlmLoad
from agentsched.core.kv_history import KvHistory
from agentsched.llm.remote import keys
from agentsched.llm.remote.connection import Connection, new_http_session
from agentsched.llm.remote.endpoint import parse_endpoints
from agentsched.llm.remote.faults import OUTAGES, TRANSIENT, backoff_s, retry_after_s
from agentsched.llm.remote.polling import Poller
from agentsched.llm.remote.replicas import REST_S, STRIKES, ServerReplica, choose

_POLL_S = 0.5
_LONGEST_RETRY_AFTER_S = 10.0
"""A server that asks for a longer wait is left to the caller, whose own time-out is running."""
_FIRST_POLL_S = 2.0
_UNADDED = ("Accept", "Accept-Encoding", "Content-Type", "User-Agent")


class Upstream:
    def __init__(self, urls: str, api_key_env: str | None, retries: int) -> None:
        self.replicas = [
            ServerReplica(
                each,
                Connection(each, (api_key_env and keys.key_for(each, "api_key_env", api_key_env)) or None),
                True,
            )
            for each in parse_endpoints("llm", urls)
        ]
        self.retried = 0
        self.kv_tokens: int | None = None
        """The size of a replica's KV cache, once one has told it."""
        self._proxies = {replica: replica.endpoint.proxy() for replica in self.replicas}
        self._retries = retries
        self._poller = Poller(self.replicas, _POLL_S)
        self._jitter = random.Random()

    async def open(self) -> None:
        """A server that is not up yet is no error. One that is tells the policy the size of its KV cache."""
        self._http = new_http_session(auto_decompress=False, skip_auto_headers=_UNADDED)
        self._first_poll = asyncio.create_task(self._poller.poll())
        await asyncio.wait([self._first_poll], timeout=_FIRST_POLL_S)

    async def close(self) -> None:
        self._first_poll.cancel()
        await self._poller.close()
        await self._http.close()
        for replica in self.replicas:
            await replica.connection.close()

    def load(self) -> LlmLoad:
        return self._poller.sample

    def take(self, history: KvHistory) -> ServerReplica:
        """The replica for a session's call. Lower its `outstanding` when the call has ended."""
        replica = choose(self.replicas, time.monotonic(), history)
        replica.outstanding += 1
        replica.calls += 1
        self.kv_tokens = (replica.load and replica.load.kv_tokens) or self.kv_tokens
        if not replica.healthy:  # The others pass it over until this trial call has shown how it is.
            replica.resting_until_s = time.monotonic() + REST_S
        self._poller.start()
        return replica

    def for_other_routes(self) -> Iterable[ServerReplica]:
        """In a fixed order, since a file or a batch exists only on the replica that made it."""
        return sorted(self.replicas, key=lambda replica: not replica.healthy)

    async def send(
        self, replica: ServerReplica, method: str, path: str, headers: CIMultiDict[str], body: bytes
    ) -> aiohttp.ClientResponse:
        """`path` is raw, with its query. The caller's credentials go on unless the user gave us others."""
        endpoint, key = replica.endpoint, replica.connection.key
        if endpoint.basic_auth or key:
            headers = headers.copy()
            headers["Authorization"] = endpoint.basic_auth or f"Bearer {key and key.value}"
            if key and "x-api-key" in headers:
                headers["x-api-key"] = key.value
        url = endpoint.base + path.removeprefix("/v1") if path.startswith("/v1/") else endpoint.root + path
        url += endpoint.query and ("&" if "?" in path else "?") + endpoint.query[1:]
        return await self._http.request(
            method,
            URL(url, encoded=True),
            data=body or None,
            headers=headers,
            proxy=self._proxies[replica],
            allow_redirects=False,
        )

    def retry_in_s(
        self, replica: ServerReplica, response: aiohttp.ClientResponse | None, session: int, attempt: int
    ) -> float | None:
        """Note how a try went. Returns the wait before the next, or None if its response is the answer."""
        if response is not None and response.status not in TRANSIENT:
            replica.resting_until_s = None
            replica.failed.clear()
            return None
        headers = response.headers if response else {}
        asked_s = retry_after_s(headers.get("Retry-After"), headers.get("Date"), time.time())
        replica.failed.add(session)
        if response is None or response.status in OUTAGES or len(replica.failed) >= STRIKES:
            replica.resting_until_s = time.monotonic() + min(asked_s or REST_S, _LONGEST_RETRY_AFTER_S)
            replica.failed.clear()
        elsewhere = any(other.healthy and session not in other.failed for other in self.replicas)
        too_long = not elsewhere and (asked_s or 0.0) > _LONGEST_RETRY_AFTER_S
        if (
            attempt >= self._retries + len(self.replicas) - 1
            or too_long
            or headers.get("x-should-retry") == "false"
        ):
            return None
        self.retried += 1
        return 0.0 if elsewhere else asked_s or backoff_s(attempt, self._jitter.random())

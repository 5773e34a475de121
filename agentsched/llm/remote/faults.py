"""How a server fails a call, and how long to wait before the next try."""

import email.utils
import json
import math
from datetime import UTC
from typing import Any

from agentsched.core.errors import LlmError
from agentsched.llm.backend import TryAgain

TRANSIENT = (408, 409, 429, *range(500, 600))
"""The statuses that OpenAI's own client retries."""
OUTAGES = (408, 429, 502, 503, 504)
"""Statuses that blame the server, not the call. Gateways send 502 and 504 while a server restarts."""

_FIRST_BACKOFF_S = 0.5
_MAX_BACKOFF_S = 15.0


class ServerFault(Exception):
    """What went wrong with one try. Its text comes from outside, and has not been redacted yet.

    A `transient` fault is worth another try. An `outage` is one that any other call would have met too.
    """

    def __init__(
        self,
        reason: str,
        *,
        transient: bool = False,
        outage: bool = False,
        retry_after_s: float | None = None,
    ) -> None:
        super().__init__(reason)
        self.transient = transient or outage
        self.outage = outage
        self.retry_after_s = retry_after_s


class Stalled(ServerFault):
    def __init__(self, silent_s: float) -> None:
        super().__init__(f"sent no token for {silent_s:g} s (see --llm-timeout)", outage=True)


class NoReplica(TryAgain):
    """Every replica is down or busy."""


class GaveUp(LlmError):
    """The server has produced nothing and is not worth another try. Another back end may be."""


class CallFailed(LlmError):
    """Replicas that are not known to be down have failed this call. Another back end may serve it."""


class CallFailedForNow(CallFailed, TryAgain):
    """Like `CallFailed`, but the call has retries left."""


def backoff_s(attempt: int, draw: float) -> float:
    """The wait before a retry. `draw`, from 0 to 1, is jitter that spreads out calls that failed together."""
    return min(_FIRST_BACKOFF_S * 2.0 ** min(attempt, 16), _MAX_BACKOFF_S) * (1 + draw) / 2


def retry_after_s(header: str | None, date: str | None, now_s: float) -> float | None:
    """A Retry-After in seconds or as a date. The server's own `date` is preferred to our Unix time."""
    if header is None:
        return None
    try:
        seconds = float(header)
    except ValueError:
        then_s = _unix_s(header)
        return None if then_s is None else max(0.0, then_s - (_unix_s(date or "") or now_s))
    return seconds if math.isfinite(seconds) and seconds >= 0 else None


def explain(body: bytes) -> str:
    """The reason in an error's body, whichever server's shape it has."""
    try:
        return reason_in(json.loads(body))
    except (ValueError, RecursionError):
        return body.decode(errors="replace")


def details_in(body: bytes) -> dict[str, Any]:
    """The fields by which a program tells one error from another, such as a context that is too long."""
    try:
        error = json.loads(body)
        error = error.get("error", error)
        return {name: error.get(name) for name in ("type", "code", "param") if error.get(name) is not None}
    except (ValueError, RecursionError, AttributeError):
        return {}


def reason_in(error: Any) -> str:
    while isinstance(error, dict) and (inner := error.get("error") or error.get("message")):
        error = error.get("message") or inner
    if isinstance(error, dict):
        error = error.get("detail", error)
    return error if isinstance(error, str) else json.dumps(error)


def _unix_s(text: str) -> float | None:
    try:
        moment = email.utils.parsedate_to_datetime(text)
    except (ValueError, OverflowError):
        return None
    return (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp()

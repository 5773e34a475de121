"""What a policy can learn from: only what a real scheduler could see, and only after the fact."""

from typing import NamedTuple, Protocol

from agentsched.core.work import Call, Request, Status


class Cost(NamedTuple):
    """What a call that ran to its end turned out to cost. A figure that is not available is None.

    A call that ran as one with others has its share of their `cpu_s`, and `together` counts them all.
    `worked_s` is its time in the worker. The rest of its time went on the trip, or on a busy driver.
    """

    cpu_s: float | None = None
    runqueue_s: float | None = None
    together: int = 1
    input_tokens: int | None = None
    output_tokens: int | None = None
    worked_s: float | None = None


class LlmLoad(NamedTuple):
    """What the LLM servers last said of themselves, all replicas together.

    `waiting` calls have arrived and not begun. `kv_usage` is the share of the KV cache that running calls
    hold, and `kv_tokens` its size. A polled sample has `taken_s`, on `time.monotonic`, which tells a new one
    from one that was reported before. Without it, the figures are those of this moment.
    """

    waiting: int | None = None
    kv_usage: float | None = None
    kv_tokens: int | None = None
    taken_s: float | None = None


class Learner(Protocol):
    def call_started(self, now_s: float, call: Call) -> None:
        """A call that was taken has found a worker. Its batched_calls are asked for after this."""

    def call_ended(self, now_s: float, call: Call, cost: Cost | None) -> None:
        """A running call's work has stopped. It has no `cost` if it failed or was cut short."""

    def call_adopted(self, call: Call, cost: Cost) -> None:
        """A guess has answered this call, which is either still new or has just ended with no cost."""
        return None

    def request_left(self, request: Request, status: Status) -> None:
        """A request has its outcome. Calls of it may still be running."""

    def server_reported(self, now_s: float, load: LlmLoad) -> None: ...

    def host_reported(self, now_s: float, busy_cores: float) -> None:
        """How many cores were lately in use. It comes with each wake-up that was asked for."""

    def explain(self) -> dict[str, object]:
        """What it has learned and chosen, as plain data for the result."""


class Watcher(Protocol):
    """Sees the calls of any policy, and has no say in them. `request.calls` is already up to date."""

    def call_ready(self, now_s: float, call: Call) -> None: ...

    def call_started(self, now_s: float, call: Call) -> None: ...

    def call_ended(self, now_s: float, call: Call) -> None: ...

    def call_withdrawn(self, call: Call) -> None:
        """It had not started."""

    def request_left(self, request: Request) -> None:
        """Calls of it may still be running."""

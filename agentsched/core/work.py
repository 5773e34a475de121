"""Requests and calls as the scheduler sees them. Nothing here tells what a call will cost."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Literal

from agentsched.core.kv_history import KvHistory

Kind = Literal["cpu", "gpu"]
Status = Literal["completed", "failed", "rejected", "cancelled"]

KINDS: tuple[Kind, ...] = ("cpu", "gpu")
STATUSES: tuple[Status, ...] = ("completed", "failed", "rejected", "cancelled")


@dataclass(slots=True, eq=False)
class Request:
    """One run of an agent. `name` is its class in reports, and `kind` the resource that it leans on.

    `deadline_s` is a time on the driver's clock. `marks` are the driver's notes on how it was served,
    and `kv_history` those on its KV cache. Only the scheduler writes the fields after them.
    """

    id: int
    name: str
    kind: Kind
    arrival_s: float
    deadline_s: float | None = None
    marks: tuple[str, ...] = ()
    kv_history: KvHistory | None = None

    state: Literal["new", "waiting", "admitted", "leaving", "gone"] = "new"
    admitted_s: float | None = None
    used_tool: bool = False
    left_cpu_stage: bool = False
    calls: dict[int, "Call"] = field(default_factory=dict)
    group: str = ""
    """Its class as `auto` counts it: the name, unless too many names are present."""


@dataclass(slots=True, eq=False)
class Call:
    """A tool call or an LLM call. Ids rise in the order in which calls become ready.

    `pool` names the workers that can run it, or is None when it needs none. Up to `most_together` calls
    with the same `batch_key` can run as one. `tokens` is about how much KV cache an LLM call will need.
    A `prefill` on the CPU takes cores as a tool call does, but is a part of an LLM call.
    Only the scheduler writes the fields after it.
    """

    id: int
    request: Request
    kind: Literal["tool", "llm"]
    name: str
    threads: int = 0
    pool: str | None = None
    most_together: int = 1
    batch_key: Hashable = None
    tokens: int = 0
    prefill: bool = False

    state: Literal["new", "queued", "parked", "recalled", "running", "gone"] = "new"
    ready_s: float = 0.0
    start_s: float | None = None
    node: str | None = None
    """Where a tool call runs, if there are nodes."""
    waited_for_worker: bool = False
    batched: bool = False
    """It runs as one with another call, on that call's threads and worker."""

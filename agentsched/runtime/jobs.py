"""A call's work, as the lease driver starts and stops it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol, Self

from agentsched.core.events import Cost


@dataclass(slots=True)
class SpanDraft:
    """What a job knows of a span. Times are on `time.monotonic`; None means when the call started, or ended.

    `name` and `ready_s` are the call's own unless they are given.
    """

    kind: Literal["tool", "prefill", "decode", "llm"]
    start_s: float | None = None
    end_s: float | None = None
    first_token_s: float | None = None
    figures: Mapping[str, Any] = field(default_factory=dict)
    name: str | None = None
    ready_s: float | None = None


@dataclass(slots=True)
class Outcome:
    """How a job ended. With no `spans`, it never began. Unless `recorded`, a later span takes them in.

    It has a `cost` only if it ran to its end without an error.
    """

    spans: Sequence[SpanDraft]
    value: Any = None
    error: BaseException | None = None
    cost: Cost | None = None
    recorded: bool = True


Finished = Callable[[Outcome], None]


class Job(Protocol):
    def start(self, node: str, finished: Finished) -> None:
        """`finished` is called once, later, on the event loop, when the work has stopped."""

    def stop(self) -> None:
        """End the work early if that is possible. May be asked more than once."""


class BatchableJob(Job, ABC):
    """The job of a call that may run in a batch."""

    @abstractmethod
    def join(self, others: Sequence[Job]) -> Self:
        """One job for this one and the others, none of which has started."""

    @abstractmethod
    def shares(self, outcome: Outcome) -> list[Outcome]:
        """What each call of a joined job gets."""

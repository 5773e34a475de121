"""A call's work, as the driver starts and stops it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

from agentsched.core.events import Cost


@dataclass(slots=True)
class Stretch:
    """One span to be. Times are on `time.monotonic`; None means when the call started, or ended.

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
    """How a job ended. With no stretches, it never began. Unless `recorded`, a later span takes them in."""

    stretches: Sequence[Stretch]
    value: Any = None
    error: BaseException | None = None
    recorded: bool = True
    worked_s: float | None = None

    def cost(self) -> Cost | None:
        if self.error is not None or not self.stretches:
            return None
        figures = {**self.stretches[-1].figures, "worked_s": self.worked_s}
        return Cost(**{name: figures[name] for name in Cost._fields if name in figures})


Finished = Callable[[Outcome], None]


class Job(Protocol):
    def start(self, finished: Finished) -> None:
        """`finished` is called once, later, on the event loop, when the work has stopped."""

    def stop(self) -> None:
        """End the work early if that is possible. May be asked more than once."""

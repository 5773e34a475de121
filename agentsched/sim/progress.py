"""Where a simulated request and its steps have got to."""

from collections.abc import Callable, Sequence
from typing import Any

from agentsched.core.work import Call, Request
from agentsched.gpu.fleet import Generation
from agentsched.scenario.demand import Program


class SimRequest:
    """An admitted request. A chain needs no more than its steps; a graph also tracks what each awaits."""

    __slots__ = ("after", "awaited", "followers", "left", "measured", "request", "spans", "steps")

    def __init__(self, request: Request, program: Program, measured: bool) -> None:
        self.request = request
        self.steps = program.steps
        self.after = after = program.after
        self.measured = measured
        if after is not None:
            self.left = len(after)
            self.awaited = [len(earlier) for earlier in after]
            self.spans: list[tuple[int, ...]] = [()] * len(after)
            self.followers: list[list[int]] = [[] for _ in after]
            for index, earlier in enumerate(after):
                for other in earlier:
                    self.followers[other].append(index)


class Work:
    """One step in progress."""

    __slots__ = (
        "after",
        "batched_calls",
        "call",
        "cpu_s",
        "demand",
        "flight",
        "generation",
        "index",
        "parts",
        "text_s",
        "then",
    )

    call: Call
    cpu_s: float
    generation: Generation
    parts: int
    text_s: float
    then: Callable[["Work", float, float], None]

    def __init__(self, flight: SimRequest, index: int, after: tuple[int, ...]) -> None:
        self.flight = flight
        self.index = index
        self.demand: Any = flight.steps[index]
        self.after = after
        self.batched_calls: Sequence[Work] = ()
        """The steps that run as one with it. Its demand is then that of them all."""

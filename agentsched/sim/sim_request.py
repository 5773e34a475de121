"""Where a simulated request and its steps have got to."""

from collections.abc import Callable, Sequence
from typing import Any

from agentsched.core.work import Call, Request
from agentsched.gpu.fleet import Generation
from agentsched.scenario.demand import Demand, Program


class SimRequest:
    """An admitted request. A chain tracks the `index` of its step, and a graph what each step awaits.

    `tool_cpu_s` and `llm_s` are what its calls have used so far. Its class's kind is learned from them.
    """

    __slots__ = (
        "after",
        "awaited",
        "followers",
        "index",
        "left",
        "llm_s",
        "measured",
        "request",
        "spans",
        "steps",
        "tool_cpu_s",
    )

    def __init__(self, request: Request, program: Program, measured: bool) -> None:
        self.request = request
        self.steps = program.steps
        self.after = after = program.after
        self.measured = measured
        self.index = 0
        self.tool_cpu_s = self.llm_s = 0.0
        if after is not None:
            self.left = len(after)
            self.awaited = [len(earlier) for earlier in after]
            self.spans: list[tuple[int, ...]] = [()] * len(after)
            self.followers: list[list[int]] = [[] for _ in after]
            for index, earlier in enumerate(after):
                for other in earlier:
                    self.followers[other].append(index)

    def steps_ahead(self) -> Sequence[Demand]:
        """The steps that have not become ready yet."""
        if self.after is None:
            return self.steps[self.index + 1 :]
        return [step for step, awaited in zip(self.steps, self.awaited, strict=True) if awaited]


class Work:
    """One step in progress, or one of the calls that a wrapper has made of it."""

    __slots__ = (
        "after",
        "batch",
        "call",
        "cpu_s",
        "demand",
        "earlier",
        "generation",
        "index",
        "parts",
        "progress",
        "text_s",
        "then",
    )

    call: Call
    cpu_s: float
    earlier: dict[str, Any] | None
    """Of an LLM call: the span fields of a CPU job that began its prefill."""
    generation: Generation | None
    parts: int
    """Of an LLM call: how many of its generation and its detokenising have yet to end."""
    text_s: float
    then: Callable[["Work", float, float], bool]
    """Takes the CPU time and run-queue time of its CPU job. Returns whether a call has ended."""

    def __init__(self, progress: SimRequest, index: int, after: tuple[int, ...]) -> None:
        self.progress = progress
        self.index = index
        self.demand: Any = progress.steps[index]
        self.after = after
        self.batch: Sequence[Work] = ()
        """While it runs in a batch, all of that batch. The first one's demand is that of them all."""
        self.earlier = self.generation = None

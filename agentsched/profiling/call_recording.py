"""Records the calls of a user's agent, so that a profile can repeat them without running the agent again."""

import asyncio
import copy
import time
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from agentsched.llm.backend import OnText
from agentsched.llm.messages import Prompt, Reply
from agentsched.runtime import context
from agentsched.runtime.orders import Agent
from agentsched.runtime.tools import Tool

_SHORTEST_PAUSE_S = 0.005


@dataclass
class _RecordedCall:
    """`after` lists the calls that had ended before this one.

    `pause_s` is the time since the last of them.
    """

    make: Callable[[context.Caller], Awaitable[Any]]
    after: list[int]
    pause_s: float


class CallRecording:
    """One request's calls. `record` runs the agent, and `replay` makes the same calls in the same order."""

    def __init__(self, agent: Agent) -> None:
        self.tools: set[Tool[..., Any]] = set()
        self._agent = agent
        self._calls: dict[int, _RecordedCall] = {}
        self._made = 0

    async def record(self, input: Any) -> Any:
        self._caller, self._last_end_s = context.current("a profile"), time.monotonic()
        context.caller.set(self)
        return await self._agent(input)

    async def replay(self, input: Any) -> None:
        caller, tasks = context.current("a profile"), dict[int, asyncio.Task[None]]()

        async def make(call: _RecordedCall) -> None:
            for earlier in call.after:
                await tasks[earlier]
            if call.pause_s >= _SHORTEST_PAUSE_S:
                await asyncio.sleep(call.pause_s)
            with suppress(Exception):  # The recorded agent completed, so it handled any error of this call.
                await call.make(caller)

        async with asyncio.TaskGroup() as group:
            tasks |= {number: group.create_task(make(call)) for number, call in sorted(self._calls.items())}

    @property
    def ended(self) -> bool:
        return self._caller.ended

    @property
    def loop(self) -> asyncio.AbstractEventLoop:
        return self._caller.loop

    def emit(self, piece: Any) -> None:
        self._caller.emit(piece)

    async def call_tool(self, tool: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
        self.tools.add(tool)
        kept = args, kwargs
        # A value that cannot be copied cannot be pickled either, so the call itself reports the error.
        with suppress(Exception):
            kept = copy.deepcopy(kept)
        return await self._keep(
            self._caller.call_tool(tool, args, kwargs), lambda to: to.call_tool(tool, *kept)
        )

    async def call_llm(self, prompt: Prompt, on_text: OnText | None) -> Reply:
        reply: Reply = await self._keep(
            self._caller.call_llm(prompt, on_text), lambda to: to.call_llm(prompt, None)
        )
        return reply

    async def _keep(self, running: Awaitable[Any], make: Callable[[context.Caller], Awaitable[Any]]) -> Any:
        number, self._made = self._made, self._made + 1
        call = _RecordedCall(make, list(self._calls), time.monotonic() - self._last_end_s)
        try:
            return await running
        finally:
            if (task := asyncio.current_task()) and not task.cancelling():
                self._calls[number], self._last_end_s = call, time.monotonic()

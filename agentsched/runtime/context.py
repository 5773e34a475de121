"""Which request the running code belongs to."""

import asyncio
from collections.abc import Mapping
from contextvars import ContextVar
from typing import Any, Protocol

from agentsched.llm.backend import OnText
from agentsched.llm.messages import Prompt, Reply

AGENT_TASK = "agentsched-agent"
"""The name of each task that runs an agent."""


class Caller(Protocol):
    """An admitted request, as its agent sees it."""

    @property
    def ended(self) -> bool: ...

    @property
    def loop(self) -> asyncio.AbstractEventLoop:
        """The event loop on which the request's calls must be made."""

    def emit(self, piece: Any) -> None: ...

    async def call_tool(self, tool: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any: ...

    async def call_llm(self, prompt: Prompt, on_text: OnText | None) -> Reply: ...


caller: ContextVar[Caller | None] = ContextVar("agentsched_caller", default=None)


def current(what: str) -> Caller:
    request = caller.get()
    if request is None:
        raise RuntimeError(f"{what} works only inside an agent that agentsched.run or Runtime.submit started")
    if request.ended:
        raise RuntimeError(f"{what} was called by a task that outlived its request")
    return request

"""Short requests, some of which go wrong in a known way. Workers import this, so it stays light."""

import asyncio
import os
import random
import signal
import threading
import time
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

import agentsched as ags


@ags.tool
def act(fault: str) -> object:
    if fault == "raise":
        raise ValueError("as asked")
    if fault == "crash":
        os.kill(os.getpid(), signal.SIGKILL)
    return threading.Lock() if fault == "unpicklable" else fault


@ags.tool(timeout_s=0.05)
def hang(_: str) -> None:
    time.sleep(600)


@ags.tool
def burn(seconds: float) -> None:
    end_s = time.thread_time() + seconds
    while time.thread_time() < end_s:
        pass


async def ask(fault: str) -> str:
    return await ags.generate(f"{fault} {await act('prompt')}", max_tokens=4)


async def linger(fault: str) -> None:
    await act(fault)
    await asyncio.Event().wait()


class Case(NamedTuple):
    agent: Callable[[str], Awaitable[Any]]
    input: str
    outcome: type | tuple[type, ...]
    """Of what `submit` returns or raises."""
    share: float = 0.0
    deadline: bool = False
    cancel: bool = False


CASES = {
    "plain": Case(act, "plain", str, 0.80),
    "raise": Case(act, "raise", ValueError, 0.03),
    "unpicklable": Case(act, "unpicklable", ags.ToolError, 0.02),
    "cancellation": Case(linger, "plain", asyncio.CancelledError, 0.03, cancel=True),
    "deadline": Case(linger, "plain", (TimeoutError, ags.Rejected), 0.03, deadline=True),
    "llm": Case(ask, "plain", str, 0.06),
    "llm 400": Case(ask, "400", ags.LlmError, 0.005),
    "llm 503": Case(ask, "503", ags.LlmError, 0.005),
    "llm error in a 200": Case(ask, "error", ags.LlmError, 0.005),
    "llm stream cut": Case(ask, "cut", ags.LlmError, 0.005),
    "llm cancelled": Case(ask, "stall", asyncio.CancelledError, 0.01, cancel=True),
    "time-out": Case(hang, "plain", ags.ToolError),
    "crash": Case(act, "crash", ags.ToolError),
}
_GIVE_UP_S = 0.1


def case_of(number: int, rng: random.Random, kill_every: int) -> str:
    if number % kill_every == kill_every // 2:
        return ("crash", "time-out")[number // kill_every % 2]
    return rng.choices(list(CASES), [case.share for case in CASES.values()])[0]


async def ends_as_it_should(runtime: ags.Runtime, case: Case, name: str | None, rng: random.Random) -> bool:
    """Callers give up at a random moment, which finds requests in every state."""
    after_s = rng.uniform(0.001, _GIVE_UP_S)
    submitted = asyncio.ensure_future(
        runtime.submit(case.agent, case.input, name=name, deadline_s=after_s if case.deadline else 3600)
    )
    if case.cancel:
        asyncio.get_running_loop().call_later(after_s, submitted.cancel)
    [ending] = await asyncio.gather(submitted, return_exceptions=True)
    return isinstance(ending, case.outcome)

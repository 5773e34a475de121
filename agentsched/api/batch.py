"""`run`: a list of inputs through one agent, under one policy."""

import asyncio
import os
import threading
from collections.abc import Coroutine, Iterable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, TypeVar, Unpack

from agentsched import policies
from agentsched.api.discovery import discover
from agentsched.api.result import Result
from agentsched.core.arrivals import Load
from agentsched.core.errors import InputError
from agentsched.core.policy import Policy
from agentsched.core.work import Kind
from agentsched.formats.interrupted import open_folder
from agentsched.formats.results import ResultFolder
from agentsched.runtime import resuming
from agentsched.runtime.launch import open_session
from agentsched.runtime.options import OptionNames, Options
from agentsched.runtime.plan import Agent, Order, Plan
from agentsched.runtime.tools import Tool

T = TypeVar("T")


def run(
    agent: Agent,
    inputs: Iterable[Any],
    *,
    policy: Policy | str = policies.DEFAULT,
    rate: float | None = None,
    concurrency: int | None = None,
    seed: int = 0,
    kind: Kind | None = None,
    tools: Sequence[Tool[..., Any]] = (),
    out: str | os.PathLike[str] | None = None,
    store_text: bool = True,
    resume: bool = False,
    **options: Unpack[OptionNames],
) -> Result:
    """Run `agent` once for each input, and return when all have ended. One that fails does not stop the rest.

    The inputs arrive as one batch, at a Poisson `rate` a second, or from `concurrency` clients in a
    closed loop. `tools` names those to warm up that reading the agent's code would not find. `out` is a
    folder for the result files, which hold no input or output if `store_text` is false. With `resume`,
    only the requests that an interrupted run in `out` has left are run. The other options are in docs/api.md.
    """
    if isinstance(inputs, str | bytes) or not isinstance(inputs, Iterable):
        raise InputError("inputs must be a list with one input for each request")
    if resume and out is None:
        raise InputError("resume needs out, the folder of the run that was interrupted")
    needs = discover(agent)
    chosen, settings = policies.resolve(policy), Options.of(options)
    orders = [Order(agent, input, needs.name, needs.kind(kind), kind is not None) for input in inputs]
    plan = Plan(orders, Load(rate, concurrency, seed), [*tools, *needs.tools], needs.uses_llm)

    async def main(folder: ResultFolder | None) -> Result:
        async with open_session(settings) as session:
            if folder is None:
                return Result._of(await session.run(chosen, plan))
            return Result._of(await resuming.run_into(folder, session, chosen, plan))

    if out is None:
        return wait_for(main(None))
    with open_folder(out, store_text, resume) as folder:
        folder.begin(resuming.job(plan))
        result = wait_for(main(folder))
        folder.add(result.summary, result.environment)
    return result


def wait_for(work: Coroutine[Any, Any, T]) -> T:
    """Run a coroutine to its end, even from a notebook, where this thread already has an event loop."""
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        pass
    else:
        return _in_thread(work)
    return asyncio.run(work)


def _in_thread(work: Coroutine[Any, Any, T]) -> T:
    began: Future[asyncio.Task[Any]] = Future()
    ended: Future[T] = Future()

    async def main() -> T:
        task = asyncio.ensure_future(work)
        began.set_result(task)
        return await task

    def host() -> None:
        try:
            ended.set_result(asyncio.run(main()))
        except BaseException as error:
            ended.set_exception(error)

    thread = threading.Thread(target=host, name="agentsched-run")
    thread.start()
    try:
        return ended.result()
    finally:
        # After an interrupt, the workers have to be gone before the caller carries on.
        with suppress(RuntimeError):
            began.result().get_loop().call_soon_threadsafe(began.result().cancel)
        thread.join()

"""One LLM call as a task on its request's event loop, read as events from that loop or from a thread."""

import asyncio
import contextvars
import dataclasses
import queue
from collections.abc import Callable
from contextlib import suppress

from agentsched.core.errors import InputError, LlmError
from agentsched.llm.messages import Reply
from agentsched.runtime import context
from agentsched.transport._wire import CompletionResponse

Event = dict[str, str] | Reply | BaseException
"""Deltas of the message come first, if the call streams. The last event is the reply or an error."""

_CHECK_S = 1.0


class AsyncCall:
    """An LLM call that is started and read on the request's event loop."""

    def __init__(self, completion: CompletionResponse) -> None:
        if _caller().loop is not asyncio.get_running_loop():
            raise InputError(
                "the async OpenAI client was called on another event loop than its agent's: "
                "in a thread, use openai.OpenAI(http_client=agentsched.transport.client())"
            )
        self._events: asyncio.Queue[Event] = asyncio.Queue()
        self._task = _start(completion, self._events.put_nowait)

    async def next(self) -> Event:
        try:
            return await self._events.get()
        except asyncio.CancelledError:
            self._task.cancel()
            raise

    def cancel(self) -> None:
        self._task.cancel()


class ThreadCall:
    """An LLM call that is started and read on a thread with the agent's context (`asyncio.to_thread`)."""

    def __init__(self, completion: CompletionResponse) -> None:
        self._loop = _caller().loop
        if self._loop is _running_loop():
            raise InputError(
                "the synchronous OpenAI client would block the event loop that has to answer it: "
                "use the async client, or call it through `await asyncio.to_thread(...)`"
            )
        self._events: queue.SimpleQueue[Event] = queue.SimpleQueue()
        self._loop.call_soon_threadsafe(self._begin, completion, context=contextvars.copy_context())

    def next(self) -> Event:
        while True:
            try:
                return self._events.get(timeout=_CHECK_S)
            except queue.Empty:
                if self._loop.is_closed():
                    return LlmError("the run ended before the LLM call did")

    def cancel(self) -> None:
        with suppress(RuntimeError):  # A closed loop runs nothing any more.
            self._loop.call_soon_threadsafe(lambda: self._task.cancel())

    def _begin(self, completion: CompletionResponse) -> None:
        self._task = _start(completion, self._events.put)


@dataclasses.dataclass(frozen=True)
class _Listener:
    completion: CompletionResponse
    put: Callable[[Event], None]

    def model(self, name: str) -> None:
        self.completion.model = name

    def delta(self, field: str, text: str) -> None:
        self.put({field: text})


def _caller() -> context.Caller:
    if context.caller.get() is None:
        raise InputError(
            "agentsched's transport works only inside an agent that agentsched.run or Runtime.submit "
            "started, not in a tool. A thread needs the agent's context: start it with asyncio.to_thread"
        )
    return context.current("an LLM call")


def _running_loop() -> asyncio.AbstractEventLoop | None:
    try:
        return asyncio.get_running_loop()
    except RuntimeError:
        return None


def _start(completion: CompletionResponse, put: Callable[[Event], None]) -> asyncio.Task[Reply]:
    async def call() -> Reply:
        # `chat` is bypassed because it raises on an empty reply, where an OpenAI client reads the finish
        # reason.
        caller = context.current("an LLM call")
        if not completion.stream:
            return await caller.call_llm(completion.prompt, None)
        listener = _Listener(completion, put)
        prompt = dataclasses.replace(completion.prompt, listener=listener)
        return await caller.call_llm(prompt, lambda text: listener.delta("content", text))

    def finish(task: asyncio.Task[Reply]) -> None:
        put(LlmError("the LLM call was cancelled") if task.cancelled() else task.exception() or task.result())

    # Report the end only once the task is done, so that the reader's next call is recorded as following this
    # one.
    task = asyncio.create_task(call())
    task.add_done_callback(finish)
    return task

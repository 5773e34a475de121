"""LLM calls from inside an agent."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from agentsched.core.errors import InputError, check_count
from agentsched.llm.messages import Prompt, Reply
from agentsched.runtime import context


async def chat(
    messages: Sequence[Mapping[str, Any]],
    *,
    max_tokens: int = 256,
    tools: Sequence[Mapping[str, Any]] | None = None,
    on_text: Callable[[str], object] | None = None,
    **params: Any,
) -> Reply:
    """Ask the run's LLM for the next turn. `messages` and `tools` have the shapes of OpenAI's API.

    `on_text` streams: it gets each piece of the text as it is made. `params`, such as `temperature` or
    `stop`, go to the back end. Raises `LlmError` if no reply comes.
    """
    caller = context.current("an LLM call")
    check_count("max_tokens", 0 if max_tokens is None else max_tokens)
    if (
        not isinstance(messages, Sequence)
        or not messages
        or not all(isinstance(m, Mapping) for m in messages)
    ):
        raise InputError('messages must be a list such as [{"role": "user", "content": "Hello"}]')
    if params.pop("stream", False) or inspect.iscoroutinefunction(on_text):
        raise InputError("to stream, pass on_text= a plain function, such as a queue's put_nowait")
    prompt = Prompt([dict(message) for message in messages], max_tokens, tuple(tools or ()), params)
    return await caller.call_llm(prompt, on_text)


async def generate(prompt: str, *, max_tokens: int = 256, system: str | None = None, **params: Any) -> str:
    """The LLM's answer to one prompt. Other arguments are those of `chat`."""
    opening = [] if system is None else [{"role": "system", "content": system}]
    reply = await chat([*opening, {"role": "user", "content": prompt}], max_tokens=max_tokens, **params)
    return reply.text


def emit(piece: Any) -> None:
    """Send a piece of output to the caller of `Runtime.stream`. With any other caller it does nothing."""
    context.current("emit").emit(piece)

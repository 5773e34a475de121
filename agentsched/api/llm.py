"""LLM calls from inside an agent."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from agentsched.core.errors import InputError, LlmError, check_count
from agentsched.llm.messages import Prompt, Reply
from agentsched.runtime import context


async def chat(
    messages: Sequence[Mapping[str, Any]],
    *,
    max_tokens: int | None = None,
    tools: Sequence[Mapping[str, Any]] | None = None,
    on_text: Callable[[str], object] | None = None,
    model: str | None = None,
    extra_headers: Mapping[str, str] | None = None,
    **params: Any,
) -> Reply:
    """Ask the run's LLM for the next turn. `messages` and `tools` have the shapes of OpenAI's API.

    `on_text` streams: it gets each piece of the text as it is made. `params`, such as `temperature` or
    `stop`, go to the back end, and `model` and `extra_headers` to a server. Raises `LlmError` if no reply
    comes, or if it is cut off before any text or tool call.
    """
    caller = context.current("an LLM call")
    if params.pop("stream", False) or inspect.iscoroutinefunction(on_text):
        raise InputError("to stream, pass on_text= a plain function, such as a queue's put_nowait")
    prompt = checked_prompt(messages, max_tokens, tools, params, model, extra_headers or {})
    reply = await caller.call_llm(prompt, on_text)
    if prompt.was_cut(reply) and not (reply.text.strip() or reply.tool_calls):
        limit = "no max_tokens" if prompt.max_tokens is None else f"max_tokens={prompt.max_tokens}"
        raise LlmError(
            f"the reply was cut off before any text, with finish_reason {reply.finish_reason!r} and {limit}"
            + (
                ": the model spent its tokens on reasoning"
                if reply.reasoning or reply.reasoning_tokens
                else ""
            )
        )
    return reply


async def generate(
    prompt: str, *, max_tokens: int | None = None, system: str | None = None, **params: Any
) -> str:
    """The LLM's answer to one prompt. Other arguments are those of `chat`. An empty one raises `LlmError`."""
    opening = [] if system is None else [{"role": "system", "content": system}]
    reply = await chat([*opening, {"role": "user", "content": prompt}], max_tokens=max_tokens, **params)
    if reply.text.strip():
        return reply.text
    if reply.refusal:
        raise LlmError(f"the model refused: {reply.refusal}")
    raise LlmError(
        f"the reply has no text, with finish_reason {reply.finish_reason!r}: use agentsched.chat to see it"
    )


def checked_prompt(
    messages: Sequence[Mapping[str, Any]],
    max_tokens: int | None,
    tools: Sequence[Mapping[str, Any]] | None,
    params: Mapping[str, Any],
    model: str | None,
    headers: Mapping[str, str],
) -> Prompt:
    """Raises `InputError`."""
    if params.get("max_completion_tokens") is not None:
        max_tokens = params["max_completion_tokens"]
    check_count("max_tokens", max_tokens)
    if (
        not isinstance(messages, Sequence)
        or not messages
        or not all(isinstance(m, Mapping) for m in messages)
    ):
        raise InputError('messages must be a list such as [{"role": "user", "content": "Hello"}]')
    if not isinstance(model, str | None):
        raise InputError(f"model must be a name, not {model!r}")
    if not isinstance(headers, Mapping) or not all(
        isinstance(text, str) and text.isprintable() for header in headers.items() for text in header
    ):
        raise InputError("extra_headers must map names to values, each a string of one line")
    turns = [dict(message) for message in messages]
    return Prompt(turns, max_tokens, tuple(tools or ()), params, model, dict(headers))


def emit(piece: Any) -> None:
    """Send a piece of output to the caller of `Runtime.stream`. With any other caller it does nothing."""
    context.current("emit").emit(piece)

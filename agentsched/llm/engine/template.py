"""Turns messages in OpenAI's shape into a model's tokens."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from agentsched.core.errors import LlmError
from agentsched.llm.engine.toolcalls import describe_tools, write_call

_ROLES = ("system", "developer", "user", "assistant", "tool")

Message = dict[str, Any]


def encode(
    tokenizer: Any, messages: Sequence[Mapping[str, Any]], tools: Sequence[Mapping[str, Any]]
) -> list[int]:
    if not isinstance(messages, list | tuple) or not messages:
        raise LlmError("messages must be a list of at least one message")
    if not isinstance(tools, list | tuple) or not all(map(_names_function, tools)):
        raise LlmError("tools must be a list of {'type': 'function', 'function': {'name': ...}}")
    turns = [_normalised(message, f"message {index}") for index, message in enumerate(messages)]
    try:
        text = _render(tokenizer, turns, [dict(tool) for tool in tools])
        text.encode()  # A lone surrogate gets a clearer message here than from the tokenizer.
        # A template writes the special tokens itself.
        encoding = tokenizer(text, add_special_tokens=not tokenizer.chat_template, verbose=False)
    except Exception as error:  # A template is the model's own code, and may raise anything.
        raise LlmError(
            f"the messages cannot be made into a prompt: {' '.join(str(error).split())}"
        ) from error
    return list(encoding["input_ids"])


def _render(tokenizer: Any, turns: list[Message], tools: list[dict[str, Any]]) -> str:
    template = tokenizer.get_chat_template(tools=tools or None) if tokenizer.chat_template else ""
    # A template drops content that it does not know, so such content is passed as text.
    if "tool_calls" not in template:
        turns = [_with_calls_as_text(turn) for turn in turns]
    if tools and "tools" not in template:
        turns, tools = _with_preface(turns, describe_tools(tools)), []
    if template:
        return str(
            tokenizer.apply_chat_template(
                turns, tools=tools or None, add_generation_prompt=True, tokenize=False
            )
        )
    if [turn["role"] for turn in turns] == ["user"]:
        return str(turns[0]["content"])  # A base model continues the text.
    return "".join(f"{turn['role'].capitalize()}: {turn['content']}\n\n" for turn in turns) + "Assistant:"


def _with_calls_as_text(turn: Message) -> Message:
    functions = [call["function"] for call in turn.get("tool_calls", ())]
    lines = [turn["content"], *(write_call(f["name"], f["arguments"]) for f in functions)]
    return turn | {"content": "\n".join(filter(None, lines))}


def _with_preface(turns: list[Message], preface: str) -> list[Message]:
    """Add to the first turn, since some templates refuse a system turn."""
    return [turns[0] | {"content": f"{preface}\n\n{turns[0]['content']}"}, *turns[1:]]


def _names_function(value: object) -> bool:
    function = value.get("function") if isinstance(value, Mapping) else None
    return isinstance(function, Mapping) and isinstance(function.get("name"), str)


def _normalised(message: object, label: str) -> Message:
    """The shape that templates expect: content as one string, and a call's arguments as an object."""
    if not isinstance(message, Mapping) or message.get("role") not in _ROLES:
        raise LlmError(f"{label} must be a mapping whose role is one of {', '.join(_ROLES)}")
    turn = dict(message)
    if turn["role"] == "developer":
        turn["role"] = "system"
    if calls := turn.pop("tool_calls", None):
        if not isinstance(calls, list | tuple) or not all(map(_names_function, calls)):
            raise LlmError(f"{label} has a tool call with no function name")
        turn["tool_calls"] = [
            {**call, "function": _with_parsed_arguments(call["function"])} for call in calls
        ]
    content = turn.get("content")
    if content is None and turn["role"] == "assistant":
        content = ""
    if isinstance(content, list | tuple) and all(_is_text_part(part) for part in content):
        content = "\n".join(part["text"] for part in content)
    if not isinstance(content, str):
        raise LlmError(f"{label} must have a string or a list of text parts as its content")
    return turn | {"content": content}


def _is_text_part(part: object) -> bool:
    return isinstance(part, Mapping) and part.get("type") == "text" and isinstance(part.get("text"), str)


def _with_parsed_arguments(function: Mapping[str, Any]) -> dict[str, Any]:
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        with suppress(ValueError):  # The model may have written invalid JSON, and should see what it wrote.
            arguments = json.loads(arguments)
    return {**function, "arguments": arguments}

"""OpenAI's chat-completions format: from a request's bytes to a call, and from its reply back to bytes."""

import json
import time
import uuid
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from agentsched.core.errors import InputError, LlmError
from agentsched.llm.messages import Reply

_BOOKKEEPING = (
    "metadata",
    "prompt_cache_key",
    "prompt_cache_options",
    "prompt_cache_retention",
    "safety_identifier",
    "service_tier",
    "store",
    "user",
)
"""These concern OpenAI's own service, and do not change the answer."""

_DEFAULTS = {
    "logit_bias": {},
    "logprobs": False,
    "modalities": ["text"],
    "n": 1,
    "response_format": {"type": "text"},
    "tool_choice": "auto",
}
"""Frameworks spell these out, and a back end that lacks the parameter would refuse them."""

_NOT_IN_A_REPLY = {
    "audio": "a reply holds text and tool calls only",
    "functions": "pass tools instead",
    "logprobs": "a reply holds text and tool calls only",
    "n": "make one call for each choice",
}


class NoRoute(InputError):
    """The request is not a chat completion."""


@dataclass(frozen=True)
class Completion:
    """One request. `arguments` are those of `agentsched.chat`."""

    arguments: Mapping[str, Any]
    model: str
    stream: bool
    include_usage: bool
    parallel_tool_calls: bool
    id: str = field(default_factory=lambda: f"chatcmpl-{uuid.uuid4().hex}")
    created_s: int = field(default_factory=lambda: int(time.time()))

    def whole(self, reply: Reply) -> bytes:
        message: dict[str, Any] = {"role": "assistant", "content": reply.text}
        if calls := self._tool_calls(reply):
            message |= {"content": reply.text or None, "tool_calls": calls}
        choice = {"index": 0, "message": message, "finish_reason": reply.finish_reason}
        return encode(self._envelope("chat.completion", choices=[choice], usage=_usage(reply)))

    def opening(self) -> bytes:
        return self._chunk({"role": "assistant", "content": ""})

    def piece(self, text: str) -> bytes:
        return self._chunk({"content": text})

    def closing(self, reply: Reply) -> bytes:
        calls = enumerate(self._tool_calls(reply))
        events = [self._chunk({"tool_calls": [{"index": index, **call}]}) for index, call in calls]
        events.append(self._chunk({}, reply.finish_reason))
        if self.include_usage:
            events.append(event(self._envelope("chat.completion.chunk", choices=[], usage=_usage(reply))))
        return b"".join([*events, b"data: [DONE]\n\n"])

    def _chunk(self, delta: Mapping[str, Any], finish_reason: str | None = None) -> bytes:
        choice = {"index": 0, "delta": delta, "finish_reason": finish_reason}
        return event(self._envelope("chat.completion.chunk", choices=[choice]))

    def _envelope(self, kind: str, **content: Any) -> dict[str, Any]:
        return {"id": self.id, "object": kind, "created": self.created_s, "model": self.model, **content}

    def _tool_calls(self, reply: Reply) -> list[dict[str, Any]]:
        calls: list[dict[str, Any]] = reply.message.get("tool_calls", [])
        return calls if self.parallel_tool_calls else calls[:1]


def check_route(method: str, path: str) -> None:
    path = path.rstrip("/")
    if method == "POST" and path.endswith("/chat/completions"):
        return
    if "/responses" in path:
        advice = (
            "Use the chat-completions API: OpenAIChatCompletionsModel in the Agents SDK, "
            "use_responses_api=False in LangChain, OpenAIChatGenerator in Haystack"
        )
    elif path.endswith("/embeddings"):
        advice = "Compute embeddings in an agentsched.tool, or give the embedder an ordinary HTTP client"
    else:
        advice = "Use chat.completions.create, or an ordinary HTTP client for this call"
    raise NoRoute(f"agentsched's transport serves only POST /chat/completions, not {method} {path}. {advice}")


def parse(content: bytes, default_max_tokens: int) -> Completion:
    try:
        body = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise InputError(f"the request's body is not JSON: {error}") from None
    if not isinstance(body, dict):
        raise InputError("the request's body must be a JSON object")
    given = {
        name: value
        for name, value in body.items()
        if value is not None and name not in _BOOKKEEPING and value != _DEFAULTS.get(name)
    }
    for name, advice in _NOT_IN_A_REPLY.items():
        if name in given:
            raise InputError(f"agentsched's transport does not support {name}: {advice}")
    options, tools = given.pop("stream_options", {}), given.get("tools", [])
    if not isinstance(options, dict):
        raise InputError("stream_options must be an object")
    if not isinstance(tools, list) or not all(isinstance(tool, dict) for tool in tools):
        raise InputError("tools must be a list of objects")
    given.setdefault("messages", [])
    given["max_tokens"] = given.pop("max_completion_tokens", given.get("max_tokens", default_max_tokens))
    model, stream = str(given.pop("model", "agentsched")), bool(given.pop("stream", False))
    parallel = bool(given.pop("parallel_tool_calls", True))
    return Completion(given, model, stream, bool(options.get("include_usage")), parallel)


def describe(error: BaseException) -> tuple[int, dict[str, Any]]:
    """The status and the body of the response that reports `error`."""
    if isinstance(error, InputError):
        return 404 if isinstance(error, NoRoute) else 400, _error(str(error), "invalid_request_error")
    if isinstance(error, LlmError):
        return 502, _error(str(error), "llm_error")
    return 500, _error(f"{type(error).__name__}: {error}", "server_error")


def event(data: Mapping[str, Any]) -> bytes:
    return b"data: " + encode(data) + b"\n\n"


def _error(message: str, kind: str) -> dict[str, Any]:
    return {"error": {"message": message, "type": kind, "param": None, "code": None}}


def _usage(reply: Reply) -> dict[str, int] | None:
    read, written = reply.input_tokens, reply.output_tokens
    if read is None or written is None:
        return None
    return {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}


def encode(data: Mapping[str, Any]) -> bytes:
    # ASCII, so that no client takes a character such as U+2028 for the end of an event's line.
    return json.dumps(data).encode()

"""OpenAI's chat-completions format: from a request's bytes to a call, and from its reply back to bytes."""

import json
import time
import uuid
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from agentsched.api.llm import checked_prompt
from agentsched.core.errors import InputError, LlmError
from agentsched.llm.messages import Prompt, Reply

_RUNS_MODEL = "agentsched"
"""A placeholder model name that means the run's model. An OpenAI client has to name one."""

_NOT_IN_A_REPLY = {"audio": "a reply holds no audio", "functions": "pass tools instead"}

_UNSENT_HEADERS = (
    # The client's key is a placeholder, or one from the environment that is not meant for this server.
    *("authorization", "api-key"),
    # These headers describe the connection or the original body, so they are not forwarded.
    *("connection", "expect", "host", "keep-alive", "te", "trailer", "transfer-encoding", "upgrade"),
    *("accept", "accept-encoding"),
)
_UNSENT_HEADER_PREFIXES = ("content-", "proxy-", "x-stainless-")


class NoRoute(InputError):
    """The request is not a chat completion."""


@dataclass
class CompletionResponse:
    """One request. `model` is the one that was asked for, until the back end names the one that answers."""

    prompt: Prompt
    model: str
    stream: bool
    include_usage: bool
    id: str = field(default_factory=lambda: f"chatcmpl-{uuid.uuid4().hex}")
    created_s: int = field(default_factory=lambda: int(time.time()))

    def whole(self, reply: Reply) -> bytes:
        return encode(self._response(reply))

    def opening(self) -> bytes:
        return self.piece({"role": "assistant", "content": ""})

    def piece(self, delta: Mapping[str, Any]) -> bytes:
        return self._chunk({"choices": [{"index": 0, "delta": delta, "finish_reason": None}]})

    def closing(self, reply: Reply, streamed: Collection[str]) -> bytes:
        """The rest of the reply, without the message fields that have already been `streamed`."""
        response = self._response(reply)
        (choice,), usage = response.pop("choices"), response.pop("usage")
        message = choice.pop("message")
        calls = enumerate(message.pop("tool_calls", ()))
        unsent = {name: value for name, value in message.items() if value and name not in ("role", *streamed)}
        self.model = response["model"]
        events = [self.piece(unsent)] if unsent else []
        events += [self.piece({"tool_calls": [{"index": index, **call}]}) for index, call in calls]
        events.append(self._chunk(response | {"choices": [choice | {"delta": {}}]}))
        if self.include_usage:
            events.append(self._chunk(response | {"choices": [], "usage": usage}))
        return b"".join([*events, b"data: [DONE]\n\n"])

    def _response(self, reply: Reply) -> dict[str, Any]:
        (choice,) = reply.extra.get("choices", [{}])
        message = choice.get("message", {}) | reply.message
        if not reply.text and (reply.tool_calls or reply.refusal):
            message["content"] = None
        return {
            **self._envelope("chat.completion"),
            **reply.extra,
            "model": reply.model or self.model,
            "choices": [choice | {"index": 0, "message": message, "finish_reason": reply.finish_reason}],
            "usage": _usage(reply),
        }

    def _chunk(self, content: Mapping[str, Any]) -> bytes:
        return event({**content, **self._envelope("chat.completion.chunk")})

    def _envelope(self, kind: str) -> dict[str, Any]:
        return {"id": self.id, "object": kind, "created": self.created_s, "model": self.model}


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


def parse(content: bytes, headers: Mapping[str, str], default_max_tokens: int | None) -> CompletionResponse:
    try:
        body = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise InputError(f"the request's body is not JSON: {error}") from None
    if not isinstance(body, dict):
        raise InputError("the request's body must be a JSON object")
    given = {name: value for name, value in body.items() if value is not None}
    if given.get("n", 1) != 1:
        raise InputError("agentsched's transport does not support n: make one call for each choice")
    for name, advice in _NOT_IN_A_REPLY.items():
        if name in given:
            raise InputError(f"agentsched's transport does not support {name}: {advice}")
    options, tools = given.pop("stream_options", {}), given.pop("tools", [])
    if not isinstance(options, dict):
        raise InputError("stream_options must be an object")
    if not isinstance(tools, list) or not all(isinstance(tool, dict) for tool in tools):
        raise InputError("tools must be a list of objects")
    messages, stream = given.pop("messages", []), bool(given.pop("stream", False))
    max_tokens = given.pop("max_completion_tokens", given.pop("max_tokens", default_max_tokens))
    model = given.pop("model", None) or _RUNS_MODEL
    asked = None if model == _RUNS_MODEL else model
    prompt = checked_prompt(messages, max_tokens, tools, given, asked, _forwarded(headers))
    return CompletionResponse(prompt, model, stream, bool(options.get("include_usage")))


def _forwarded(headers: Mapping[str, str]) -> dict[str, str]:
    """httpx gives the names in lower case."""
    hop_by_hop = headers.get("connection", "").lower().replace(",", " ").split()
    return {
        name: value
        for name, value in headers.items()
        if name not in (*_UNSENT_HEADERS, *hop_by_hop) and not name.startswith(_UNSENT_HEADER_PREFIXES)
    }


def describe(error: BaseException) -> tuple[int, dict[str, Any]]:
    """The status and the body of the response that reports `error`."""
    if isinstance(error, InputError):
        return 404 if isinstance(error, NoRoute) else 400, _error(str(error), "invalid_request_error")
    if isinstance(error, LlmError):
        return error.status or 502, {"error": _error(str(error), "llm_error")["error"] | dict(error.details)}
    return 500, _error(f"{type(error).__name__}: {error}", "server_error")


def event(data: Mapping[str, Any]) -> bytes:
    return b"data: " + encode(data) + b"\n\n"


def _error(message: str, kind: str) -> dict[str, Any]:
    return {"error": {"message": message, "type": kind, "param": None, "code": None}}


def _usage(reply: Reply) -> dict[str, Any] | None:
    read, written = reply.input_tokens, reply.output_tokens
    if read is None or written is None:
        return None
    usage: dict[str, Any] = {
        "prompt_tokens": read,
        "completion_tokens": written,
        "total_tokens": read + written,
    }
    if reply.cached_tokens is not None:
        usage["prompt_tokens_details"] = {"cached_tokens": reply.cached_tokens}
    servers = reply.extra.get("usage") or {}
    return usage | {name: value for name, value in servers.items() if value is not None}


def encode(data: Mapping[str, Any]) -> bytes:
    # ASCII, so that no client takes a character such as U+2028 for the end of an event's line.
    return json.dumps(data).encode()

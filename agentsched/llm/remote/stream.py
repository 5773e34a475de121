"""Builds a reply from the bytes of a chat completion's event stream. No sockets and no clock."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from agentsched.llm.messages import Reply, ToolCall
from agentsched.llm.remote.faults import TRANSIENT, Fault, explain, reason_in

_MAX_EVENT_BYTES = 16 << 20
_UNFINISHED = ("abort", "error", "content_filter")


@dataclass(slots=True)
class _PartialCall:
    id: str = ""
    name: str = ""
    arguments: str = ""


class Assembly:
    """`pieces` counts the chunks that carried anything generated. It is no count of tokens.

    A server that ignores `stream` and sends one JSON object is understood too.
    """

    def __init__(self) -> None:
        self.pieces = 0
        self.done = False
        self.finish_reason: str | None = None
        self.input_tokens: int | None = None
        self.output_tokens: int | None = None
        self.cached_tokens: int | None = None
        self._text: list[str] = []
        self._calls: list[_PartialCall] = []
        self._by_index: dict[object, _PartialCall] = {}
        self._rest = b""
        self._data: list[bytes] = []
        self._error_event = False
        self._unframed = bytearray()

    def feed(self, data: bytes) -> str:
        """The text that these bytes add. Raises `Fault` at an error in the stream."""
        known = len(self._text)
        *lines, self._rest = (self._rest + data).split(b"\n")
        for line in lines:
            self._line(line.rstrip(b"\r"))
        if len(self._rest) + len(self._unframed) > _MAX_EVENT_BYTES:
            raise Fault(f"sent an event of over {_MAX_EVENT_BYTES >> 20} MiB")
        return "".join(self._text[known:])

    def end(self) -> str:
        """The body has ended: the text of what was left. Raises `Fault` unless the reply is whole."""
        known = len(self._text)
        self._line(self._rest.rstrip(b"\r"))
        for left in (b"\n".join(self._data), bytes(self._unframed)):
            try:
                chunk = json.loads(left)
            except (ValueError, RecursionError):
                continue
            self._chunk(chunk)
        if self.finish_reason is None and not (self.done and self.pieces):
            if self._unframed.strip():
                raise Fault(f"sent something other than a chat completion: {explain(bytes(self._unframed))}")
            raise Fault("ended the stream before the reply was whole", transient=True)
        return "".join(self._text[known:])

    def reply(self) -> Reply:
        calls = tuple(
            ToolCall(call.id or f"call_{index}", call.name, call.arguments or "{}")
            for index, call in enumerate(self._calls)
        )
        reason = "length" if self.finish_reason == "length" else "tool_calls" if calls else "stop"
        return Reply("".join(self._text), reason, self.input_tokens, self.output_tokens, calls)

    def _line(self, line: bytes) -> None:
        if line.startswith(b"data:"):
            if line[5:].strip() == b"[DONE]":
                self._dispatch()
                self.done = True
            else:
                self._data.append(line[5:])
        elif not line:
            self._dispatch()
        elif line.startswith(b"error:"):  # llama.cpp has used a field of its own.
            raise Fault(f"reported an error in its stream: {explain(line[6:])}")
        elif line.startswith(b"event:"):
            self._error_event = line[6:].strip() == b"error"
        elif not line.startswith((b":", b"id:", b"retry:")):
            self._unframed += line

    def _dispatch(self) -> None:
        data, self._data = b"\n".join(self._data), []
        if self._error_event:
            raise Fault(f"reported an error in its stream: {explain(data)}")
        if data.strip():
            try:
                chunk = json.loads(data.decode(errors="replace"))
            except (ValueError, RecursionError):
                raise Fault(f"sent an event that is not JSON: {data.decode(errors='replace')}") from None
            self._chunk(chunk)

    def _chunk(self, chunk: Any) -> None:
        try:
            if chunk.get("error") or chunk.get("object") == "error":
                error = chunk["error"] if isinstance(chunk.get("error"), dict) else chunk
                reason = f"reported an error in its stream: {reason_in(chunk)}"
                raise Fault(reason, transient=error.get("code") in TRANSIENT)
            for choice in chunk.get("choices") or ():
                self._choice(choice)
            if usage := chunk.get("usage"):
                self.input_tokens = _count(usage.get("prompt_tokens"))
                self.output_tokens = _count(usage.get("completion_tokens"))
                self.cached_tokens = _count((usage.get("prompt_tokens_details") or {}).get("cached_tokens"))
            if self.cached_tokens is None and (timings := chunk.get("timings")):  # llama.cpp
                self.cached_tokens = _count(timings.get("cache_n"))
        except (AttributeError, TypeError):
            raise Fault(f"sent something other than a chat completion: {json.dumps(chunk)}") from None

    def _choice(self, choice: Mapping[str, Any]) -> None:
        delta = choice.get("delta") or choice.get("message") or {}
        text, calls = delta.get("content") or delta.get("refusal"), delta.get("tool_calls")
        if text or calls or delta.get("reasoning") or delta.get("reasoning_content"):
            self.pieces += 1
        if text:
            if not isinstance(text, str):
                raise TypeError
            self._text.append(text)
        for call in calls or ():
            self._tool_call(call)
        if reason := choice.get("finish_reason"):
            if reason in _UNFINISHED:
                raise Fault(f"broke off the reply, with finish_reason {reason!r}")
            self.finish_reason = reason

    def _tool_call(self, delta: Mapping[str, Any]) -> None:
        index, id, function = delta.get("index"), str(delta.get("id") or ""), delta.get("function") or {}
        name, arguments = function.get("name") or "", function.get("arguments") or ""
        call = self._by_index.get(index)
        # Some servers give every call the same index, or none. A new id with a name then begins a call.
        if call is None or (name and id and call.id not in ("", id)):
            call = self._by_index[index] = _PartialCall()
            self._calls.append(call)
        call.id = call.id or id
        if name != call.name:
            call.name += name
        call.arguments += arguments if isinstance(arguments, str) else json.dumps(arguments)


def _count(value: object) -> int | None:
    return value if type(value) is int and value >= 0 else None

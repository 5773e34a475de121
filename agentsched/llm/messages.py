"""What goes to an LLM and what comes back, whichever back end answers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

_IMAGE_BYTES = 4 * 1000


@dataclass(frozen=True)
class Prompt:
    """One chat completion. `messages`, `tools` and `params` have the shapes of OpenAI's API."""

    messages: Sequence[Mapping[str, Any]]
    max_tokens: int
    tools: Sequence[Mapping[str, Any]] = ()
    params: Mapping[str, Any] = field(default_factory=dict)

    def rough_tokens(self) -> int:
        """The prompt's length without a tokenizer: four bytes a token, which suits English prose."""
        return -(-_text_bytes([*self.messages, *self.tools]) // 4)


def _text_bytes(value: object) -> int:
    if isinstance(value, str):
        # An inline image takes far fewer tokens than its base64 would.
        inline = value.startswith("data:") and ";base64," in value[:100]
        return _IMAGE_BYTES if inline else len(value.encode(errors="replace"))
    if isinstance(value, Mapping):
        return sum(_text_bytes(key) + _text_bytes(item) for key, item in value.items())
    return sum(map(_text_bytes, value)) if isinstance(value, list | tuple) else 4


@dataclass(frozen=True)
class ToolCall:
    """A call that the model asks for. `arguments` is JSON text as the model wrote it, and may be invalid."""

    id: str
    name: str
    arguments: str


@dataclass(frozen=True)
class Reply:
    """A finished completion. `finish_reason` is "stop", "length" or "tool_calls"."""

    text: str
    finish_reason: str
    input_tokens: int | None
    output_tokens: int | None
    tool_calls: tuple[ToolCall, ...] = ()

    @property
    def message(self) -> dict[str, Any]:
        """The assistant's turn, ready to append to `messages`."""
        message: dict[str, Any] = {"role": "assistant", "content": self.text}
        if self.tool_calls:
            message["tool_calls"] = [
                {
                    "id": call.id,
                    "type": "function",
                    "function": {"name": call.name, "arguments": call.arguments},
                }
                for call in self.tool_calls
            ]
        return message

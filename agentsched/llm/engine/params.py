"""The parameters of one completion, checked."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from agentsched.core.errors import LlmError, unknown


@dataclass(frozen=True)
class Params:
    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0
    seed: int | None = None
    stop: tuple[str, ...] = ()
    ignore_eos: bool = False
    repetition_penalty: float | None = None  # None leaves it to the model's generation_config.
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    tool_choice: str = "auto"
    parallel_tool_calls: bool = True
    n: int = 1


def is_whole(value: object) -> bool:
    return isinstance(value, int) and not isinstance(value, bool)


def _is_number(value: Any) -> bool:
    return (is_whole(value) or isinstance(value, float)) and abs(value) < 1e30 and not math.isnan(value)


def _is_stop(value: object) -> bool:
    return isinstance(value, list | tuple) and all(isinstance(stop, str) and stop for stop in value)


_RULES: dict[str, tuple[Callable[[Any], bool], str]] = {
    "temperature": (lambda v: _is_number(v) and v >= 0, "a number of at least 0"),
    "top_p": (lambda v: _is_number(v) and 0 <= v <= 1, "a number from 0 to 1"),
    "top_k": (lambda v: is_whole(v) and v >= -1, "a whole number, with 0 or -1 for no limit"),
    "seed": (is_whole, "a whole number"),
    "stop": (_is_stop, "a string or a list of strings, none of them empty"),
    "ignore_eos": (lambda v: isinstance(v, bool), "true or false"),
    "repetition_penalty": (lambda v: _is_number(v) and v > 0, "a number above 0"),
    "presence_penalty": (lambda v: _is_number(v) and abs(v) <= 2, "a number from -2 to 2"),
    "frequency_penalty": (lambda v: _is_number(v) and abs(v) <= 2, "a number from -2 to 2"),
    "tool_choice": (lambda v: v in ("auto", "none"), "'auto' or 'none' on the embedded engine"),
    "parallel_tool_calls": (lambda v: isinstance(v, bool), "true or false"),
    "n": (lambda v: is_whole(v) and v == 1, "1"),
}

_IGNORED = (
    "max_completion_tokens",  # The prompt has it as `max_tokens`.
    # These concern a hosted service, and do not change the answer.
    "metadata",
    "prompt_cache_key",
    "prompt_cache_options",
    "prompt_cache_retention",
    "safety_identifier",
    "service_tier",
    "store",
    "user",
)
_NEUTRAL = {"logit_bias": {}, "logprobs": False, "modalities": ["text"], "response_format": {"type": "text"}}
"""Parameters that the engine lacks, with the defaults that frameworks spell out."""


def parse_params(given: Mapping[str, Any]) -> Params:
    """As in OpenAI's API, None stands for the default."""
    if not isinstance(given, Mapping):
        raise LlmError(f"params must be a mapping, not {type(given).__name__}")
    values = {
        name: value
        for name, value in given.items()
        if name not in _IGNORED and value not in (None, _NEUTRAL.get(name))
    }
    if isinstance(values.get("stop"), str):
        values["stop"] = [values["stop"]]
    for name, value in values.items():
        if name not in _RULES:
            raise LlmError(f"the embedded engine got an {unknown('parameter', str(name), _RULES)}")
        accepts, expected = _RULES[name]
        if not accepts(value):
            raise LlmError(f"{name} must be {expected}, not {given[name]!r}")
    values["stop"] = tuple(values.get("stop", ()))
    return Params(**values)

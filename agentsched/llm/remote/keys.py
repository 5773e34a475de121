"""Choose the API key for each server. No error message here includes a key."""

import os
import re
from contextlib import suppress
from dataclasses import dataclass, field

from agentsched.core.errors import InputError
from agentsched.llm.remote.endpoint import Endpoint, parse_endpoints

OPENAI_VARIABLE = "OPENAI_API_KEY"
FALLBACK_VARIABLE = "AGENTSCHED_FALLBACK_API_KEY"


@dataclass(frozen=True)
class Key:
    """A key that the user `named` for a server may also go to its /metrics."""

    value: str = field(repr=False)
    variable: str
    named: bool = True


def key_for(endpoint: Endpoint, option: str, variable: str | None, default: str | None = None) -> Key | None:
    """The key in `variable`, which must be set; else in `default`; else OpenAI's, if meant for this URL."""
    if variable is not None:
        if value := _read(variable):
            return Key(value, variable)
        # What does not look like a variable's name is probably the key itself.
        shown = variable if re.fullmatch(r"[A-Z][A-Z0-9]*(_[A-Z0-9]+)+", variable) else "that variable"
        raise InputError(f"{option} names the environment variable with the key, but {shown} is not set")
    if default is not None and (value := _read(default)):
        return Key(value, default)
    if takes_openai_key(endpoint) and (value := _read(OPENAI_VARIABLE)):
        return Key(value, OPENAI_VARIABLE, named=False)
    return None


def takes_openai_key(endpoint: Endpoint) -> bool:
    with suppress(InputError):  # The variable is unset, or holds no URL.
        if endpoint.base == parse_endpoints("", os.environ.get("OPENAI_BASE_URL", ""))[0].base:
            return True
    return endpoint.is_openai


def _read(variable: str) -> str:
    key = os.environ.get(variable, "").strip()
    if not (key.isascii() and key.isprintable()):
        raise InputError(f"the key in {variable} has characters that an HTTP header cannot carry")
    return key

"""TOML files, as users write them."""

import os
import tomllib
from typing import Any

from agentsched.core.errors import InputError
from agentsched.formats.text import read_text


def read_toml(path: str | os.PathLike[str]) -> dict[str, Any]:
    """The file's top-level table. Raises `InputError`, with the line, if it is not TOML."""
    text = read_text(path)
    try:
        return tomllib.loads(text)
    except RecursionError:
        raise InputError(f"{path} is not usable TOML: its values nest too deeply") from None
    except ValueError as error:  # TOMLDecodeError, or a number with too many digits
        raise InputError(f"{path} is not valid TOML: {' '.join(str(error).split())[:200]}") from None

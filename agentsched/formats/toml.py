"""TOML files, as users write them."""

import math
import os
import re
import tomllib
from collections.abc import Collection
from typing import Any

from agentsched.core.errors import InputError
from agentsched.formats import cells, limits
from agentsched.formats.text import read_within

# The parser's time and memory grow with the square of a dotted key's length, so one is looked for first.
_PART = r"""[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+"""
_LONG_KEY = re.compile(rf"(?:^|[\[{{,])(?:{_PART}\.){{{limits.MAX_DEPTH}}}", re.MULTILINE)
_PLACE = re.compile(r"\(at line (\d+), column \d+\)")
_FENCES = re.compile(r"\A(\s*)```\w*(?=\n)|(?<=\n)```\s*\Z")
_HINTS = {
    r"=\s*[+-]?\d+,\d": "Write numbers with a decimal point, and with no thousands mark",
    "[\u201c\u201d\u2018\u2019]": "Write straight quotes, not curly ones",
    "[\u00a0\u202f\u200b]": "The line holds a no-break or zero-width space: type a plain one",
    r"^[^=\[\]#]+$": "A title or a remark needs a # before it",
}


def read_toml(
    path: str | os.PathLike[str], named: Collection[str] = (), words: Collection[str] = ()
) -> dict[str, Any]:
    """The file's top-level table. Raises `InputError`, with the line, if it is not TOML.

    Keys come back in lower case and with underscores, except in the tables `named`, whose keys are names.
    The values of the keys in `words` come back in lower case too.
    """
    text = read_within(path, limits.MAX_SETTINGS_BYTES)
    if text.lstrip().startswith("```"):  # It was copied from Markdown.
        text = _FENCES.sub(r"\1", text)
    if key := _LONG_KEY.search(text):
        line = text.count("\n", 0, key.end()) + 1
        raise InputError(f"{path}, line {line}: {limits.TOO_DEEP}")
    try:
        document = tomllib.loads(text)
    except RecursionError:
        raise InputError(f"{path}: {limits.TOO_DEEP}") from None
    except ValueError as error:  # TOMLDecodeError, or a number with too many digits
        cause = " ".join(str(error).split())[:200]
        raise InputError(f"{path} is not valid TOML: {cause}{_hint(text, cause)}") from None
    if limits.too_deep(document):
        raise InputError(f"{path}: {limits.TOO_DEEP}")
    tidy: dict[str, Any] = _tidy(document, "", named, words, path)
    return tidy


def _hint(text: str, cause: str) -> str:
    place = _PLACE.search(cause)
    line = text.split("\n")[int(place[1]) - 1] if place else text.rstrip().rpartition("\n")[2]
    return next((f". {hint}" for pattern, hint in _HINTS.items() if re.search(pattern, line[:1000])), "")


def _tidy(
    value: Any, key: str, named: Collection[str], words: Collection[str], path: str | os.PathLike[str]
) -> Any:
    if isinstance(value, list):
        return [_tidy(item, key, named, words, path) for item in value]
    if isinstance(value, dict):
        table: dict[str, Any] = {}
        for given, item in value.items():
            name = given if key in named else re.sub("[- ]", "_", given.strip().lower())
            if name in table:
                raise InputError(f"{path}: the key {cells.shown(name)} is there in two spellings: keep one")
            table[name] = _tidy(item, name, named, words, path)
        return table
    if isinstance(value, int | float) and cells.MAX_AMOUNT < abs(value) < math.inf:
        raise InputError(f"{path}: {key[:60]} is too large: no number may pass {cells.MAX_AMOUNT:g}")
    return value.strip().lower() if key in words and isinstance(value, str) else value

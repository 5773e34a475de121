"""JSON and JSON lines, with line numbers, a nesting limit and checked fields.

for entry in read_objects(path):
    entry.count("input_length"), entry.amount("timestamp"), entry.optional_amount("ttft")
"""

import json
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice
from typing import Any

from agentsched.core.errors import InputError
from agentsched.formats import cells
from agentsched.formats.limits import MAX_DEPTH, MAX_ROWS, TOO_DEEP, too_deep
from agentsched.formats.tables import simplify
from agentsched.formats.text import read_text

# Skipped between values: white space, comments, Markdown fences, byte order marks and record separators.
_BETWEEN = re.compile(r"(?:[\s\ufeff\x1e]+|(?:#|//|```)[^\n]*)*+")
_SPACE = re.compile(r"\s*")
_SCALAR_END = re.compile(r"[ \t]*(?:[\n\]]|\Z|,[ \t]*(?:\n|\Z))")
_OPENING = re.compile(r'\{\s*["}]|\[\s*[{\[\]]')
_simple = lru_cache(maxsize=4096)(simplify)


@dataclass(frozen=True, slots=True)
class Entry:
    """A JSON object and where it stands, such as "log.jsonl, line 3".

    Keys match in any letter case and spacing, and null counts as absent. A number may be in quotes.
    """

    where: str
    fields: dict[str, Any]

    def error(self, cause: str) -> InputError:
        return InputError(f"{self.where}: {cause}")

    def get(self, *names: str) -> Any:
        """The value of the first of `names` that is there, or None."""
        for name in names:
            if (value := self.fields.get(name)) is not None:
                return value
        simple = {_simple(key): value for key, value in self.fields.items()}
        return next((value for name in names if (value := simple.get(_simple(name))) is not None), None)

    def count(self, *names: str, minimum: int = 0) -> int:
        """A whole number of at least `minimum`."""
        return int(self._number(names, True, minimum))

    def amount(self, *names: str) -> float:
        """A finite number of at least 0."""
        return float(self._number(names, False, 0))

    def optional_amount(self, *names: str) -> float | None:
        return None if self.get(*names) is None else self.amount(*names)

    def child(self, *names: str) -> "Entry":
        """A nested object, empty if it is absent."""
        value = self.get(*names)
        if not isinstance(value, dict | None):
            raise self.error(f"{names[0]} must be an object, not {cells.shown(value)}")
        return Entry(self.where, value or {})

    def children(self, *names: str) -> list["Entry"]:
        """A nested list of objects, empty if it is absent."""
        value = self.get(*names)
        if not isinstance(value, list | None):
            raise self.error(f"{names[0]} must be a list, not {cells.shown(value)}")
        return [_entry(f"{self.where}, {names[0]}[{i}]", item) for i, item in enumerate(value or ())]

    def _number(self, names: tuple[str, ...], whole: bool, minimum: int) -> float:
        given = self.get(*names)
        if given is None:
            raise self.error(f"{names[0]} is missing")
        value: float = given if type(given) in (int, float) else float("nan")
        if isinstance(given, str) and "," not in given:
            value = cells.readings(given).get(".", value)
        if must := cells.fault(value, whole=whole, minimum=minimum):
            raise self.error(f"{names[0]} must be {must}, not {cells.shown(given)}")
        return value


def is_json(text: str) -> bool:
    """Whether the text begins as an object or a list of objects does. It may still be damaged."""
    return _OPENING.match(text, _skip(_BETWEEN, text, 0)) is not None


def read_objects(path: str | os.PathLike[str]) -> list[Entry]:
    """The objects of a file that holds one object, a list of them, or one after another."""
    return list(parse_objects(path, read_text(path, most_rows=MAX_ROWS)))


def read_object(path: str | os.PathLike[str], meant: str = "usable") -> dict[str, Any]:
    """The one object that a file holds. `meant` is what the file should be, for the message."""
    values = list(islice(parse_values(path, read_text(path), open_list=False), 2))
    if len(values) != 1 or not isinstance(document := values[0][1], dict):
        several = ", but several values" * (len(values) > 1)
        raise InputError(f"{path} is not {meant}: it does not hold a JSON object{several}")
    return document


def parse_objects(path: str | os.PathLike[str], text: str) -> Iterator[Entry]:
    """`read_objects` for text that has been read already. Each object is parsed when it is asked for."""
    return (_entry(f"{path}, line {line}", value) for line, value in parse_values(path, text))


def parse_values(
    path: str | os.PathLike[str], text: str, *, open_list: bool = True
) -> Iterator[tuple[int, Any]]:
    """Each value with the line in which it begins. With `open_list`, a list gives its items."""
    decoder = json.JSONDecoder()
    line, counted = 1, 0
    in_list = False
    rows = 0
    at = _skip(_BETWEEN, text, 0)
    while at < len(text):
        if open_list and text[at] == ("]" if in_list else "["):
            in_list = not in_list
            at = _skip(_BETWEEN, text, at + 1)
            continue
        line, counted = line + text.count("\n", counted, at), at
        where = f"{path}, line {line}"
        value, end = _decode(decoder, str(path), where, text, at)
        if text.count("{", at, end) + text.count("[", at, end) > MAX_DEPTH and too_deep(value):
            raise _nested(where)
        if (rows := rows + 1) > MAX_ROWS:
            raise InputError(f"{path} holds more than the limit of {MAX_ROWS:,} rows")
        if not in_list and type(value) not in (dict, list, str) and not _SCALAR_END.match(text, end):
            raise InputError(f"{where}: not valid JSON: text needs quotes, and a number a decimal point")
        yield line, value
        at = _skip(_SPACE, text, end)
        at = _skip(_BETWEEN, text, at + text.startswith(",", at))
    if in_list:
        raise InputError(f"{path}, line {line}: the file ends inside a list: is it cut short?")


def _skip(pattern: re.Pattern[str], text: str, at: int) -> int:
    match = pattern.match(text, at)
    return match.end() if match else at


def _decode(decoder: json.JSONDecoder, path: str, where: str, text: str, at: int) -> tuple[Any, int]:
    try:
        return decoder.raw_decode(text, at)
    except json.JSONDecodeError as error:
        cause = f"not valid JSON ({error.msg.removesuffix(' at')} at column {error.colno})"
        if not text[error.pos :].strip():
            raise InputError(f"{where}: the file ends inside this JSON value: is it cut short?") from None
        start = text.count("\n", 0, at) + 1
        begun = f", in the value that begins in line {start}" if start != error.lineno else ""
        raise InputError(f"{path}, line {error.lineno}: {cause}{begun}") from None
    except RecursionError:
        raise _nested(where) from None
    except ValueError:
        raise InputError(f"{where}: a number has too many digits") from None


def _nested(where: str) -> InputError:
    return InputError(f"{where}: {TOO_DEEP}")


def _entry(where: str, value: Any) -> Entry:
    if not isinstance(value, dict):
        raise InputError(f"{where}: expected a JSON object, not {cells.shown(value)}")
    return Entry(where, value)

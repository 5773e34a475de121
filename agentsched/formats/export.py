"""CSV for a spreadsheet, in which text stays text."""

import csv
import re
from collections.abc import Iterable, Sequence
from itertools import chain
from pathlib import Path

_FORMULA = re.compile(r"[\t\r\n]|\s*[=+\-@\uff1d\uff0b\uff0d\uff20]")
_NUMBER = re.compile(r"[+-]?\d+(?:\.\d+)?(?:[eE][+-]?\d+)?")
# Where a semicolon or a tab parts cells, a spreadsheet starts a new cell there, even inside quotes.
_SPLIT_FORMULA = re.compile(r'(?<=[;\t\r\n])(?=[ "]*(?:[=@]|[+-][^\d ]|[+-][\d. ]+[-+*/&^|]))')


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Iterable[object]]) -> None:
    with path.open("w", newline="", encoding="utf-8", errors="replace") as file:
        csv.writer(file, lineterminator="\n").writerows(map(_cell, row) for row in chain([header], rows))


def _cell(value: object) -> object:
    if isinstance(value, float):
        return f"{value:.6g}"
    if value is None or _NUMBER.fullmatch(text := str(value)):
        return value
    text = _SPLIT_FORMULA.sub("'", text.replace("\r", "\n"))
    return f"'{text}" if _FORMULA.match(text) else text

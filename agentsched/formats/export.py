"""Write CSV that is safe to open in a spreadsheet: text is never run as a formula."""

import csv
import re
from collections.abc import Iterable, Sequence
from itertools import chain
from pathlib import Path

from agentsched.formats.secrets import Secrets, in_environment

_FORMULA = re.compile(r"[\t\r\n]|\s*[=+\-@\uff1d\uff0b\uff0d\uff20]")
_NUMBER = re.compile(r"[+-]?\d+(?:\.\d+)?(?:[eE][+-]?\d+)?")
# A spreadsheet that splits on semicolons or tabs starts a new cell at one, even inside quotes.
_SPLIT_FORMULA = re.compile(r'(?<=[;\t\r\n])(?=[ "]*(?:[=@]|[+-][^\d ]|[+-][\d. ]+[-+*/&^|]))')


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Iterable[object]]) -> None:
    known = in_environment()
    with path.open("w", newline="", encoding="utf-8", errors="replace") as file:
        cells = ([_cell(value, known) for value in row] for row in chain([header], rows))
        csv.writer(file, lineterminator="\n").writerows(cells)


def _cell(value: object, known: Secrets) -> object:
    if isinstance(value, float):
        return f"{value:.6g}"
    if value is None or _NUMBER.fullmatch(text := str(value)):
        return value
    text = _SPLIT_FORMULA.sub("'", known.hide(text).replace("\r", "\n"))
    return f"'{text}" if _FORMULA.match(text) else text

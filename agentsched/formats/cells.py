"""Numbers as people and spreadsheets write them: 1234.5, 1234,5, 1,234.5, 1.234,5 or 1 234,5."""

import re
from collections.abc import Iterable

from agentsched.formats.secrets import hide

# Far above any count of tokens or epoch time in nanoseconds, and far enough from overflow to do sums on.
MAX_AMOUNT = 1e21
MAX_COUNT = 10**9

_SPACED = re.compile(r"[+-]?\d{1,3}(?:[ \u00a0\u202f\u2009'\u2019]\d{3})+(?:[.,]\d*)?")
_SPELLINGS = {
    mark: re.compile(
        rf"[+-]?(?:(?:[1-9]\d{{0,2}}(?:[{group}]\d{{3}})+|[1-9]\d?(?:[{group}]\d\d)+[{group}]\d{{3}}|\d+)"
        rf"(?:[{mark}]\d*)?|[{mark}]\d+)(?:[eE][+-]?\d+)?"
    )
    for mark, group in (".,", ",.")
}


def readings(cell: str) -> dict[str, float]:
    """The cell's value under each decimal mark, "." and ",", with which it is a number."""
    cell = cell.strip().replace("\u2212", "-")
    if _SPACED.fullmatch(cell):
        cell = re.sub(r"[^\d.,+-]", "", cell)
    return {
        mark: float(cell.replace(group, "").replace(mark, "."))
        for mark, group in (".,", ",.")
        if _SPELLINGS[mark].fullmatch(cell)
    }


def decimal_mark(values: Iterable[dict[str, float]]) -> str | None:
    """The mark that these `readings` prove to be in use. None if they prove neither, or both."""
    marks = {mark for value in values if len(value) == 1 for mark in value}
    return marks.pop() if len(marks) == 1 else None


def fault(value: float, *, whole: bool = False, minimum: float = 0) -> str | None:
    """The requirement that `value` fails, as words for an error message. None if it is valid."""
    if not minimum <= value < float("inf"):
        return f"a finite number of at least {minimum:g}"
    if value > (limit := MAX_COUNT if whole else MAX_AMOUNT):
        return f"at most {limit:g}"
    if whole and value != int(value):
        return "a whole number"
    return None


def shown(value: object) -> str:
    """A user's value, short enough for a one-line message."""
    if isinstance(value, dict | list):
        return "an object" if isinstance(value, dict) else "a list"
    text = hide(repr(value))
    return text if len(text) <= 60 else f"{text[:57]}..."

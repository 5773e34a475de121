"""Convert a column of dates and times, in ISO 8601 or as spreadsheets write them, to seconds."""

import re
from collections.abc import Sequence
from datetime import datetime, timedelta
from functools import lru_cache

_SECONDS = re.compile(r"(?<=\d:\d\d):([0-5]\d(?:[.,]\d+)?)")
_DAY_OR_MONTH_FIRST = re.compile(r"(?<![\d:./+-])(\d\d?)[./ -]+\d\d?[./ -]+\d\d(?!:)")
_UTC_BEFORE_OFFSET = re.compile(r"(?:GMT|UTC) ?(?=[+-]\d)")


class BadDate(ValueError):
    """The cell at `index` is not usable, for the reason `cause`."""

    def __init__(self, index: int, cause: str) -> None:
        super().__init__(cause)
        self.index, self.cause = index, cause


def elapsed_s(cells: Sequence[str]) -> list[float]:
    """Seconds from the earliest cell to each cell.

    01/02/2024 is accepted if another cell settles the order of day and month, or if both orders give the
    same seconds. Raises `BadDate` otherwise.
    """
    try:  # ISO 8601, which the large published traces use, parses many times faster this way.
        moments = list(map(datetime.fromisoformat, cells))
    except ValueError:
        return _either_order(cells)
    return _since_first(moments)


def _since_first(moments: list[datetime]) -> list[float]:
    try:
        first = min(moments)
    except TypeError:
        naive = next(index for index, moment in enumerate(moments) if moment.tzinfo is None)
        raise BadDate(naive, "has no time zone, though other rows have one") from None
    return [(moment - first).total_seconds() for moment in moments]


def _either_order(cells: Sequence[str]) -> list[float]:
    columns, failures = [], []
    for day_first in (True, False):
        moments: list[datetime] = []
        try:
            for cell in cells:
                moments.append(_moment(cell.strip(), day_first))
        except (ValueError, ArithmeticError):
            failures.append(len(moments))
        else:
            columns.append(moments)
    if not columns:
        raise BadDate(max(failures), "is not a date and time such as 2024-01-31 18:15:46.5")
    seconds = [_since_first(moments) for moments in columns]
    if seconds[0] != seconds[-1]:
        index = next(index for index, (a, b) in enumerate(zip(*columns, strict=True)) if a != b)
        raise BadDate(index, "could have its day or its month first: write dates as 2024-01-31")
    return seconds[0]


def _moment(cell: str, day_first: bool) -> datetime:
    """dateutil takes about 50 microseconds a call, so the rows of one minute share a cached call."""
    if seconds := _SECONDS.search(cell):
        minute = _parse(cell[: seconds.start()] + cell[seconds.end() :], day_first)
        return minute + timedelta(seconds=float(seconds[1].replace(",", ".")))
    return _parse(cell, day_first)


@lru_cache(maxsize=1 << 14)
def _parse(text: str, day_first: bool) -> datetime:
    """Raises `ValueError` if the text has no year, or if its day and month are not in this order."""
    from dateutil import parser

    numeric = _DAY_OR_MONTH_FIRST.search(text)
    # dateutil would read GMT+2 as two hours behind GMT, and 2024/2/1 with `dayfirst` as 2 January.
    text, dayfirst = _UTC_BEFORE_OFFSET.sub("", text), day_first and numeric is not None
    moment: datetime = parser.parse(text, dayfirst=dayfirst, default=datetime.min, tzinfos=_offset_s)
    # `dayfirst` is only a preference: dateutil swaps day and month where it has to.
    if moment.year == 1 or (numeric and int(numeric[1]) != (moment.day if day_first else moment.month)):
        raise ValueError(text)
    return moment


def _offset_s(zone: str | None, offset_s: int | None) -> int | None:
    """Refuse a zone name with no offset, such as CST, which stands for several zones."""
    if zone and offset_s is None:
        raise ValueError(zone)
    return offset_s

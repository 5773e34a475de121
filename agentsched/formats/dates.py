"""A column of dates and times, in the spellings that spreadsheets give them, as seconds."""

import re
from collections.abc import Sequence
from datetime import UTC, datetime

_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_CLOCK = re.compile(
    r"(?<!\d)t?(\d\d?):(\d\d)(?::(\d\d)(?:[.,](\d+))?)?\s*(?:([ap])\.?m\.?)?"
    r"\s*(z\b|utc|gmt)?\s*([+-]\d\d(?::?\d\d)?)?"
)
_FILLER = re.compile(r"\b(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*|(?<=\d)(?:st|nd|rd|th)\b|\b(?:at|of)\b")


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
    try:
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
        except (ValueError, OverflowError):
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
    try:
        return datetime.fromisoformat(cell)
    except ValueError:
        text = cell.lower()
    clock = _CLOCK.search(text)
    if clock is None:
        return _date(text, day_first)
    hour, minute, second, fraction, half, utc, offset = clock.groups()
    if half and not 1 <= int(hour) <= 12:
        raise ValueError(cell)
    zone = datetime.fromisoformat(f"2000-01-01T00:00{offset}").tzinfo if offset else UTC if utc else None
    return _date(f"{text[: clock.start()]} {text[clock.end() :]}", day_first).replace(
        hour=int(hour) % 12 + 12 * (half == "p") if half else int(hour),
        minute=int(minute),
        second=int(second or 0),
        microsecond=int((fraction or "")[:6].ljust(6, "0")),
        tzinfo=zone,
    )


def _date(text: str, day_first: bool) -> datetime:
    parts = re.findall(r"\d+|[^\W\d]+", _FILLER.sub(" ", text))
    if names := [part for part in parts if not part.isdigit()]:
        parts.remove(names[0])
        month = _MONTHS.index(names[0][:3]) + 1
        day, year = parts[::-1] if parts and len(parts[0]) == 4 else parts
    elif parts and len(parts[0]) == 4:
        year, number, day = parts
        month = int(number)
    else:
        first, second, year = parts
        day, month = (first, int(second)) if day_first else (second, int(first))
    return datetime(int(year) + 2000 * (len(year) == 2), month, int(day))

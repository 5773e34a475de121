"""Delimited text as people save it, read a column at a time.

    table = read_table(path, ["concurrency", "tpot_ms"], optional=["ttft_ms"])
    table.counts("concurrency", minimum=1), table.amounts("tpot_ms"), "ttft_ms" in table

The header is the first row that names every required column, in any letter case and spacing, and has no
row of the table above it. Cells are separated by commas, semicolons, tabs or bars.
Every `InputError` names the file, the line and the cause.
"""

import csv
import io
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice

from agentsched.core.errors import InputError
from agentsched.formats import cells, dates
from agentsched.formats.limits import MAX_ROWS
from agentsched.formats.text import read_text

HEADER_LINES = 100
_NO_DELIMITER = "\x1f"


def simplify(name: str) -> str:
    """A column's or a key's name without case, spacing or punctuation: "TPOT (ms)" is "tpotms"."""
    return re.sub(r"[\W_]+", "", name).casefold()


@dataclass(frozen=True)
class Table:
    """At least one row. `lines[i]` is where row i is in the file; `notes` name the rows left out.

    `columns` has the columns that were asked for and found, under the names by which they were asked for.
    """

    path: str
    delimiter: str
    lines: Sequence[int]
    columns: Mapping[str, Sequence[str]]
    notes: Sequence[str] = ()
    header_line: int = 1

    def __len__(self) -> int:
        return len(self.lines)

    def __contains__(self, name: str) -> bool:
        return name in self.columns

    def error(self, row: int, cause: str) -> InputError:
        """The error to raise about row number `row`, counted from 0."""
        return InputError(f"{self.path}, line {self.lines[row]}: {cause}")

    def texts(self, name: str) -> list[str]:
        """The column's cells, stripped."""
        return [cell.strip() for cell in self.columns[name]]

    def counts(self, name: str, minimum: int = 0) -> list[int]:
        """The column as whole numbers of at least `minimum`."""
        try:
            values = list(map(int, self.columns[name]))
            if minimum <= min(values) and max(values) <= cells.MAX_COUNT:
                return values
        except ValueError:
            pass
        return [int(value) for value in self._numbers(name, range(len(self)), True, minimum)]

    def amounts(self, name: str) -> list[float]:
        """The column as finite numbers of at least 0. An empty cell is an error."""
        return self._numbers(name, range(len(self)), False, 0)

    def optional_amounts(self, name: str) -> list[float | None]:
        """Like `amounts`, with None for an empty cell, and for every row if the column is absent."""
        rows = [row for row, cell in enumerate(self.columns.get(name, ())) if cell.strip()]
        values = dict(zip(rows, self._numbers(name, rows, False, 0), strict=True)) if rows else {}
        return [values.get(row) for row in range(len(self))]

    def elapsed_s(self, name: str) -> list[float]:
        """A column of dates and times, as seconds after the earliest."""
        column = self.texts(name)
        try:
            return dates.elapsed_s(column)
        except dates.BadDate as bad:
            raise self.error(bad.index, f"{name} {cells.shown(column[bad.index])} {bad.cause}") from None

    def _numbers(self, name: str, rows: Sequence[int], whole: bool, minimum: int) -> list[float]:
        column = self.columns[name]
        options = [cells.readings(column[row]) for row in rows]
        if whole:
            # 1.234 tokens can only be 1234.
            options = [{m: v for m, v in option.items() if v.is_integer()} or option for option in options]
        mark = None
        values = []
        for row, option in zip(rows, options, strict=True):
            cell = column[row].strip()
            if len(set(option.values())) > 1:
                mark = mark or cells.decimal_mark(options) or self._decimal_mark(cell)
                if mark is None:
                    both = " or ".join(f"{value:g}" for value in sorted(option.values()))
                    fix = "write it with no thousands mark, or with another number of decimals"
                    raise self.error(row, f"{name} {cells.shown(cell)} could be {both}: {fix}")
                value = option[mark]
            else:
                value = next(iter(option.values()), float("nan"))
            if must := cells.fault(value, whole=whole, minimum=minimum):
                raise self.error(row, f"{name} must be {must}, not {cells.shown(cell)}")
            values.append(value)
        return values

    def _decimal_mark(self, doubtful: str) -> str | None:
        """The mark of the whole table, for a column that does not show its own."""
        every = (cells.readings(cell) for column in self.columns.values() for cell in column)
        # Semicolons are how spreadsheets save where the decimal mark is a comma.
        usual = "." if self.delimiter != ";" and "." in doubtful else None
        return cells.decimal_mark(every) or usual


def read_table(
    path: str | os.PathLike[str],
    required: Sequence[str],
    optional: Sequence[str] = (),
    aliases: Mapping[str, Sequence[str]] | None = None,
) -> Table:
    """Read the named columns of a file. `aliases` gives other headings that a column may have."""
    text = read_text(path, most_rows=MAX_ROWS)
    table = find_table(path, text, required, optional, aliases)
    if table is not None:
        return table
    fault = header_fault(path, text, required, aliases)
    raise InputError(fault or f"{path} has no header with the columns {', '.join(required)}")


def header_fault(
    path: str | os.PathLike[str],
    text: str,
    required: Sequence[str],
    aliases: Mapping[str, Sequence[str]] | None = None,
) -> str | None:
    """An error message naming the columns that the likeliest header lacks.

    None if no row names any of them.
    """
    headings = _headings(required, aliases)
    missing, line = min(
        (
            ([name for name in required if headings[name].isdisjoint(row)], line)
            for line, _, row in _possible_headers(text)
        ),
        key=lambda pair: len(pair[0]),
    )
    if 0 < len(missing) < len(required):
        return f"{path}, line {line}: the header has no column {', '.join(missing)}"
    return None


def find_table(
    path: str | os.PathLike[str],
    text: str,
    required: Sequence[str],
    optional: Sequence[str] = (),
    aliases: Mapping[str, Sequence[str]] | None = None,
    *,
    free_text: bool = False,
) -> Table | None:
    """`read_table` for text that has been read already, with None if it has no such header.

    With `free_text` a cell may say anything, so no row is taken for a comment or a total.
    """
    headings = _headings([*required, *optional], aliases)
    for line, delimiter, header in _possible_headers(text):
        if any(headings[name].isdisjoint(header) for name in required):
            continue
        above = [_splits(content) for content in _first_lines(text)[:line]]
        own = above.pop()
        if free_text and _continues_a_table(own, above):
            return None
        if not free_text and (first := _first_row_of_numbers(above, delimiter, len(required))):
            cause = f"a row of values stands above the header in line {line}: put the header first"
            raise InputError(f"{path}, line {first}: {cause}")
        places = {}
        for name, accepted in headings.items():
            found = [place for place, heading in enumerate(header) if heading in accepted]
            if len(found) > 1:
                names = ", ".join(cells.shown(own[delimiter][place]) for place in found)
                fix = "keep one" + ", or choose one with --input-column" * free_text
                raise InputError(
                    f"{path}, line {line}: {len(found)} columns stand for {name}, {names}: {fix}"
                )
            if found:
                places[name] = found[0]
        # A single column has no delimiter, so a comma in it needs no quotes.
        delimiter = _NO_DELIMITER if len(header) == 1 else delimiter
        return _read_rows(str(path), text, line, delimiter, header, places, free_text)
    return None


def _headings(names: Sequence[str], aliases: Mapping[str, Sequence[str]] | None) -> dict[str, set[str]]:
    return {name: set(map(simplify, (name, *(aliases or {}).get(name, ())))) for name in names}


def _first_lines(text: str) -> list[str]:
    return text[: 1 << 18].split("\n")[:HEADER_LINES]


def _splits(content: str) -> dict[str, list[str]]:
    """A line's cells under each delimiter."""
    return {
        mark: next(csv.reader([content[: 1 << 15]], delimiter=mark, skipinitialspace=True), [])
        for mark in ",;\t|"
    }


def _filled(row: Sequence[str]) -> int:
    return sum(bool(cell.strip()) for cell in row)


def _continues_a_table(own: Mapping[str, list[str]], above: Sequence[Mapping[str, list[str]]]) -> bool:
    """Whether a line is a row of a table that began above it, rather than a header under a title."""
    lone = all(len(row) < 2 for row in own.values())
    for mark, row in own.items():
        widest = max((_filled(each[mark]) for each in above), default=0)
        like_a_row = widest >= min(3, _filled(row)) or any(map(cells.readings, row))
        if widest > 1 and (lone or (len(row) > 1 and like_a_row)):
            return True
    return False


def _first_row_of_numbers(above: Sequence[Mapping[str, list[str]]], mark: str, width: int) -> int | None:
    for line, splits in enumerate(above, 1):
        row = splits[mark]
        if _filled(row) >= width and sum(bool(cells.readings(cell)) for cell in row) >= max(2, width - 1):
            return line
    return None


def _possible_headers(text: str) -> Iterator[tuple[int, str, list[str]]]:
    for line, rows in enumerate(map(_splits, _first_lines(text)), 1):
        # "input;" is a heading and an empty cell, though it would also pass for one heading.
        for delimiter, row in sorted(rows.items(), key=lambda pair: len(pair[1]) < 2):
            yield line, delimiter, [simplify(cell) for cell in row]


def _read_rows(
    path: str,
    text: str,
    header_line: int,
    delimiter: str,
    header: list[str],
    places: dict[str, int],
    free_text: bool,
) -> Table:
    if text.count("\n") > MAX_ROWS + header_line:
        raise InputError(f"{path} holds more than the limit of {MAX_ROWS:,} rows")
    body = islice(io.StringIO(text), header_line, None)
    reader = csv.reader(body, delimiter=delimiter, skipinitialspace=True, strict=free_text)
    columns: dict[str, list[str]] = {name: [] for name in places}
    targets = [(columns[name].append, place) for name, place in places.items()]
    first, width = min(places.values()), len(header)
    lines: list[int] = []
    skipped: list[int] = []
    heading = _first_lines(text)[header_line - 1]
    written = [
        cell.strip()
        for cell in next(csv.reader([heading[: 1 << 15]], delimiter=delimiter, skipinitialspace=True))
    ]
    end = header_line
    try:
        for row in reader:
            line, end = end + 1, header_line + reader.line_num
            if (
                line != end
                and not free_text
                and any(cell.count(delimiter) >= width - 1 and "\n" in cell for cell in row)
            ):
                raise InputError(f"{path}, line {line}: a quote opens here and runs over the next rows")
            if len(row) != width or not row[first][:1].isdigit():
                if not "".join(row).strip():
                    continue
                if [cell.strip() for cell in row] == written if free_text else _is_remark(row, header):
                    skipped.append(line)
                    continue
                if "".join(row[width:]).strip():
                    cause = f"{len(row)} cells under a header of {width}: is a {delimiter!r} inside a value?"
                    raise InputError(f"{path}, line {line}: {cause}")
                row += [""] * (width - len(row))
            lines.append(line)
            for append, place in targets:
                append(row[place])
    except csv.Error as error:
        raise InputError(
            f"{path}, line {end + 1}: a quote is out of place, or a cell too long: {error}"
        ) from None
    if not lines:
        raise InputError(f"{path} has no rows under the header in line {header_line}")
    note = f"Left out {len(skipped)} comment, total or repeated header row(s), the first in line"
    return Table(path, delimiter, lines, columns, [f"{note} {skipped[0]}."] if skipped else [], header_line)


def _is_remark(row: list[str], header: list[str]) -> bool:
    if row[0].lstrip().startswith(("#", "```")) and not "".join(row[1:]).strip():
        return True
    names = [simplify(cell) for cell in row]
    return names == header or names[0] in ("total", "totals", "grandtotal")

"""The file that `--inputs` names: text, JSON or a table. docs/agents.md describes each."""

import csv
import io
import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import dropwhile, islice
from pathlib import Path
from typing import Any

from agentsched.config.shared_options import MAX_REQUESTS
from agentsched.core.errors import InputError
from agentsched.formats import cells
from agentsched.formats.json_values import Entry, parse_values
from agentsched.formats.tables import HEADER_LINES, find_table, simplify
from agentsched.formats.text import read_text

NAMES = ("input", "prompt", "question", "query", "problem", "task", "smiles", "text")
"""What the column or the field that holds an input may be called."""

_HEADINGS = (*NAMES, "inputs", "prompts", "questions", "queries", "problems", "tasks", "texts")
_TITLE_ROWS = 3
_NO_INPUT = re.compile(r"```|sep=.$")
_SHOWN_COLUMNS = 50
_Numbered = Iterator[tuple[int, Any]]


@dataclass(frozen=True)
class Inputs:
    """At least one value. `lines[i]` is where value i begins."""

    path: str
    lines: list[int]
    values: list[Any]

    def texts(self, workload: str) -> list[str]:
        """The values for a workload that takes text, which an object holds in a field that is in `NAMES`."""
        texts = []
        for line, value in zip(self.lines, self.values, strict=True):
            fields = value if isinstance(value, dict) else {NAMES[0]: value}
            found = [item for key, item in fields.items() if simplify(key) in NAMES and isinstance(item, str)]
            if len(found) != 1:
                wanted = f"text, or an object with text in just one of {', '.join(NAMES)}"
                raise InputError(
                    f"{self.path}, line {line}: {workload} takes {wanted}, not {cells.shown(value)}"
                )
            texts += found
        return texts


def read_inputs(path: str, column: str | None = None) -> Inputs:
    """Read the inputs. The file's extension decides the format, since any line of text is a valid input.

    `column` names the column of a table, or the field of each JSON object, that holds the input.
    """
    text = read_text(path, most_rows=MAX_REQUESTS)
    if text.count("\n") > MAX_REQUESTS:
        raise InputError(f"{path} holds more than the limit of {MAX_REQUESTS:,} lines")
    suffix = Path(path.lower().removesuffix(".gz")).suffix
    if suffix in (".jsonl", ".ndjson", ".json"):
        found = _json_values(path, text, open_list=suffix == ".json")
        found = found if column is None else _fields(path, found, column)
    elif column is not None and text.strip():
        found = _chosen_cells(path, text, column)
    elif suffix in (".csv", ".tsv"):
        found = _cells(path, text)
    else:
        found = _filled(enumerate(text.split("\n"), 1))
    rows = list(islice(found, MAX_REQUESTS + 1))
    if not rows:
        raise InputError(f"{path} is empty: expected one input a line")
    if len(rows) > MAX_REQUESTS:
        raise InputError(f"{path} holds more than the limit of {MAX_REQUESTS:,} inputs")
    return Inputs(path, [line for line, _ in rows], [value for _, value in rows])


def _filled(texts: _Numbered) -> _Numbered:
    return ((line, text.strip()) for line, text in texts if text.strip())


def _json_values(path: str, text: str, open_list: bool) -> _Numbered:
    if not open_list and text.lstrip().startswith("[") and "\n" in text.strip():
        # One list over several lines is not JSON lines, whatever the file is called.
        open_list = len(list(islice(parse_values(path, text, open_list=False), 2))) == 1
    for line, value in parse_values(path, text, open_list=open_list):
        try:
            json.dumps(value, allow_nan=False)
        except ValueError:
            raise InputError(f"{path}, line {line}: NaN and infinite numbers are not JSON") from None
        yield line, value


def _fields(path: str, values: _Numbered, name: str) -> _Numbered:
    for line, value in values:
        entry = Entry(f"{path}, line {line}", value if isinstance(value, dict) else {})
        if (found := entry.get(name)) is None:
            raise entry.error(
                f"no field {name!r} has a value. Its fields are {_listed(entry.fields) or 'none'}"
            )
        yield line, found


def _chosen_cells(path: str, text: str, column: str) -> _Numbered:
    if (table := find_table(path, text, [column], free_text=True)) is None:
        rows = [row for _, row in islice(_rows(path, text), HEADER_LINES)]
        header = next((row for row in rows if "".join(row[1:]).strip()), rows[0])
        raise InputError(f"{path} has no column {column!r}. Its columns are {_listed(header)}")
    return _filled(zip(table.lines, table.texts(column), strict=True))


def _cells(path: str, text: str) -> _Numbered:
    """The column that a header names, or else the only one."""
    table = find_table(path, text, NAMES[:1], aliases={NAMES[0]: _HEADINGS}, free_text=True)
    if table is None:
        return _filled(_only_column(path, text))
    lines = text.split("\n", table.header_line + 1)[: table.header_line + 1]
    *above, heading, below = ("" if _NO_INPUT.match(line) else line.strip(",;\t| ") for line in lines)
    # A title must end with a blank row. Otherwise "question" could be one input among others.
    titled = sum(map(bool, above)) <= _TITLE_ROWS and "" in above[-1:] and below
    if any(above) and not titled and simplify(heading) in _HEADINGS:
        fix = f"pass --input-column {simplify(heading)} if it is the header, or else save the file as .txt"
        cause = f"{heading!r} could be a header or an input"
        raise InputError(f"{path}, line {table.header_line}: {cause}: {fix}")
    return _filled(zip(table.lines, table.texts(NAMES[0]), strict=True))


def _only_column(path: str, text: str) -> _Numbered:
    for line, row in _rows(path, text):
        if "".join(row[1:]).strip():
            raise InputError(
                f"{path}, line {line}: {len(row)} cells, {_listed(row)}, and no column of inputs. "
                f"Choose one with --input-column NAME, or head it as one of {', '.join(NAMES)}. "
                "If each line is an input, save the file as .txt"
            )
        yield line, "".join(row[:1])


def _rows(path: str, text: str) -> _Numbered:
    rows = [row for row in text[: 1 << 18].split("\n")[:HEADER_LINES] if row.strip()]
    delimiter = "\t" if "\t" in text else next((mark for mark in ";|" if _parts_cells(mark, rows)), ",")
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, strict=True)
    line = 1
    try:
        for row in reader:
            yield line, row
            line = reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"{path}, line {line}: a quote is out of place: {error}") from None


def _parts_cells(mark: str, rows: list[str]) -> bool:
    """Whether `mark` is the delimiter: it is in every row, or in each of several rows below a title."""
    body = list(dropwhile(lambda row: mark not in row, rows))
    enough = len(body) == len(rows) or len(rows) - len(body) <= _TITLE_ROWS <= len(body)
    return enough and all(mark in row for row in body)


def _listed(names: Iterable[str]) -> str:
    return ", ".join(cells.shown(name.strip()) for name in islice(names, _SHOWN_COLUMNS))

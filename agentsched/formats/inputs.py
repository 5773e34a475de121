"""The file that `--inputs` names: text, JSON or a table. docs/files.md describes each."""

import csv
import io
import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from agentsched.core.arrivals import MAX_REQUESTS
from agentsched.core.errors import InputError
from agentsched.formats import cells
from agentsched.formats.json_values import parse_values
from agentsched.formats.tables import find_table, simplify
from agentsched.formats.text import read_text

NAMES = ("input", "prompt", "question", "query", "problem", "task", "smiles", "text")
"""What the column or the field that holds an input may be called."""

_HEADINGS = (*NAMES, "inputs", "prompts", "questions", "queries", "problems", "tasks", "texts")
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


def read_inputs(path: str) -> Inputs:
    """The name decides the format, since any line of text is a fair input."""
    text = read_text(path)
    if text.count("\n") > MAX_REQUESTS:
        raise InputError(f"{path} holds more than the limit of {MAX_REQUESTS:,} lines")
    match Path(path.lower().removesuffix(".gz")).suffix:
        case ".jsonl" | ".ndjson" | ".json" as suffix:
            found = _json_values(path, text, open_list=suffix == ".json")
        case ".csv" | ".tsv":
            found = _cells(path, text)
        case _:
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
        if not _finite(value):
            raise InputError(f"{path}, line {line}: NaN and infinite numbers are not JSON")
        yield line, value


def _finite(value: Any) -> bool:
    if isinstance(value, dict | list):
        return all(map(_finite, value.values() if isinstance(value, dict) else value))
    return not isinstance(value, float) or math.isfinite(value)


def _cells(path: str, text: str) -> _Numbered:
    """The column that a header names, or else the only one."""
    table = find_table(path, text, NAMES[:1], aliases={NAMES[0]: _HEADINGS}, free_text=True)
    if table is not None:
        return _filled(zip(table.lines, table.texts(NAMES[0]), strict=True))
    return _filled(_only_column(path, text))


def _only_column(path: str, text: str) -> _Numbered:
    delimiter = "\t" if "\t" in text else ";" if all(";" in row for row in text.split("\n") if row) else ","
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, strict=True)
    line = 1
    try:
        for row in reader:
            if "".join(row[1:]).strip():
                fix = f"name the column of inputs in a header, as one of {', '.join(NAMES)}"
                raise InputError(f"{path}, line {line}: {len(row)} cells: {fix}, or save it as .txt")
            yield line, "".join(row[:1])
            line = reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"{path}, line {line}: a quote is out of place: {error}") from None

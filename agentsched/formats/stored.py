"""Reads a result folder back."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from agentsched.core.errors import InputError
from agentsched.core.records import RequestRecord, Span
from agentsched.formats.fields import LARGEST, is_number
from agentsched.formats.results import FORMAT
from agentsched.formats.text import read_text

T = TypeVar("T")
_SPAN_KINDS = ("tool", "prefill", "decode", "llm")


@dataclass(frozen=True)
class Stored:
    """`policies` are those with records, which an interrupted run has more of than it has `runs`."""

    path: Path
    environment: Mapping[str, Any]
    runs: Mapping[str, Mapping[str, Any]]
    policies: list[str]

    def requests(self, policy: str) -> list[RequestRecord]:
        return sorted(_rows(self.path / policy / "requests.jsonl", _request), key=lambda record: record.id)

    def spans(self, policy: str) -> list[Span]:
        return _rows(self.path / policy / "spans.jsonl", _span)


def read_folder(path: Path) -> Stored:
    file = path / "summary.json"
    try:
        summary = json.loads(read_text(file))
        version, environment = summary["format"], dict(summary["environment"])
        runs = {run["policy"]: run for run in summary["runs"]}
    except InputError:
        raise
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise InputError(f"{file} is not a result's summary: {_cause(error)}") from None
    if version != FORMAT:
        raise InputError(f"{file} has format {version!r:.40}, and this version of agentsched reads {FORMAT}")
    found = sorted(log.parent.name for log in path.glob("*/requests.jsonl"))
    return Stored(
        path,
        environment,
        runs,
        [*(name for name in runs if name in found), *(name for name in found if name not in runs)],
    )


def _rows(path: Path, parse: Callable[[dict[str, Any]], T]) -> list[T]:
    *lines, unfinished = read_text(path).split("\n")
    rows = []
    for number, line in enumerate([*lines, unfinished], 1):
        try:
            if line.strip():
                rows.append(parse(json.loads(line)))
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            # A run that was killed may have written half of its last line.
            if number <= len(lines):
                raise InputError(f"{path}, line {number}: {_cause(error)}") from None
    return rows


def _request(row: dict[str, Any]) -> RequestRecord:
    row["name"] = str(row.pop("class"))
    return RequestRecord(**_checked(row, RequestRecord._fields, ("id", "arrival_s", "finished_s")))


def _span(row: dict[str, Any]) -> Span:
    row["after"] = tuple(map(int, row["after"]))
    if row["kind"] not in _SPAN_KINDS:
        raise ValueError(f"kind is {row['kind']!r:.40}")
    if type(together := row.get("together", 1)) is not int or not 1 <= together <= LARGEST:
        raise ValueError(f"together must be a whole number of at least 1, not {together!r:.40}")
    return Span(**_checked(row, Span._fields, ("id", "request", "ready_s", "start_s", "end_s")))


def _checked(row: dict[str, Any], fields: tuple[str, ...], needed: tuple[str, ...]) -> dict[str, Any]:
    """Without the keys that a later version may add."""
    for key in fields:
        numeric = key.endswith(("_s", "_tokens")) or key == "threads"
        if (key in needed or (numeric and row.get(key) is not None)) and not (
            is_number(row[key]) and 0 <= row[key] <= LARGEST
        ):
            raise ValueError(f"{key} must be a finite number of at least 0, not {row[key]!r:.40}")
    return {key: row[key] for key in fields if key in row}


def _cause(error: Exception) -> str:
    return f"{error} is missing" if isinstance(error, KeyError) else str(error)

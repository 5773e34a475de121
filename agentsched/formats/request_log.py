"""Per-request logs of a serving engine, as JSON lines, a JSON list or delimited text.

A row has `input_toks`, `output_toks` and `queued_ts`, and may have `scheduled_ts`, `first_token_ts` and
`last_token_ts`. Times are seconds on one clock. `arrival_time` is ignored: vLLM takes it from another clock.
"""

import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import NamedTuple

from agentsched.core.errors import InputError
from agentsched.formats.json_values import Entry
from agentsched.formats.tables import Table, find_table

_INPUT = ("input_toks", "input_tokens", "prompt_tokens")
_OUTPUT = ("output_toks", "output_tokens", "completion_tokens")
_QUEUED = "queued_ts"
_LATER = ("scheduled_ts", "first_token_ts", "last_token_ts")
_COLUMNS = ((_INPUT[0], _OUTPUT[0], _QUEUED), _LATER, {_INPUT[0]: _INPUT, _OUTPUT[0]: _OUTPUT})


class LoggedRequest(NamedTuple):
    """Times are seconds after the log's first arrival. One that the log lacks is None."""

    input_tokens: int
    output_tokens: int
    arrival_s: float
    scheduled_s: float | None = None
    first_token_s: float | None = None
    last_token_s: float | None = None


@dataclass(frozen=True)
class RequestLog:
    """At least one request, in order of arrival. `notes` tell the user what was changed or left out."""

    requests: Sequence[LoggedRequest]
    notes: Sequence[str] = ()


def is_log_entry(entry: Entry) -> bool:
    """Whether a file whose first object is `entry` is meant as a per-request log."""
    return entry.get(_QUEUED, _INPUT[0]) is not None


def find_log_table(path: str | os.PathLike[str], text: str) -> Table | None:
    """The log's columns, if the text is delimited and has them."""
    return find_table(path, text, *_COLUMNS)


def from_entries(path: str | os.PathLike[str], entries: Iterable[Entry]) -> RequestLog:
    requests = [
        _checked(
            entry.error,
            LoggedRequest(
                entry.count(*_INPUT),
                entry.count(*_OUTPUT),
                entry.amount(_QUEUED),
                *(entry.optional_amount(name) for name in _LATER),
            ),
        )
        for entry in entries
    ]
    if not requests:
        raise InputError(f"{path} holds no requests")
    return _in_order(requests, ())


def from_table(table: Table) -> RequestLog:
    columns = [table.counts(_INPUT[0]), table.counts(_OUTPUT[0]), table.amounts(_QUEUED)]
    rows = zip(*columns, *map(table.optional_amounts, _LATER), strict=True)
    requests = [_checked(partial(table.error, i), LoggedRequest(*row)) for i, row in enumerate(rows)]
    return _in_order(requests, table.notes)


def _checked(error: Callable[[str], InputError], request: LoggedRequest) -> LoggedRequest:
    times = [(name, s) for name, s in zip((_QUEUED, *_LATER), request[2:], strict=True) if s is not None]
    for (earlier, earlier_s), (later, later_s) in pairwise(times):
        if later_s < earlier_s:
            raise error(f"{later} {later_s} is before {earlier} {earlier_s}")
    return request


def _in_order(requests: list[LoggedRequest], notes: Sequence[str]) -> RequestLog:
    ordered = sorted(requests, key=lambda request: request.arrival_s)
    if ordered != requests:
        notes = [*notes, "The rows were not in order of arrival, and were sorted."]
    zero_s = ordered[0].arrival_s
    return RequestLog(
        [
            LoggedRequest(*row[:2], row[2] - zero_s, *(None if s is None else s - zero_s for s in row[3:]))
            for row in ordered
        ],
        notes,
    )

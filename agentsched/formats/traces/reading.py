"""Recognise a trace by its content, in a file or a folder."""

import os
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import chain
from pathlib import Path

from agentsched.core.errors import InputError, check_amount
from agentsched.formats import request_log
from agentsched.formats.json_values import Entry, is_json, parse_objects
from agentsched.formats.limits import MAX_ROWS
from agentsched.formats.tables import Table, header_fault
from agentsched.formats.text import read_text
from agentsched.formats.traces import azure, logged, mooncake, otel, spans, weka
from agentsched.formats.traces.step_builder import DEFAULT_CPU_SHARE, Assumptions
from agentsched.scenario.demand import Trace

FORMATS = {
    "azure": "Azure CSV (TIMESTAMP, ContextTokens, GeneratedTokens)",
    "mooncake": "Mooncake JSON lines (timestamp, input_length, output_length)",
    "weka": "WEKA conversations (requests with t, in, out)",
    "request-log": "per-request logs (queued_ts, input_toks, output_toks)",
    "otel": "OpenTelemetry GenAI spans (SDK JSON or OTLP JSON)",
}
_JSON: dict[str, Callable[[Entry], bool]] = {
    "request-log": request_log.is_log_entry,
    "mooncake": mooncake.recognises,
    "weka": weka.recognises,
    "otel": spans.recognises,
}
_AGENTS = {"weka": weka.read, "otel": otel.read}

_Content = Table | Iterator[Entry]


def read_trace(
    path: str | os.PathLike[str], *, max_gap_s: float | None = None, cpu_share: float | None = None
) -> Trace:
    """Read a file in one of `FORMATS`, or a folder of conversations or spans.

    `max_gap_s` caps the think time between the calls of an agent. `cpu_share` is the share of a tool's
    recorded time that is taken to be CPU time, 0.25 by default. Raises `InputError` for anything else.
    """
    check_amount("max_gap_s", max_gap_s, zero=True)
    check_amount("cpu_share", cpu_share, zero=True)
    if cpu_share is not None and cpu_share > 1:
        raise InputError(f"cpu_share must be between 0 and 1, not {cpu_share!r}")
    path = Path(path)
    notes: list[str] = []
    name, content = _open_folder(path, notes) if os.path.isdir(path) else _open_file(path)
    if name in _AGENTS and not isinstance(content, Table):
        share = DEFAULT_CPU_SHARE if cpu_share is None else cpu_share
        trace = _AGENTS[name](path, content, Assumptions(max_gap_s, share))
    else:
        trace = _read_calls(path, name, content)
        if max_gap_s is not None or cpu_share is not None:
            notes.append("This trace has only single LLM calls: a gap limit or a CPU share changes nothing.")
    return replace(trace, notes=(*trace.notes, *notes))


def _read_calls(path: Path, name: str, content: _Content) -> Trace:
    if isinstance(content, Table):
        return azure.read(content) if name == "azure" else logged.read(request_log.from_table(content))
    if name == "mooncake":
        return mooncake.read(content)
    return logged.read(request_log.from_entries(path, content))


def _open_file(path: Path) -> tuple[str, _Content]:
    text = read_text(path, most_rows=MAX_ROWS)
    if found := _recognise(path, text):
        return found
    if not text.strip():
        raise _unrecognised(f"{path} is empty")
    if fault := header_fault(path, text, azure.COLUMNS, azure.ALIASES):
        raise _unrecognised(fault)
    raise _unrecognised(f"{path} is not a trace in a known format")


def _recognise(path: Path, text: str) -> tuple[str, _Content] | None:
    if is_json(text):
        entries = parse_objects(path, text)
        for first in entries:
            name = next((name for name, recognises in _JSON.items() if recognises(first)), None)
            return (name, chain([first], entries)) if name else None
    elif table := azure.find(path, text):
        return "azure", table
    elif table := request_log.find_log_table(path, text):
        return "request-log", table
    return None


def _open_folder(folder: Path, notes: list[str]) -> tuple[str, _Content]:
    """Later files are read as the content is used, and only then is `notes` complete."""
    traces = _traces_in(folder, notes)
    found = next(traces, None)
    if found is None:
        raise _unrecognised(f"the folder {folder} holds no trace")
    first, name, content = found

    def rest() -> Iterator[Entry]:
        for path, other, entries in traces:
            if other != name or name not in _AGENTS or isinstance(entries, Table):
                both = f"{first.name} ({name}) and {path.name} ({other})"
                raise InputError(f"{folder} holds separate traces, {both}: name one file")
            yield from entries

    if isinstance(content, Table):
        next(rest(), None)
        return name, content
    return name, chain(content, rest())


def _traces_in(folder: Path, notes: list[str]) -> Iterator[tuple[Path, str, _Content]]:
    try:
        paths = sorted(path for path in folder.iterdir() if not path.name.startswith("."))
    except OSError as error:
        raise InputError(f"cannot read {folder}: {error.strerror}") from None
    others = []
    for path in paths:
        if os.path.isfile(path) and (found := _recognise(path, _text_if_any(path))):
            yield path, *found
        else:
            others.append(path.name)
    if others:
        names = ", ".join(others[:5]) + (f" and {len(others) - 5} more" if len(others) > 5 else "")
        notes.append(f"Left out, as not trace files: {names}.")


def _text_if_any(path: Path) -> str:
    try:
        return read_text(path, most_rows=MAX_ROWS)
    except InputError:
        # Skip a binary file, such as a picture, beside the traces. A damaged trace is an error.
        if path.suffix.lower() in (".json", ".jsonl", ".gz", ".csv"):
            raise
        return ""


def _unrecognised(cause: str) -> InputError:
    return InputError(f"{cause}. Trace formats: {'; '.join(FORMATS.values())}")

"""The result folder: summary.json, and POLICY/requests.jsonl and POLICY/spans.jsonl for each policy."""

import dataclasses
import fcntl
import json
import math
import os
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, Self

from agentsched.core.errors import InputError
from agentsched.core.records import RequestRecord, Span

FORMAT = 1
"""The version of the whole folder. summary.json carries it, and is written first."""


def plain(value: Any, depth: int = 0) -> Any:
    """Whatever an agent took or gave, as something that strict JSON can hold."""
    if value is None or isinstance(value, str):
        return value
    if isinstance(value, int):
        return value if value.bit_length() < 14_000 else hex(value)  # Python prints at most 4,300 digits.
    if isinstance(value, float):
        return value if math.isfinite(value) else str(value)
    # A user's object may raise anything from any of these, and its record is still wanted.
    with suppress(Exception):
        if depth < 32:
            if dataclasses.is_dataclass(value) and not isinstance(value, type):
                value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
            if isinstance(value, Mapping):
                return {str(key): plain(item, depth + 1) for key, item in value.items()}
            if isinstance(value, list | tuple | set | frozenset):
                return [plain(item, depth + 1) for item in value]
            for method in ("tolist", "model_dump"):
                if hasattr(value, method):
                    return plain(getattr(value, method)(), depth + 1)
        return os.fspath(value) if isinstance(value, Path) else repr(value)
    return f"<{type(value).__name__}>"


def summary_json(environment: Mapping[str, Any], runs: Sequence[Mapping[str, Any]]) -> str:
    return json.dumps({"format": FORMAT, "environment": plain(environment), "runs": plain(runs)}, indent=2)


class Log:
    """A sink that appends each record to its file at once, so that a crash loses no finished request."""

    def __init__(self, folder: Path, store_text: bool, append: bool = False) -> None:
        self.store_text = store_text
        self.folder = folder
        folder.mkdir(exist_ok=append)
        mode = "a" if append else "x"
        self._requests = (folder / "requests.jsonl").open(mode, encoding="ascii", buffering=1)
        self._spans = (folder / "spans.jsonl").open(mode, encoding="ascii", buffering=1)
        self.empty = True

    def add_request(self, record: RequestRecord) -> None:
        if not self.store_text:
            # An error's message may quote the input, so only its type is kept.
            record = record._replace(
                input=None, output=None, error=record.error and record.error.partition(":")[0]
            )
        row = {("class" if key == "name" else key): plain(value) for key, value in record._asdict().items()}
        self.empty = False
        self._requests.write(json.dumps(row) + "\n")

    def add_span(self, span: Span) -> None:
        self.empty = False
        span = (
            span if self.store_text else span._replace(prefix=None)
        )  # A short prompt can be guessed from it.
        self._spans.write(json.dumps(span._asdict()) + "\n")

    def close(self) -> None:
        for file in (self._requests, self._spans):
            with suppress(OSError):  # A failed write was reported when it happened.
                file.close()


class ResultFolder:
    """A folder that this run alone writes. If the run ends before it records anything, it leaves no trace."""

    def __init__(self, path: str | os.PathLike[str], store_text: bool = True) -> None:
        self._store_text = store_text
        self.path = Path(path)
        self._summary = self.path / "summary.json"
        self._runs: list[Mapping[str, Any]] = []
        self._logs: list[Log] = []
        self._made = not self.path.exists()
        with ExitStack() as stack:
            try:
                self.path.mkdir(parents=True, exist_ok=True)
                stack.callback(os.close, lock := os.open(self.path, os.O_RDONLY))
                _lock(lock)
                self._claim()
            except OSError as error:
                cause = "it already holds a result" if self._summary.exists() else error.strerror
                cause = "another run is writing to it" if isinstance(error, BlockingIOError) else cause
                raise InputError(f"cannot write the result to {self.path}: {cause}") from None
            self._locked = stack.pop_all()

    def begin(self, job: Mapping[str, Any]) -> None:
        """Note what is to be run, so that an interrupted run can be resumed with nothing else."""
        self._write(job)

    def log(self, policy: str) -> Log:
        try:
            self._logs.append(Log(self.path / policy, self._store_text))
        except OSError as error:
            raise InputError(f"cannot write the result to {self.path / policy}: {error.strerror}") from None
        return self._logs[-1]

    def add(self, run: Mapping[str, Any], environment: Mapping[str, Any]) -> None:
        if not any(run["policy"] == other["policy"] for other in self._runs):
            self._runs.append(run)
            self._write(environment)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        for log in self._logs:
            log.close()
        with self._locked:
            self._remove_if_empty()

    def _claim(self) -> None:
        # Exclusive creation settles a race between two runs even where there are no locks.
        with self._summary.open("x") as file:
            file.write(summary_json({}, []) + "\n")

    def _write(self, environment: Mapping[str, Any]) -> None:
        draft = self.path / ".summary.json.part"
        try:
            draft.write_text(summary_json(environment, self._runs) + "\n")
            draft.replace(self._summary)
        except OSError as error:
            raise InputError(f"cannot write {self._summary}: {error.strerror}") from None

    def _remove_if_empty(self) -> None:
        if self._runs or not all(log.empty for log in self._logs):
            return
        with suppress(OSError):
            for log in self._logs:
                for name in ("requests.jsonl", "spans.jsonl"):
                    (log.folder / name).unlink()
                log.folder.rmdir()
            self._summary.unlink()
            if self._made:
                self.path.rmdir()


def _lock(descriptor: int) -> None:
    """Raises BlockingIOError if another run holds the lock. Some network file systems have none to give."""
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise
    except OSError:
        return

"""The result folder: summary.json, and POLICY/requests.jsonl and POLICY/spans.jsonl for each policy."""

import dataclasses
import fcntl
import io
import json
import math
import os
from collections.abc import Callable, Mapping, Sequence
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
            if isinstance(value, list | tuple):
                return [plain(item, depth + 1) for item in value]
            if isinstance(value, set | frozenset):  # Its own order changes from process to process.
                return sorted((plain(item, depth + 1) for item in value), key=repr)
            for method in ("tolist", "model_dump"):
                if hasattr(value, method):
                    return plain(getattr(value, method)(), depth + 1)
        return os.fspath(value) if isinstance(value, Path) else repr(value)
    return f"<{type(value).__name__}>"


def summary_json(environment: Mapping[str, Any], runs: Sequence[Mapping[str, Any]]) -> str:
    return json.dumps({"format": FORMAT, "environment": plain(environment), "runs": plain(runs)}, indent=2)


class Taken(InputError):
    """A result folder holds a result already, or another run is writing to it."""


class _Lines:
    """A file of JSON lines in which a failed write leaves no part of a line for the next to follow."""

    def __init__(self, path: Path, append: bool) -> None:
        self._path = path
        self._file = io.FileIO(path, "a" if append else "x")
        self._size = self._file.tell()
        self._torn = False

    def add(self, row: Mapping[str, Any]) -> None:
        line = left = (json.dumps(row) + "\n").encode()
        try:
            self._mend()
            self._torn = True
            while left:
                left = left[self._file.write(left) :]
            self._size, self._torn = self._size + len(line), False
        except OSError as error:
            with suppress(OSError):
                self._mend()
            raise InputError(f"cannot write {self._path}: {error.strerror}") from None

    def close(self) -> None:
        with suppress(OSError):
            self._file.close()

    def _mend(self) -> None:
        if self._torn:
            self._file.truncate(self._file.seek(self._size))


class Log:
    """A sink that appends each record to its file at once, so that a crash loses no finished request."""

    def __init__(self, folder: Path, store_text: bool, append: bool = False) -> None:
        self.store_text = store_text
        self.folder = folder
        folder.mkdir(exist_ok=append)
        self._requests = _Lines(folder / "requests.jsonl", append)
        self._spans = _Lines(folder / "spans.jsonl", append)
        self.empty = True
        self.inputs: Sequence[Any] | None = None
        """Each request's input as it was before the run, since an agent may change its own."""
        self.on_failure: Callable[[InputError], None] | None = None
        """Told of a record that could not be written, in place of whoever added it."""

    def add_request(self, record: RequestRecord) -> None:
        if not self.store_text:
            # An error's message may quote the input, so only its type is kept.
            record = record._replace(
                input=None, output=None, error=record.error and record.error.partition(":")[0]
            )
        elif self.inputs is not None:
            record = record._replace(input=self.inputs[record.id])
        row = {("class" if key == "name" else key): plain(value) for key, value in record._asdict().items()}
        self._add(self._requests, row)

    def add_span(self, span: Span) -> None:
        span = (
            span if self.store_text else span._replace(prefix=None)
        )  # A short prompt can be guessed from it.
        self._add(self._spans, span._asdict())

    def close(self) -> None:
        self._requests.close()
        self._spans.close()

    def _add(self, lines: _Lines, row: Mapping[str, Any]) -> None:
        try:
            lines.add(row)
            self.empty = False
        except InputError as error:
            if self.on_failure is None:
                raise
            self.on_failure(error)


class ResultFolder:
    """A folder that this run alone writes. If the run ends before it records anything, it leaves no trace."""

    def __init__(self, path: str | os.PathLike[str], store_text: bool = True) -> None:
        self.store_text = store_text
        self.path = Path(path)
        self.job: Mapping[str, Any] = {}
        self._summary = self.path / "summary.json"
        self._runs: list[Mapping[str, Any]] = []
        self._logs: list[Log] = []
        self._made = not self.path.exists()
        refusal = f"cannot write the result to {self.path}"
        with ExitStack() as stack:
            try:
                self.path.mkdir(parents=True, exist_ok=True)
                stack.callback(os.close, lock := os.open(self.path, os.O_RDONLY))
                _lock(lock)
                self._claim()
            except BlockingIOError:
                raise Taken(f"{refusal}: another run is writing to it") from None
            except OSError as error:
                if os.path.lexists(self._summary):
                    raise Taken(f"{refusal}: it already holds a result") from None
                if self._made:
                    with suppress(OSError):
                        self.path.rmdir()
                raise InputError(f"{refusal}: {error.strerror}") from None
            self._locked = stack.pop_all()

    @property
    def empty(self) -> bool:
        return not self._runs and all(log.empty for log in self._logs)

    def begin(self, job: Mapping[str, Any]) -> None:
        """Note what is to be run, so that an interrupted run can be resumed with nothing else."""
        self.job = job
        self._write(job)

    def log(self, policy: str) -> Log:
        try:
            self._logs.append(Log(self.path / policy, self.store_text))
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
        self._summary.touch(exist_ok=False)
        try:
            self._summary.write_text(summary_json({}, []) + "\n")
        except OSError:
            self._summary.unlink()
            raise

    def _write(self, environment: Mapping[str, Any]) -> None:
        draft = self.path / ".summary.json.part"
        try:
            draft.write_text(summary_json(environment, self._runs) + "\n")
            replace(draft, self._summary)
        except OSError as error:
            with suppress(OSError):
                draft.unlink()
            raise InputError(f"cannot write {self._summary}: {error.strerror}") from None

    def _remove_if_empty(self) -> None:
        if not self.empty:
            return
        with suppress(OSError):
            for log in self._logs:
                for name in ("requests.jsonl", "spans.jsonl"):
                    (log.folder / name).unlink()
                log.folder.rmdir()
            self._summary.unlink()
            if self._made:
                self.path.rmdir()


def replace(draft: Path, target: Path) -> None:
    """Flushed first, since some file systems tell of a full disk only then, and `target` would be lost."""
    with draft.open("r+b") as file:
        os.fsync(file.fileno())
    draft.replace(target)


def _lock(descriptor: int) -> None:
    """Raises BlockingIOError if another run holds the lock. Some network file systems have none to give."""
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise
    except OSError:
        return

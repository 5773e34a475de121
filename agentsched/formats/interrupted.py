"""Reopen the result folder of an interrupted run, to resume it."""

import json
import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from agentsched.core.errors import InputError
from agentsched.formats.results import FolderInUse, RecordLog, ResultFolder, plain, replace
from agentsched.formats.secrets import could_be
from agentsched.formats.stored import read_folder
from agentsched.metrics.records import Memory

SETTINGS = "begun_with"
"""The job's key for the user's settings. On resuming, `fixed` ones must be equal; `free` ones may differ."""
MODELS = "served_models"
"""The job's key for the `model` and `fallback_model` that the servers reported."""

_FILES = ("spans.jsonl", "requests.jsonl")
_ADDRESS = re.compile(r" at 0x[0-9a-f]+")


class ResumeMismatch(InputError):
    """The run to resume differs from the one that the folder holds."""

    def __init__(self, path: Path, cause: str) -> None:
        super().__init__(f"cannot resume {path}: {cause}")


class ReopenedFolder(ResultFolder):
    def _claim(self) -> None:
        self.stored = read_folder(self.path)
        for policy in self.stored.policies:  # An earlier release left these readable by all.
            (self.path / policy).chmod(0o700)
        self._runs = list(self.stored.runs.values())
        self._was_empty = not self._runs and not any(
            next(self.stored.each_request(policy), None) for policy in self.stored.policies
        )
        self.changes: list[str] = []
        """The `free` settings that differ from those of the interrupted run."""

    @property
    def empty(self) -> bool:
        return self._was_empty and super().empty

    def begin(self, job: Mapping[str, Any]) -> None:
        if self._was_empty:
            super().begin(job)
            return
        stored, load = self.stored.environment, plain(job)
        before, now = stored.get(SETTINGS), load.pop(SETTINGS)
        if not isinstance(before, dict) or not all(isinstance(before.get(key), dict) for key in now):
            raise ResumeMismatch(self.path, "its result is not from `run`")
        fixed = {key: stored.get(key) for key in load} | before["fixed"]
        # `check_models` compares the server's model with the one that it served before.
        if fixed.get("llm") == "http":
            fixed["model"] = now["fixed"].get("model")
        if changes := _changes(fixed, load | now["fixed"]):
            raise ResumeMismatch(self.path, f"it was run with {'; '.join(changes)}")
        self.changes = _changes(before["free"], now["free"])
        self.job = {**job, SETTINGS: before}
        if models := stored.get(MODELS) or _models_in_settings(stored):
            self.job = {**self.job, MODELS: models}

    def check_models(self, served: Mapping[str, str | None]) -> None:
        before = self.job.get(MODELS) or {}
        for key, now in served.items():
            if before.get(key) not in (None, now):
                flag = "--" + key.replace("_", "-")
                unknown = f"and its server is down or lists no single model: pass {flag}"
                raise ResumeMismatch(
                    self.path, f"it was run with {key} {before[key]}, {f'not {now}' if now else unknown}"
                )

    def kept(self, policy: str, requests: Sequence[tuple[str, Any]]) -> Memory:
        """The records of the requests that ended without being interrupted.

        `requests` has each class and input.
        """
        kept = Memory()
        if policy not in self.stored.policies:
            return kept
        finished = policy in self.stored.runs
        kept.requests = [
            each for each in self.stored.requests(policy) if finished or each.status != "cancelled"
        ]
        for record in kept.requests:
            name, input = requests[record.id] if record.id < len(requests) else (None, None)
            if name is None or not could_be(record.name, name):
                raise ResumeMismatch(self.path, f"its request {record.id} was for {record.name}")
            if self.store_text and not _same(record.input, plain(input)):
                raise ResumeMismatch(self.path, f"its request {record.id} had another input")
        ids = {record.id for record in kept.requests}
        if self.stored.has_spans(policy):
            kept.spans = [span for span in self.stored.each_span(policy) if span.request in ids]
        return kept

    def go_on(self, policy: str, kept: Memory) -> RecordLog:
        """A new log that starts with `kept`. It replaces the old one only once it is completely written."""
        folder = self.path / policy
        draft = folder / ".resumed"
        try:
            folder.mkdir(exist_ok=True)
            _remove(draft)
            log = RecordLog(draft, store_text=True)
            try:
                for record in kept.requests:
                    log.add_request(record)
                for span in kept.spans:
                    log.add_span(span)
            finally:
                log.close()
            for name in _FILES:
                replace(draft / name, folder / name)
            self._logs.append(RecordLog(folder, self.store_text, append=True))
        except OSError as error:
            raise InputError(f"cannot write the result to {folder}: {error.strerror}") from None
        finally:
            with suppress(OSError):
                _remove(draft)
        return self._logs[-1]

    def _remove_if_empty(self) -> None:
        """Keep the folder: it existed before this run."""


def open_folder(path: str | os.PathLike[str], store_text: bool, resume: bool) -> ResultFolder:
    """Open a result folder. With nothing to resume, the run starts afresh, so one command does both."""
    if resume and Path(path, "summary.json").exists():
        return ReopenedFolder(path, store_text)
    try:
        return ResultFolder(path, store_text)
    except FolderInUse as error:
        raise FolderInUse(f"{error}. Name another folder, or resume a run that was cut short") from None


def record_models(folder: ResultFolder, served: Mapping[str, str | None]) -> None:
    """Write the model names to summary.json at once, since a killed run writes nothing more there."""
    before = folder.job.get(MODELS) or {}
    models = before | {key: name for key, name in served.items() if name is not None}
    if models != before:
        job = {**folder.job, MODELS: models}
        ResultFolder.begin(folder, {**read_folder(folder.path).environment, **job})
        folder.job = job


def _models_in_settings(environment: Mapping[str, Any]) -> dict[str, str]:
    """The models of a folder that lacks `MODELS`: those of a finished policy, or else of the settings."""
    named = environment[SETTINGS]["fixed"] | environment[SETTINGS]["free"]
    models = {
        "model": named.get("llm") == "http" and (environment.get("model") or named.get("model")),
        "fallback_model": (environment.get("fallback") or {}).get("model") or named.get("fallback_model"),
    }
    return {key: name for key, name in models.items() if name}


def _changes(before: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    def shown(values: Mapping[str, Any], key: str) -> str:
        return "unset" if values.get(key) is None else str(values[key])

    changed = [key for key in {**before, **now} if not _same(before.get(key), now.get(key))]
    return [f"{key} {shown(before, key)}, not {shown(now, key)}" for key in changed]


def _same(stored: Any, now: Any) -> bool:
    """Compare stored values, ignoring the memory address in a `repr`, which differs in each process."""
    return stored == now or could_be(*(_ADDRESS.sub("", json.dumps(each)) for each in (stored, now)))


def _remove(draft: Path) -> None:
    if draft.exists():
        for name in _FILES:
            (draft / name).unlink(missing_ok=True)
        draft.rmdir()

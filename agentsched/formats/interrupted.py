"""A result folder that is opened again, so that a run which was cut short can go on in it."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from agentsched.core.errors import InputError
from agentsched.core.records import Memory
from agentsched.formats.results import Log, ResultFolder, plain
from agentsched.formats.stored import read_folder

_FILES = ("spans.jsonl", "requests.jsonl")


class ReopenedFolder(ResultFolder):
    def _claim(self) -> None:
        self.stored = read_folder(self.path)
        self._runs = list(self.stored.runs.values())

    def begin(self, job: Mapping[str, Any]) -> None:
        for key, value in job.items():
            if (was := self.stored.environment.get(key, value)) != value:
                raise InputError(f"cannot resume {self.path}: it was run with {key} {was}, not {value}")

    def kept(self, policy: str, requests: Sequence[tuple[str, Any]]) -> Memory:
        """The records of the requests that ended by themselves. `requests` has each one's class and input."""
        kept = Memory()
        if policy not in self.stored.policies:
            return kept
        finished = policy in self.stored.runs
        kept.requests = [
            each for each in self.stored.requests(policy) if finished or each.status != "cancelled"
        ]
        for record in kept.requests:
            name, input = requests[record.id] if record.id < len(requests) else (None, None)
            if record.name != name or record.input not in (None, plain(input)):
                raise InputError(f"cannot resume {self.path}: its request {record.id} had another input")
        ids = {record.id for record in kept.requests}
        if self.stored.has_spans(policy):
            kept.spans = [span for span in self.stored.each_span(policy) if span.request in ids]
        return kept

    def go_on(self, policy: str, kept: Memory) -> Log:
        """A log that holds `kept` and no half-written line. The old one stands until the new one is whole."""
        folder = self.path / policy
        draft = folder / ".resumed"
        try:
            folder.mkdir(exist_ok=True)
            _remove(draft)
            log = Log(draft, store_text=True)
            try:
                for record in kept.requests:
                    log.add_request(record)
                for span in kept.spans:
                    log.add_span(span)
            finally:
                log.close()
            for name in _FILES:
                os.replace(draft / name, folder / name)
            _remove(draft)
            self._logs.append(Log(folder, self._store_text, append=True))
        except OSError as error:
            raise InputError(f"cannot write the result to {folder}: {error.strerror}") from None
        return self._logs[-1]

    def _remove_if_empty(self) -> None:
        """What was there before stays."""


def open_folder(path: str | os.PathLike[str], store_text: bool, resume: bool) -> ResultFolder:
    """With nothing to resume, the run starts from the beginning, so one command serves for both."""
    reopen = resume and Path(path, "summary.json").exists()
    return (ReopenedFolder if reopen else ResultFolder)(path, store_text)


def _remove(draft: Path) -> None:
    if draft.exists():
        for name in _FILES:
            (draft / name).unlink(missing_ok=True)
        draft.rmdir()

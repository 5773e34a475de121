"""Load a result folder for a report, whether its run finished or was interrupted."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from agentsched.analysis.report.recording import Recording
from agentsched.config.validation import LARGEST
from agentsched.core.errors import InputError, unknown
from agentsched.formats.stored import StoredResult, locate, read_folder
from agentsched.formats.summary_shape import checked_run, is_figure
from agentsched.metrics.summary import Tally


@dataclass(frozen=True)
class ReportedRun:
    """One policy's run. If it was `interrupted`, the summary is computed from its records."""

    name: str
    summary: Mapping[str, Any]
    recording: Recording
    interrupted: bool
    warnings: Sequence[str]


@dataclass(frozen=True)
class ReportedFolder:
    path: Path
    environment: Mapping[str, Any]
    cores: float | None
    cases: Sequence[ReportedRun]


def read(path: Path, policies: Sequence[str] | None, *, keep: int, text: bool) -> ReportedFolder:
    """`path` is a result folder, its summary.json, or one policy's folder in it."""
    if (found := locate(path)) is None:
        cause = "it holds no summary.json" if path.is_dir() else "there is no such folder"
        raise InputError(f"{path} is not a result: {cause}. Give the --out folder of run or simulate")
    path, only = found
    policies = policies or (None if only is None else [only])
    stored = read_folder(path, text=text)
    names = list(dict.fromkeys([*stored.runs, *stored.policies]))
    if not names:
        raise InputError(f"{path} holds no run: it was stopped before its first request")
    for name in policies or ():
        if name not in names:
            raise unknown(f"policy in {path}:", name, names)
    cores: Any = stored.environment.get("cores")
    if cores is not None and not (is_figure(cores) and 0 < cores <= LARGEST):
        raise InputError(f"{path / 'summary.json'}: cores must be a number above 0, not {cores!r:.40}")
    cases = [_case(stored, name, cores, Recording(keep, text)) for name in dict.fromkeys(policies or names)]
    return ReportedFolder(path, stored.environment, cores, cases)


def _case(stored: StoredResult, name: str, cores: float | None, recording: Recording) -> ReportedRun:
    tally, warnings = Tally(), []
    if name in stored.policies:
        for record in stored.each_request(name):
            tally.add_request(record)
            recording.add_request(record)
        if stored.has_spans(name):
            for span in stored.each_span(name):
                tally.add_span(span)
                recording.add_span(span)
        else:
            warnings.append(f"{name}/spans.jsonl is missing, so its calls are in no chart.")

    counted = tally.summary(name, "measured", cores or 1, None)
    # The policies of one folder share a basis, and only a finished run states it.
    counted["basis"] = next((run.get("basis") for run in stored.runs.values()), None)
    if cores is None:
        counted["utilization"]["cpu"] = None
    summary = checked_run(
        {"notes": [], **counted, **stored.runs.get(name, {})}, f"{stored.path / 'summary.json'}: {name}"
    )
    # A stored summary may lack the run-queue times that its spans have.
    runqueue_s = {(stage["kind"], stage["name"]): stage.get("runqueue_s") for stage in counted["stages"]}
    for stage in summary["stages"]:
        if not is_figure(stage.get("runqueue_s")):
            stage["runqueue_s"] = runqueue_s.get((stage["kind"], stage["name"]))
    found, offered = counted["counts"]["offered"], summary["counts"]["offered"]
    if name not in stored.runs:
        cancelled, unfinished = counted["counts"]["cancelled"], recording.unfinished()
        warnings.append(
            f"{name} was interrupted, or is still running. Its figures cover only the {found:,} requests "
            f"that had ended{f', {cancelled:,} of them by being cancelled' * bool(cancelled)}. "
            + f"At least {unfinished:,} more were under way. " * bool(unfinished)
            + "Slow ones are the likeliest to be missing, so it is left out of the comparison."
        )
    elif found != offered:
        warnings.append(
            f"{name} has records of {found:,} requests, and its summary counts {offered:,}. "
            "The tables show the summary, and the charts the records."
        )
    return ReportedRun(name, summary, recording, name not in stored.runs, warnings)

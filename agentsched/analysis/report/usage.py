"""Where requests spent their time, and what was under way at each moment."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from agentsched.analysis.colors import ACTIVITIES
from agentsched.analysis.report.recording import DECODE, PREFILL, REMOTE, TOOL, Recording

Array = NDArray[np.float64]


def time_spent_s(recording: Recording, name: str | None = None) -> dict[str, float] | None:
    """The mean latency of the completed requests, or of one class's, split over `ACTIVITIES`.

    Calls of a request that overlap share that time equally, so the parts add up to the mean.
    """
    requests, spans = recording.requests, recording.spans
    chosen = requests["completed"] == 1
    if name is not None:
        chosen &= requests["class"] == recording.classes.get(name, -1)
    if not chosen.any():
        return None
    rows = np.flatnonzero(chosen)
    rows = rows[np.argsort(requests["id"][rows])]
    owner = rows[np.minimum(np.searchsorted(requests["id"][rows], spans["request"]), len(rows) - 1)]
    mine = requests["id"][owner] == spans["request"]
    owner, kind = owner[mine], spans["kind"][mine]

    # A call may continue after its request has timed out or been cancelled.
    marks_s = np.array([spans[key][mine] for key in ("ready_s", "start_s", "first_token_s", "end_s")])
    # A speculative call delays its request only after the request has asked for its result.
    from_s = np.maximum(requests["admitted_s"][owner], spans["asked_s"][mine])
    marks_s = np.clip(np.maximum.accumulate(marks_s), from_s, requests["finished_s"][owner])
    queued_s, first_s, rest_s = _shared_s(owner, marks_s)
    running_s, tool = first_s + rest_s, kind == TOOL
    wall_s = np.maximum(spans["end_s"][mine] - spans["start_s"][mine], 1e-12)
    computing = np.minimum(np.nan_to_num(spans["on_core_s"][mine]) / wall_s, 1)
    kept_off = np.minimum(spans["runqueue_s"][mine] / wall_s, 1 - computing)
    service_s = (requests["finished_s"] - requests["admitted_s"])[rows].sum()
    sums_s = {
        "waiting for admission": (requests["admitted_s"] - requests["arrival_s"])[rows].sum(),
        "tool queued": queued_s[tool].sum(),
        "tool kept off a core": (running_s * kept_off)[tool].sum(),
        "tool computing": (running_s * computing)[tool].sum(),
        "tool waiting (I/O, locks)": (running_s * (1 - computing - kept_off))[tool].sum(),
        "LLM queued": queued_s[~tool].sum(),
        "LLM prefill": running_s[kind == PREFILL].sum() + first_s[kind == REMOTE].sum(),
        "LLM decode": running_s[kind == DECODE].sum() + rest_s[kind == REMOTE].sum(),
        "between calls": service_s - queued_s.sum() - running_s.sum(),
    }
    return {activity: max(0.0, float(sums_s[activity])) / len(rows) for activity in ACTIVITIES}


def _shared_s(owner: NDArray[np.intp], marks_s: Array) -> Array:
    """The time between each call's successive timestamps, divided among its request's concurrent calls."""
    times_s = marks_s.ravel()
    change = np.zeros(marks_s.shape, np.int8)
    change[0], change[-1] = 1, -1
    order = np.lexsort((times_s, np.tile(owner, len(marks_s))))
    open_calls = np.cumsum(change.ravel()[order])[:-1]
    clock_s = np.zeros(len(times_s))
    clock_s[order[1:]] = np.cumsum(np.diff(times_s[order]) * (open_calls > 0) / np.maximum(open_calls, 1))
    return np.diff(clock_s.reshape(marks_s.shape), axis=0)


def extent_s(recording: Recording) -> tuple[float, float] | None:
    requests, spans = recording.requests, recording.spans
    starts_s = np.concatenate([requests["arrival_s"], spans["ready_s"]])
    ends_s = np.concatenate([requests["finished_s"], spans["end_s"]])
    return (float(starts_s.min()), float(ends_s.max())) if len(starts_s) else None


def levels(recording: Recording, edges_s: Array) -> dict[str, Array]:
    """The mean of each quantity between successive edges. A call's CPU time is spread over its run."""
    requests, spans = recording.requests, recording.spans
    tool, times_s = spans["kind"] == TOOL, (spans["ready_s"], spans["start_s"], spans["end_s"])
    found = {
        "requests waiting": _level(edges_s, requests["arrival_s"], requests["admitted_s"]),
        "requests in service": _level(edges_s, requests["admitted_s"], requests["finished_s"]),
    }
    for name, chosen in (("tool calls", tool), ("LLM calls", ~tool)):
        ready_s, start_s, end_s = (column[chosen] for column in times_s)
        found[f"{name} queued"] = _level(edges_s, ready_s, start_s)
        found[f"{name} running"] = _level(edges_s, start_s, end_s)
    wall_s = np.maximum(spans["end_s"] - spans["start_s"], 1e-6)
    cores = np.nan_to_num(spans["cpu_s"]) / wall_s
    return found | {"cores busy": _level(edges_s, spans["start_s"], spans["start_s"] + wall_s, cores)}


def cores_present(nodes: Sequence[Mapping[str, Any]], edges_s: Array) -> Array:
    """The mean number of a cluster's cores between successive edges."""
    joined_s, cores = (np.array([node[key] for node in nodes], float) for key in ("joined_s", "cores"))
    left_s = np.array([edges_s[-1] if node["left_s"] is None else node["left_s"] for node in nodes], float)
    return _level(edges_s, joined_s, np.maximum(joined_s, left_s), cores)


def running(recording: Recording, edges_s: Array, tool: str | None) -> Array:
    """The mean number of running calls of one tool, or with None, of the LLM."""
    spans = recording.spans
    chosen = spans["kind"] != TOOL
    if tool is not None:
        chosen = ~chosen & (spans["name"] == recording.names.get(tool, -1))
    return _level(edges_s, spans["start_s"][chosen], spans["end_s"][chosen])


def _level(edges_s: Array, starts_s: Array, ends_s: Array, weights: Array | float = 1.0) -> Array:
    def area(times_s: Array) -> Array:
        """The integral, up to each edge, of a step function that rises at these times."""
        slots, rises = np.searchsorted(edges_s, times_s), np.broadcast_to(weights, times_s.shape)
        height, offset = (
            np.cumsum(np.bincount(slots, each, len(edges_s) + 1)[:-1]) for each in (rises, rises * times_s)
        )
        return np.asarray(height * edges_s - offset)

    return np.maximum(np.round(np.diff(area(starts_s) - area(ends_s)) / np.diff(edges_s), 4), 0)

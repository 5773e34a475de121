"""Checks a stored run's summary before it is shown. docs/results.md describes the keys."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from agentsched.core.errors import InputError
from agentsched.core.work import STATUSES
from agentsched.formats.fields import is_number

_LARGEST = 1e30


@dataclass(frozen=True)
class _Nullable:
    shape: Any


@dataclass(frozen=True)
class _Named:
    """A table whose keys are the user's names."""

    shape: Any


_FIGURE = _Nullable(float)
_STATS = dict.fromkeys(("mean", "p50", "p90", "p99"), _FIGURE)
_DEVICES = dict.fromkeys(("cpu", "gpu"), _FIGURE)
_OUTCOMES = {
    "counts": dict.fromkeys(("offered", *STATUSES), int),
    "latency_s": dict.fromkeys(("total", "wait", "service"), _STATS),
}
_INTERVAL = _Nullable({"mean": float, "high": float})
_RUN = {
    "policy": str,
    "basis": _Nullable(str),
    "makespan_s": _FIGURE,
    "throughput_rps": _FIGURE,
    **_OUTCOMES,
    "llm": {"ttft_s": _STATS, "tpot_s": _STATS},
    "utilization": _DEVICES,
    "classes": _Named(_OUTCOMES),
    "stages": [
        {"kind": str, "name": str, "calls": int, "queued_s": float, "running_s": float, "cpu_s": _FIGURE}
    ],
    "bottleneck": _Nullable({"resource": str, "share": float}),
    "energy_j": _DEVICES,
    "energy": _Nullable(
        {
            "basis": dict.fromkeys(("cpu", "gpu"), _Nullable(str)),
            "dynamic_j": _DEVICES,
            "per_request_j": _DEVICES,
            "cpu_share_of_dynamic": _FIGURE,
        }
    ),
    "dvfs": _Nullable({"governor": str, "applied": bool, "mean_clock": _FIGURE}),
    "seeds": _Nullable(
        {"count": int, "latency_s": dict.fromkeys(_STATS, _INTERVAL), "throughput_rps": _INTERVAL}
    ),
    "learned": _Nullable(
        {
            "bottleneck": _Nullable(str),
            "held_s": _Nullable(_Named(float)),
            "limits": _Nullable([{"at_s": float, "tools": _Named(float), "llm": _FIGURE}]),
            "tools": _Nullable(_Named(dict.fromkeys(("cpu_s", "wait_s", "knee"), _FIGURE))),
        }
    ),
    "kv": _Nullable({"hit_rate": _FIGURE}),
    "nodes": _Nullable([{"name": str, "cores": int, "joined_s": float, "left_s": _FIGURE}]),
    "limits": _Nullable(_Named(object)),
    "marks": _Named(int),
    "notes": [str],
}
_WORDS = {str: "text", int: "a whole number", float: "a number", bool: "true or false"}


def checked_run(run: Mapping[str, Any], where: str) -> dict[str, Any]:
    """The run, with None for each key that may be left out. Keys that a later version adds are kept."""
    checked: dict[str, Any] = _checked(run, _RUN, where)
    return checked


def _checked(value: Any, shape: Any, where: str) -> Any:
    if isinstance(shape, _Nullable):
        return None if value is None else _checked(value, shape.shape, where)
    if isinstance(shape, list):
        _expect(isinstance(value, list), "a list", value, where)
        return [_checked(item, shape[0], f"{where}[{index}]") for index, item in enumerate(value)]
    if isinstance(shape, dict | _Named):
        _expect(isinstance(value, Mapping), "a table", value, where)
        shapes = shape if isinstance(shape, dict) else dict.fromkeys(value, shape.shape)
        return {**value, **{key: _checked(value.get(key), shapes[key], f"{where}.{key}") for key in shapes}}
    if shape is not object:
        fits = is_number(value) and abs(value) < _LARGEST if shape is float else type(value) is shape
        _expect(fits, _WORDS[shape], value, where)
    return value


def _expect(fits: bool, what: str, value: object, where: str) -> None:
    if not fits:
        raise InputError(f"{where} must be {what}, not {value!r:.40}")

"""What the kernel gains from more threads, and from each of its techniques."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from agentsched.analysis.text_table import table
from agentsched.attention._dispatch import compiled

from ._attention_timing import (
    Case,
    Side,
    label,
    peak_gflops,
    ratio,
    sample,
    turns,
)

CACHE_TECHNIQUES = ("l2_blocking", "l3_blocking")
NATIVE_HALVES = "native_bfloat16"  # off: torch converts whole tensors to float32 and back


def measure_scaling(
    cases: Sequence[Case], threads: int, rounds: int, budget_s: float
) -> list[dict[str, Any]]:
    """Beside each gain stands that of the FMA peak, which is the most that the machine allows."""
    rows = []
    for case in cases:
        q, k, v = case.operands()
        times_s: dict[str, list[float]] = {"one": [], "all": []}
        peaks: dict[str, list[float]] = {"one": [], "all": []}
        for names in turns(list(times_s), rounds, budget_s):
            for name in names:
                count = 1 if name == "one" else threads
                peaks[name].append(peak_gflops(count) or 0)
                times_s[name].append(sample(_kernel(q, k, v, count))[0])
        rows.append(
            {
                **case.fields(),
                "rounds": len(times_s["one"]),
                "gain": ratio(times_s["one"], times_s["all"]),
                "peak_gain": ratio(peaks["all"], peaks["one"]),
            }
        )
    return rows


def render_scaling(rows: Sequence[dict[str, Any]], threads: int) -> str:
    cells = [
        [
            label(row),
            str(row["length"]),
            str(row["rounds"]),
            f"{row['gain']:.2f}x",
            f"{row['peak_gain']:.2f}x",
        ]
        for row in rows
    ]
    header = ["heads/KV/dim", "length", "rounds", "kernel", "FMA peak"]
    return f"{threads} threads against one (target for two: 1.9x)\n{table(header, cells)}"


def measure_techniques(
    case: Case, techniques: Sequence[str], threads: int, rounds: int, budget_s: float
) -> dict[str, Any]:
    """The time without each technique over the time with them all, from neighbouring samples."""
    q, k, v = case.operands()
    gains = {}
    for technique in techniques:
        if technique == NATIVE_HALVES:
            halves = replace(case, dtype="bfloat16").operands()
            sides = {
                "on": _kernel(halves[0], halves[1], halves[2], threads),
                "off": _converting(halves, threads),
            }
        else:
            sides = {"on": _kernel(q, k, v, threads), "off": _kernel(q, k, v, threads, technique)}
        times_s: dict[str, list[float]] = {"on": [], "off": []}
        for names in turns(list(sides), rounds, budget_s):
            for name in names:
                times_s[name].append(sample(sides[name])[0])
        gains[technique] = ratio(times_s["off"], times_s["on"])
    return {**case.fields(), "gains": gains}


def render_techniques(columns: Sequence[dict[str, Any]]) -> str:
    header = ["technique", *(f"{label(column)} at {column['length']}" for column in columns)]
    rows = [
        [name, *(f"{column['gains'][name]:.2f}x" if name in column["gains"] else "-" for column in columns)]
        for name in columns[0]["gains"]
    ]
    return f"How much longer the kernel takes with one technique switched off\n{table(header, rows)}"


def _kernel(q: Any, k: Any, v: Any, threads: int, *without: str) -> Side:
    return functools.partial(compiled, q, k, v, q.shape[3] ** -0.5, threads, causal=True, without=without)


def _converting(halves: Sequence[Any], threads: int) -> Side:
    q, k, v = halves
    return lambda: _kernel(q.float(), k.float(), v.float(), threads)().to(q.dtype)

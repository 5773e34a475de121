"""The simulated part of `bench policies`: every scenario, and how the targets fare."""

import hashlib
import json
import multiprocessing
import statistics
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

from agentsched.analysis.comparison import figure
from agentsched.analysis.text_table import table
from agentsched.host.cores import usable_cores
from agentsched.policies.auto import Auto

from ._policy_scenarios import Case
from ._policy_search import UNCAPPED, best_static, figures

Row = dict[str, Any]
_SHOWN = ("auto", "static", "per-core", "oracle")


def measure(folder: Path, cases: Sequence[Case], seeds: Sequence[int]) -> dict[str, Any]:
    with ProcessPoolExecutor(usable_cores(), multiprocessing.get_context("spawn")) as pool:
        rows = list(pool.map(partial(compare, folder=folder, seeds=seeds), cases))
    return {"basis": "simulated", "seeds": list(seeds), "scenarios": rows, "targets": targets(rows)}


def compare(case: Case, folder: Path, seeds: Sequence[int]) -> Row:
    """The search is the slow part, and does not depend on `auto`, so a kept folder holds it."""
    key = hashlib.blake2b(json.dumps([case.document, list(seeds)]).encode(), digest_size=8).hexdigest()
    kept = folder / f"static-{key}.json"
    if not kept.exists():
        rivals = {"static": best_static(case, seeds), "per-core": figures(case, UNCAPPED, seeds)}
        kept.write_text(json.dumps(rivals))
    ours = {"auto": figures(case, Auto(), seeds), "oracle": figures(case, None, seeds)}
    return {"name": case.name, "load": case.load, "mixed": case.mixed, **json.loads(kept.read_text()), **ours}


def _gain(row: Row, rival: str, policy: str = "auto") -> float:
    return float(row[rival]["mean_s"] / row[policy]["mean_s"])


def _throughput(row: Row) -> float:
    return float(row["auto"]["throughput_rps"] / max(row[name]["throughput_rps"] for name in _SHOWN[:3]))


def targets(rows: Sequence[Row]) -> list[Row]:
    """Each is a ratio that must reach `least`. One with no scenario among `rows` is left out."""
    opened = [row for row in rows if row["load"] is not None]
    batches = [row for row in rows if row["load"] is None]
    loaded = [row for row in opened if row["load"] >= 0.9]
    swamped = [row for row in opened if row["mixed"] and row["load"] >= 1.1]
    mean = statistics.geometric_mean
    claims: list[tuple[str, Any, list[float], float]] = [
        ("static caps, worst open loop", min, [_gain(row, "static") for row in opened], 1 / 1.05),
        ("static caps, worst batch", min, [_gain(row, "static") for row in batches], 1 / 1.1),
        ("static caps, geometric mean from 90% load", mean, [_gain(row, "static") for row in loaded], 1.2),
        ("per-core, worst", min, [_gain(row, "per-core") for row in rows], 1 / 1.05),
        ("per-core, worst mix at 110% load", min, [_gain(row, "per-core") for row in swamped], 1.25),
        ("the best throughput, worst", min, [_throughput(row) for row in rows], 0.97),
    ]
    return [
        {"against": claim, "ratio": join(ratios), "least": least, "met": join(ratios) >= least}
        for claim, join, ratios, least in claims
        if ratios
    ]


def render(report: dict[str, Any]) -> str:
    rows = report["scenarios"]
    latency = (
        [
            row["name"],
            row["static"]["policy"],
            figure(row["auto"]["mean_s"]),
            *(f"{_gain(row, rival):.2f}x" for rival in _SHOWN[1:]),
            f"{_throughput(row):.3f}",
        ]
        for row in rows
    )
    tails = (
        [row["name"], name, *(figure(row[policy]["p99_s"][name]) for policy in _SHOWN)]
        for row in rows
        for name in row["auto"]["p99_s"]
    )
    verdicts = (
        [goal["against"], f"{goal['ratio']:.3f}", f"{goal['least']:.3f}", "met" if goal["met"] else "MISSED"]
        for goal in report["targets"]
    )
    unfinished = sum(row[policy]["unfinished"] for row in rows for policy in _SHOWN)
    return "\n\n".join(
        [
            f"Simulated, means over {len(report['seeds'])} seeds; {unfinished} requests did not complete.\n"
            "A ratio is that policy's mean latency over auto's. The oracle is auto with the true costs.",
            table(("scenario", "best static", "auto, s", *_SHOWN[1:], "throughput"), latency, labels=2),
            "P99 in seconds\n" + table(("scenario", "class", *_SHOWN), tails, labels=2),
            table(("auto against", "ratio", "at least", ""), verdicts),
        ]
    )

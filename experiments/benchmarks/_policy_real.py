"""`auto` against `per-core` with real tools and the emulated GPU, and `per-core` against plain Ray."""

import argparse
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from agentsched.analysis.text_table import table
from agentsched.cli.flags import whole
from agentsched.core.policy import Policy
from agentsched.policies.auto import MECHANISMS, Auto
from agentsched.policies.per_core import PerCore
from agentsched.scenario.arrivals import Load

from . import _commands as commands
from ._commands import Run
from ._rig import MOST_NEIGHBOURS, PLAIN_RAY, Rig

_LEAST_GAIN = {"rag": 2.0, "mix": 1.25}
_MOST_FROM_PLAIN_RAY = 0.1
_MIX = "chemcrow:0.5,toolformer:0.5"
_OVERLOAD = 1.5
_RIVALS: dict[str, Policy | None] = {"per-core": PerCore(), "auto": Auto(), PLAIN_RAY: None}
_ABLATIONS = {f"without-{mechanism}": Auto(without=[mechanism]) for mechanism in MECHANISMS}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("real tools")
    group.add_argument("--cases", nargs="+", choices=tuple(_LEAST_GAIN), default=tuple(_LEAST_GAIN))
    group.add_argument("--rounds", type=whole(), default=3, help="interleaved rounds (default 3)")
    group.add_argument(
        "--ablation-rounds",
        type=whole(0),
        default=1,
        help="how many of them switch mechanisms off (default 1)",
    )
    group.add_argument("--cores", type=whole(), default=2, help="default 2")
    group.add_argument("--requests", type=whole(), default=64, help="of each case (default 64)")
    group.add_argument("--index-size", type=whole(), default=1_000_000, help="of rag (default 1000000)")
    group.add_argument("--conformers", type=whole(), default=4, help="of the mix; more suit a fast CPU")


def measure(folder: Path, args: argparse.Namespace) -> dict[str, Any]:
    """`args` has the options of `add_arguments`. Runs that `folder` already holds are not made again."""
    cases = {name: _case(name, folder, args) for name in args.cases}
    return {"basis": "emulated-llm", "rounds": args.rounds, "cores": args.cores, "cases": cases}


def _case(name: str, folder: Path, args: argparse.Namespace) -> dict[str, Any]:
    workload = (
        ["rag_haystack", "--index-size", args.index_size]
        if name == "rag"
        else [_MIX, "--conformers", args.conformers]
    )
    words = [*workload, "--requests", args.requests, "--llm", "emulated", "--cores", args.cores]
    rounds = []
    with Rig(folder, words) as rig:
        rate = None if name == "rag" else _overloading_rate(rig, args.cores)
        for number in range(args.rounds):
            turn = number % len(_RIVALS)
            order = [*list(_RIVALS)[turn:], *list(_RIVALS)[:turn]]
            if number < args.ablation_rounds:
                # Around auto, so that the machine drifts as little as can be between it and each of them.
                at, half = order.index("auto"), len(_ABLATIONS) // 2
                order[at : at + 1] = [*list(_ABLATIONS)[:half], "auto", *list(_ABLATIONS)[half:]]
            policies, load = _RIVALS | _ABLATIONS, Load(rate, seed=number)
            rounds.append({label: rig.run(f"{number}-{label}", policies[label], load) for label in order})
    rows = {label: _row(label, rounds) for label in (*_RIVALS, *_ABLATIONS) if label in rounds[0]}
    gain, gap = rows["auto"]["gain"]["mean"], rows[PLAIN_RAY]["gain"]["mean"] - 1
    return {
        "command": " ".join(map(str, [*words, *(["--rate", rate] if rate else [])])),
        "rows": rows,
        "repeated": sum(run["tries"] > 1 for runs in rounds for run in runs.values()),
        "neighbours": max(run["neighbours"] or 0.0 for runs in rounds for run in runs.values()),
        "gain": {"ratio": gain, "least": _LEAST_GAIN[name], "met": gain >= _LEAST_GAIN[name]},
        "plain_ray": {"gap": gap, "most": _MOST_FROM_PLAIN_RAY, "met": abs(gap) <= _MOST_FROM_PLAIN_RAY},
    }


def _overloading_rate(rig: Rig, cores: int) -> float:
    """From what the tools cost on this machine, in one batch of the same requests."""
    run = rig.run("pace", PerCore(), Load())
    cpu_s = sum(stage["cpu_s"] or 0.0 for stage in run["stages"] if stage["kind"] == "tool")
    return round(float(_OVERLOAD * cores * run["counts"]["offered"] / cpu_s), 3)


def _row(label: str, rounds: Sequence[dict[str, Run]]) -> dict[str, Any]:
    """Each ratio is taken within a round."""
    rounds = [runs for runs in rounds if label in runs]

    def total_s(run: Run) -> dict[str, float]:
        return commands.latency_s(run, None)

    gains = [commands.ratios(total_s(runs["per-core"]), total_s(runs[label])) for runs in rounds]
    return {
        "latency_s": commands.medians(total_s(runs[label]) for runs in rounds),
        "gain": commands.medians(gains),
        "mean_gains": [gain["mean"] for gain in gains],
        "over_auto": statistics.median(
            total_s(runs[label])["mean"] / total_s(runs["auto"])["mean"] for runs in rounds
        ),
        "p99_s": {
            name: statistics.median(
                runs[label]["classes"][name]["latency_s"]["total"]["p99"] for runs in rounds
            )
            for name in rounds[0][label]["classes"]
        },
        "other_outputs": sum(
            ours != theirs
            for runs in rounds
            for ours, theirs in zip(runs[label]["outputs"], runs["per-core"]["outputs"], strict=True)
        ),
    }


def render(report: dict[str, Any]) -> str:
    title = (
        f"Real tools, emulated GPU, {report['cores']} cores, "
        f"median of {report['rounds']} interleaved rounds.\n"
        "Each triple is mean / P50 / P90. A gain is per-core's latency over the row's, in the same round."
    )
    return "\n\n".join([title, *map(_render_case, report["cases"].values())])


def _render_case(case: dict[str, Any]) -> str:
    rows, gain, plain = case["rows"], case["gain"], case["plain_ray"]
    tails = (f"P99 {name}" for name in rows["auto"]["p99_s"])
    header = ("policy", "seconds", "gain", "in the mean, by round", "mean over auto's", *tails)
    cells = (
        [
            label.replace("without-", "auto without "),
            commands.triple(row["latency_s"], "{:.2f}"),
            commands.triple(row["gain"], "{:.2f}x"),
            " ".join(f"{ratio:.2f}" for ratio in row["mean_gains"]),
            f"{row['over_auto']:.2f}x",
            *(f"{p99_s:.2f}" for p99_s in row["p99_s"].values()),
        ]
        for label, row in rows.items()
    )
    verdict = {True: "met", False: "MISSED"}
    return "\n".join(
        [
            case["command"],
            table(header, cells),
            f"auto's gain in the mean is {gain['ratio']:.2f}x, of at least {gain['least']:g}x: "
            f"{verdict[gain['met']]}.",
            f"per-core's mean is {plain['gap']:+.1%} from plain Ray's, of at most {plain['most']:.0%}: "
            f"{verdict[plain['met']]}.",
            f"{sum(row['other_outputs'] for row in rows.values())} outputs differ from per-core's.",
            f"Other programs took at most {case['neighbours']:.0%} of the cores in these runs. "
            f"{case['repeated']} were made again because they had taken over {MOST_NEIGHBOURS:.0%}.",
        ]
    )

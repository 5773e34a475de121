"""Simulated energy against P90 latency under the DVFS modes, with the power model's assumptions."""

import argparse
import dataclasses
import statistics
from collections.abc import Sequence
from typing import Any

import agentsched as ags
from agentsched import policies
from agentsched.analysis.comparison import figure
from agentsched.analysis.energy_table import joules
from agentsched.analysis.text_table import table
from agentsched.cli import flags
from agentsched.features.power.governors import clocks_from
from agentsched.features.power.power_model import PowerModel

CORES = 32
CASES = {
    "compute-bound, 2% load": ("web_langchain", 0.02 * CORES / 1.42),
    "compute-bound, 40% load": ("chemcrow", 0.4 * CORES / 28.8),
    "compute-bound, 75% load": ("chemcrow", 0.75 * CORES / 28.8),
    "memory-bound, 40% load": ("rag_haystack", 0.4 / 0.042 / 6.9),
    "LLM only": ("chat", 2.0),
}
"""A preset and its arrivals a second. A load is a share of the cores, or of the memory bandwidth."""
TARGETS = (1.1, 1.25, 1.5, 2.0, 3.0)
"""Those of `slack`, against the P90 with DVFS off."""
REQUESTS, SEEDS = 1000, 3


@dataclasses.dataclass
class _Fixed:
    """The reference for `slack`: one clock for all work, as someone who had tried each might choose."""

    clock: float

    def choose(self, activity: ags.Activity) -> float:
        return self.clock if activity.threads else 0.0


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--requests", type=flags.whole(), default=REQUESTS, help=f"a run ({REQUESTS})")
    parser.add_argument("--seeds", type=flags.whole(), default=SEEDS, help=f"runs for each point ({SEEDS})")
    parser.add_argument("--policy", default=policies.DEFAULT, help=f"({policies.DEFAULT})")
    parser.add_argument("--plot", metavar="FILE", help="also draw the curves, as PNG, SVG or PDF")


def measure(args: argparse.Namespace | None = None) -> dict[str, Any]:
    """With no `args`, as the command does by default."""
    if args is None:
        add_arguments(parser := argparse.ArgumentParser())
        args = parser.parse_args([])
    report = {
        "basis": "simulated",
        "cores": CORES,
        "policy": args.policy,
        "requests": args.requests,
        "seeds": args.seeds,
        "power": dataclasses.asdict(PowerModel()),
        "cases": [_case(args, name, *case) for name, case in CASES.items()],
    }
    if args.plot:
        _draw(report, args.plot)
    return report


def _case(args: argparse.Namespace, name: str, preset: str, rate: float) -> dict[str, Any]:
    common = {"policy": args.policy, "cores": CORES, "rate": rate, "requests": args.requests}

    def runs(dvfs: object, targets_s: Sequence[float | None] = (None,) * args.seeds) -> list[Any]:
        return [
            ags.simulate(preset, **common, seed=seed, dvfs=dvfs, dvfs_target_s=target_s).summary
            for seed, target_s in enumerate(targets_s)
        ]

    off = runs("off")
    points = [_point("off", off), _point("phase", runs("phase"))]
    for target in TARGETS:
        found = runs("slack", [target * _p90_s(run) for run in off])
        kept = sum(_p90_s(run) <= run["dvfs"]["target_s"] for run in found)
        points.append(_point("slack", found) | {"target": target, "seeds_in_time": kept})
    clocks = clocks_from(PowerModel().min_clock)
    fixed = [_point("fixed", runs(_Fixed(clock))) | {"clock": clock} for clock in clocks]
    return {"name": name, "preset": preset, "rate": rate, "points": points, "fixed": fixed}


def _p90_s(run: dict[str, Any]) -> float:
    return float(run["latency_s"]["total"]["p90"])


def _point(mode: str, runs: Sequence[dict[str, Any]]) -> dict[str, Any]:
    return {
        "dvfs": mode,
        "p90_s": statistics.fmean(map(_p90_s, runs)),
        "cpu_j": statistics.fmean(run["energy"]["per_request_j"]["cpu"] for run in runs),
        "gpu_j": statistics.fmean(run["energy"]["per_request_j"]["gpu"] for run in runs),
        "mean_clock": statistics.fmean(run["dvfs"]["mean_clock"] if run["dvfs"] else 1.0 for run in runs),
    }


def render(report: dict[str, Any]) -> str:
    header = ("dvfs", "P90 s", "against off", "in time", "clock", "CPU J", "GPU J", "CPU saved", "all saved")
    sections = [
        f"Joules a request against P90 latency (simulated, with modelled energy: {report['policy']}, "
        f"{report['cores']} cores, one GPU, {report['requests']:,} requests, mean of {report['seeds']} seeds)"
    ]
    for case in report["cases"]:
        rows = [_row(point, case, report["seeds"]) for point in case["points"]]
        title = f"{case['name']} ({case['preset']}, {case['rate']:.2f} a second)"
        sections.append(f"{title}\n{table((*header, 'best fixed'), rows)}")
    settings = ", ".join(f"{name} {value:.3g}" for name, value in report["power"].items())
    sections.append(
        "best fixed: the CPU energy saved by the best single clock that keeps the target, in hindsight.\n"
        "Assumed: a busy core's power goes with clock x voltage^2, and voltage falls in a straight line to "
        "min_voltage at min_clock. Waiting for memory takes no longer at a lower clock. All cores share one "
        f"clock, a change is free, and the GPU is not slowed.\n{settings}"
    )
    return "\n\n".join(sections)


def _row(point: dict[str, Any], case: dict[str, Any], seeds: int) -> list[str]:
    off, target = case["points"][0], point.get("target")
    in_time_j = [other["cpu_j"] for other in case["fixed"] if other["p90_s"] <= (target or 0) * off["p90_s"]]
    return [
        f"slack {target:g}x" if target else point["dvfs"],
        figure(point["p90_s"]),
        f"{point['p90_s'] / off['p90_s']:.2f}x",
        f"{point['seeds_in_time']}/{seeds}" if target else "-",
        f"{point['mean_clock']:.0%}",
        joules(point["cpu_j"]),
        joules(point["gpu_j"]),
        f"{1 - point['cpu_j'] / off['cpu_j']:.1%}",
        f"{1 - (point['cpu_j'] + point['gpu_j']) / (off['cpu_j'] + off['gpu_j']):.1%}",
        f"{1 - min(in_time_j) / off['cpu_j']:.1%}" if in_time_j else "-",
    ]


def _draw(report: dict[str, Any], path: str) -> None:
    from matplotlib.figure import Figure

    cases = report["cases"]
    picture = Figure(figsize=(3.2 * len(cases), 3.4), layout="constrained")
    picture.suptitle("CPU energy against P90 latency (simulated, with modelled energy)")
    for axes, case in zip(picture.subplots(1, len(cases), squeeze=False)[0], cases, strict=True):
        off = case["points"][0]
        shown = [p for p in (*case["fixed"], *case["points"]) if p["p90_s"] <= max(TARGETS) * off["p90_s"]]
        for mode, style in {"fixed": "k:", "slack": "C0o-", "phase": "C1s", "off": "C3x"}.items():
            points = [point for point in shown if point["dvfs"] == mode]
            axes.plot([p["p90_s"] for p in points], [p["cpu_j"] for p in points], style, label=mode)
        axes.set(title=case["name"], xlabel="P90 (s)", xlim=(0, None), ylim=(0, 1.1 * off["cpu_j"]))
    picture.axes[0].set_ylabel("CPU joules a request")
    picture.axes[0].legend()
    try:
        picture.savefig(path)
    except (OSError, ValueError) as error:
        raise ags.InputError(f"cannot write {path}: {error}") from None

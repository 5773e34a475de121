"""A plan as a picture: the latency of each candidate against its cost, or against the rate."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from agentsched.analysis.colors import policy_color
from agentsched.planning import plan_text
from agentsched.planning.plan_text import Row

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_MARKERS = "os^Dv<>p"
_HIGHEST = 3.0
"""A candidate that is further above the target is drawn at the top edge."""


def draw(summary: Row) -> "Figure":
    from matplotlib.figure import Figure
    from matplotlib.lines import Line2D

    question, best = summary["question"], summary["best"]
    targets_s, across = question["p90_s"], "rate" if question["seeks"] == "rate" else "cost"
    # Several targets share an axis only as ratios.
    unit = next(iter(targets_s.values())) if len(targets_s) == 1 else 1.0
    rows = [row for row in summary["candidates"] if row["over_target"] is not None]
    rows = [row for row in rows if best is None or row[across] <= 3 * best[across]]
    # Each policy with its best caps at each point.
    ordered = sorted(rows, key=plan_text.standing, reverse=True)
    rows = list({(row["policy"], row["gpus"], row[across]): row for row in ordered}.values())
    floor = max((summary["unloaded_p90_s"][name] or 0.0) / target_s for name, target_s in targets_s.items())
    ratios = [row["over_target"] for row in rows]
    top = 1.08 * max(1.1, floor, min(max(ratios, default=0), _HIGHEST * max(1, min(ratios, default=0))))

    figure = Figure(figsize=(9, 5), layout="constrained")
    axes = figure.subplots()
    counts = sorted({row["gpus"] for row in rows})
    markers = {gpus: _MARKERS[index % len(_MARKERS)] for index, gpus in enumerate(counts)}
    names = list(dict.fromkeys(row["policy"] for row in sorted(rows, key=lambda row: row["policy"])))
    for name in names:
        for gpus, marker in markers.items():
            series = [row for row in rows if (row["policy"], row["gpus"]) == (name, gpus)]
            _draw_series(axes, series, across, unit, top, policy_color(name), marker)

    def key(label: str, **style: Any) -> Line2D:
        return Line2D([], [], label=label, **{"color": "0.3", "linestyle": "", **style})

    keys = [key(name, color=policy_color(name), linestyle="-", linewidth=3) for name in names]
    keys += [key(f"{n} GPU" + "s" * (n > 1), marker=markers[n]) for n in counts if len(counts) > 1]
    if any(row["verdict"] == "overloaded" for row in rows):
        keys.append(key("overloaded", marker="o", markerfacecolor="white"))
    if any(ratio > top for ratio in ratios):
        keys.append(key("off the scale", marker=r"$\uparrow$"))
    keys.append(axes.axhline(unit, color="black", linestyle="--", linewidth=1, label="target"))
    keys.append(axes.axhline(floor * unit, color="0.5", linestyle=":", linewidth=1, label="unloaded"))
    if best:
        ring: dict[str, Any] = {"markersize": 15, "markerfacecolor": "none", "color": "black"}
        keys += axes.plot(best[across], best["over_target"] * unit, "o", label="chosen", **ring)
    if best and across == "cost":
        _label_sizes(axes, [row for row in rows if row["policy"] == best["policy"]], best, unit, top)
    figure.legend(handles=keys, loc="outside right center", frameon=False)

    axes.set_ylim(0, top * unit)
    name = next(iter(targets_s))
    whose = "" if name == "*" else f" of {plan_text.class_label(name)}"
    label = f"P90 latency{whose} (s)" if len(targets_s) == 1 else "P90 latency / target, of the worst class"
    axes.set_ylabel(label, parse_math=False)
    axes.set_xlabel("requests a second" if across == "rate" else _cost_label(question))
    if not rows:
        axes.set_xticks([])
    axes.set_title(
        f"{plan_text.headline(summary)}\nsimulated for {plan_text.load(question)}", parse_math=False
    )
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    return figure


def _draw_series(
    axes: "Axes", rows: Sequence[Row], across: str, unit: float, top: float, color: str, marker: str
) -> None:
    """One policy on one count of GPUs."""
    chosen = {row[across]: row for row in rows}
    places = sorted(chosen)
    axes.plot(places, [chosen[x]["over_target"] * unit for x in places], color=color, linewidth=1.2)
    for x, row in chosen.items():
        if row["over_target"] > top:
            axes.plot(x, 0.98 * top * unit, marker=r"$\uparrow$", color=color, markersize=9)
        else:
            face = "white" if row["verdict"] == "overloaded" else color
            axes.plot(x, row["over_target"] * unit, marker=marker, color=color, markerfacecolor=face)


def _label_sizes(axes: "Axes", rows: Sequence[Row], best: Row, unit: float, top: float) -> None:
    """Label as many points as fit, starting with those nearest to the chosen one."""
    left, right = axes.get_xlim()
    placed: list[Row] = []
    for row in sorted(rows, key=lambda row: abs(row["cost"] - best["cost"])):
        crowded = any(
            abs(row["cost"] - other["cost"]) < (right - left) / 11
            and abs(row["over_target"] - other["over_target"]) < top / 20
            for other in placed
        )
        if row["over_target"] <= top and not crowded:
            placed.append(row)
            place, words = (row["cost"], row["over_target"] * unit), plan_text.hardware(row["cores"], 0)
            if plan_text.nodes_of(row) > 1:
                words = f"{row['nodes']} x {words}"
            axes.annotate(words, place, (0, -19), textcoords="offset points", ha="center", fontsize="small")


def _cost_label(question: Row) -> str:
    if not question["priced"]:
        return f"cost in cores (a GPU counts as {question['gpu_price']:g})" if question["gpu"] else "cores"
    gpu = f", {question['gpu_price']:g} a GPU" if question["gpu"] else ""
    return f"cost ({question['core_price']:g} a core{gpu})"

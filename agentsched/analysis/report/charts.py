"""The charts of a report, as inline SVG with text labels. A chart with no data is None."""

import functools
import io
import math
import re
import warnings
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec

import matplotlib.style
import numpy as np
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullFormatter, NullLocator

from agentsched.analysis import timeline
from agentsched.analysis.colors import ACTIVITIES, policy_color
from agentsched.analysis.comparison import figure as seconds
from agentsched.analysis.energy_table import joules
from agentsched.analysis.report import usage
from agentsched.analysis.report.conclusion import energy_each_j
from agentsched.analysis.report.folder import ReportedRun
from agentsched.analysis.text_table import printable

P = ParamSpec("P")

MOST_CLASSES = 5
MOST_TOOLS = 8
ROWS = 128
BINS = 240
_WIDTH = 10.5
_POINTS = 500
_PLAIN = FuncFormatter(lambda value, _: f"{value:,.10g}")
_STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "agentsched",
    "text.parse_math": False,
    "font.size": 9,
    "axes.titlesize": 9.5,
    "axes.titlelocation": "left",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#777777",
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "grid.color": "#E8E8E8",
    "legend.frameon": False,
    "figure.constrained_layout.use": True,
}


def _svg(draw: Callable[P, Figure | None]) -> Callable[P, Markup | None]:
    @functools.wraps(draw)
    def drawn(*args: P.args, **kwargs: P.kwargs) -> Markup | None:
        with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing")  # The browser's fonts draw the text.
            if (figure := draw(*args, **kwargs)) is None:
                return None
            metadata = dict.fromkeys(("Creator", "Date", "Format", "Type"))
            figure.savefig(text := io.StringIO(), format="svg", metadata=metadata, dpi=144)
        svg = text.getvalue()
        # Matplotlib has escaped the labels. Its groups have the same ids in every chart.
        return Markup(re.sub(r'<g id="\w+"', "<g", svg[svg.index("<svg") :]))

    return drawn


def _label(name: str, width: int = 28) -> str:
    return printable(name, width)


def _name(case: ReportedRun) -> str:
    return _label(case.name, 16) + " (interrupted)" * case.interrupted


def _legend(figure: Figure, handles: Sequence[Any], columns: int = 6) -> None:
    labels = [handle.get_label() for handle in handles]
    figure.legend(handles, labels, loc="outside upper center", ncols=min(columns, len(handles)))


def _panels(count: int, height: float, columns: int = 3, **options: Any) -> tuple[Figure, list[Axes]]:
    columns = 2 if count == 4 else min(columns, count)
    rows = math.ceil(count / columns)
    figure = Figure(figsize=(_WIDTH, 0.4 + rows * height))
    panels = list(figure.subplots(rows, columns, squeeze=False, **options).ravel())
    for spare in panels[count:]:
        spare.remove()
    return figure, panels[:count]


def _groups(classes: Sequence[str]) -> dict[str | None, str]:
    return {None: "all requests", **{name: f"class {_label(name)}" for name in classes[:MOST_CLASSES]}}


@_svg
def distributions(cases: Sequence[ReportedRun], classes: Sequence[str]) -> Figure | None:
    if not any(case.recording.slowest() for case in cases):
        return None
    groups = _groups(classes)
    figure, panels = _panels(len(groups), 3.1)
    styles: list[dict[str, Any]] = [
        {"color": policy_color(case.name), "linestyle": ":" if case.interrupted else "-"} for case in cases
    ]
    for axes, (name, title) in zip(panels, groups.items(), strict=True):
        low_s, high_s = math.inf, 0.0
        for index, (case, style) in enumerate(zip(cases, styles, strict=True)):
            if not (count := len(latencies_s := case.recording.latencies_s(name))):
                continue
            ranks = np.unique(np.linspace(0, count - 1, _POINTS).round().astype(int))
            # Policies often coincide, so an earlier one is drawn wider and still shows.
            width = 1.4 + 1.6 * (len(cases) - 1 - index) / len(cases)
            shares = [0, *(100 * (ranks + 1) / count)]
            axes.step(latencies_s[[0, *ranks]], shares, where="post", linewidth=width, **style)
            low_s, high_s = min(low_s, latencies_s[0]), max(high_s, latencies_s[-1])
        logarithmic = bool(0 < 50 * low_s < high_s)
        if logarithmic:
            axes.set_xscale("log")
            axes.xaxis.set_major_locator(LogLocator(subs=(1, 3) if high_s < 1000 * low_s else (1,)))
            axes.xaxis.set_minor_formatter(NullFormatter())
        else:
            axes.set_xlim(left=0)
        axes.xaxis.set_major_formatter(_PLAIN)
        axes.set(
            title=title, xlabel=f"latency (s{', log scale' * logarithmic})", ylabel="completed within it"
        )
        axes.set_yticks([0, 25, 50, 75, 90, 100], [f"{share}%" for share in (0, 25, 50, 75, 90, 100)])
        axes.set_ylim(0, 102)
        axes.grid()
    _legend(figure, [Line2D([], [], lw=2.5, label=_name(c), **s) for c, s in zip(cases, styles, strict=True)])
    return figure


def _policy_rows(axes: Axes, cases: Sequence[ReportedRun]) -> None:
    axes.set_yticks(range(len(cases)), [_name(case) for case in cases])
    axes.set_ylim(len(cases) - 0.4, -0.6)
    axes.tick_params(axis="y", length=0)
    axes.xaxis.set_major_formatter(_PLAIN)
    axes.grid(axis="x")


def _stack(axes: Axes, row: int, parts: Sequence[tuple[float, str, float]], total: str) -> None:
    """Each part is a length, a colour and an opacity."""
    left = 0.0
    for length, color, alpha in parts:
        axes.barh(row, length, 0.7, left, color=color, alpha=alpha).patches[0].sticky_edges.x[:] = [0]
        left += length
    axes.annotate(total, (left, row), (4, 0), textcoords="offset points", va="center")
    axes.set_xmargin(0.16)


@_svg
def time_spent(cases: Sequence[ReportedRun], classes: Sequence[str]) -> Figure | None:
    if not any(case.recording.slowest() for case in cases):
        return None
    groups, seen = _groups(classes), set[str]()
    figure, panels = _panels(len(groups), 0.85 + 0.32 * len(cases))
    figure.set_figheight(figure.get_figheight() + 0.2)
    for axes, (name, title) in zip(panels, groups.items(), strict=True):
        for row, case in enumerate(cases):
            if spent_s := usage.time_spent_s(case.recording, name):
                total_s = sum(spent_s.values())
                parts = {activity: part_s for activity, part_s in spent_s.items() if part_s > 1e-3 * total_s}
                _stack(axes, row, [(parts[key], ACTIVITIES[key], 1) for key in parts], seconds(total_s))
                seen.update(parts)
        _policy_rows(axes, cases)
        axes.set(title=title, xlabel="seconds of the mean request")
    if seen:
        _legend(
            figure, [Patch(color=color, label=key) for key, color in ACTIVITIES.items() if key in seen], 5
        )
    return figure


@_svg
def timelines(cases: Sequence[ReportedRun], cores: float | None, llm: str) -> Figure | None:
    """A row for each policy, all on the same scales. `llm` names the device that the LLM ran on."""
    extents_s = {case.name: extent_s for case in cases if (extent_s := usage.extent_s(case.recording))}
    if not (cases := [case for case in cases if case.name in extents_s]):
        return None
    first_s, last_s = min(s for s, _ in extents_s.values()), max(s for _, s in extents_s.values())
    edges_s = np.linspace(first_s, max(last_s, first_s * (1 + 1e-6) + 1e-3), BINS + 1)
    levels = [usage.levels(case.recording, edges_s) for case in cases]
    columns = {
        "Requests": ["requests in service", "requests waiting"],
        "CPU: cores busy": ["cores busy"],
        "CPU: tool calls": ["tool calls running", "tool calls queued"],
        f"{llm}: LLM calls": ["LLM calls running", "LLM calls queued"],
    }
    columns = {
        title: keys
        for title, keys in columns.items()
        if any(each[key].any() for each in levels for key in keys)
    }
    if not columns:
        return None
    figure = Figure(figsize=(_WIDTH, 1 + 1.3 * len(cases)))
    grid = figure.subplots(len(cases), len(columns), sharex=True, sharey="col", squeeze=False)
    for case, level, row in zip(cases, levels, grid, strict=True):
        color = policy_color(case.name)
        for axes, keys in zip(row, columns.values(), strict=True):
            for depth in range(len(keys), 0, -1):
                height = sum(level[key] for key in keys[:depth])
                axes.stairs(height, edges_s, fill=True, color=color, alpha=1 if depth == 1 else 0.28, lw=0)
            if keys == ["cores busy"] and (nodes := case.summary["nodes"]):
                present = usage.cores_present(nodes, edges_s)
                axes.stairs(present, edges_s, baseline=None, color="#222222", linestyle="--", linewidth=0.9)
            elif keys == ["cores busy"] and cores:
                axes.axhline(cores, color="#222222", linestyle="--", linewidth=0.9)
            axes.grid(axis="y")
        row[0].set_ylabel(_name(case).replace(" (", "\n("), fontweight="bold")
    for top, bottom, title in zip(grid[0], grid[-1], columns, strict=True):
        top.set(title=title, xlim=(edges_s[0], edges_s[-1]), ylim=(0, None))
        top.yaxis.set_major_locator(MaxNLocator(4, steps=[1, 2, 5, 10]))
        top.yaxis.set_major_formatter(_PLAIN)
        bottom.xaxis.set_major_locator(MaxNLocator(4, steps=[1, 2, 5, 10]))
        bottom.xaxis.set_major_formatter(_PLAIN)
        bottom.set_xlabel("time (s)")
    handles: list[Any] = [
        Patch(color="#444444", label="under way"),
        Patch(color="#444444", alpha=0.28, linewidth=0, label="waiting or queued, on top"),
    ]
    if cores and "CPU: cores busy" in columns:
        on_nodes = any(case.summary["nodes"] for case in cases)
        label = "the cores of all nodes" if on_nodes else f"all {cores:,g} cores"
        handles.append(Line2D([], [], color="#222222", linestyle="--", lw=0.9, label=label))
    _legend(figure, handles)
    return figure


@_svg
def first_requests(cases: Sequence[ReportedRun]) -> Figure | None:
    if not (cases := [case for case in cases if case.recording.first_requests()]):
        return None
    figure, panels = _panels(len(cases), 3.2, sharex=True, sharey=True)
    for axes, case in zip(panels, cases, strict=True):
        timeline.draw_requests(axes, case.recording.first_requests()[:ROWS], case.recording.first_spans)
        for bars in axes.collections:
            bars.set_rasterized(len(bars.get_paths()) > 2 * ROWS)
        axes.set(title=_name(case), xlabel="time (s)", ylabel="request")
        axes.tick_params(labelbottom=True, labelleft=True)
    panels[0].invert_yaxis()
    timeline.add_legend(figure)
    return figure


@_svg
def choices(case: ReportedRun) -> Figure | None:
    """The limits that a learning policy set, with a panel for each tool and one for the LLM."""
    if not (history := case.summary["learned"]["limits"]):
        return None
    names = list(dict.fromkeys(name for entry in history for name in entry["tools"]))[:MOST_TOOLS]
    series: dict[str | None, list[Any]] = {
        name: [entry["tools"].get(name) for entry in history] for name in names
    }
    series[None] = [entry["llm"] for entry in history]
    if not (series := {name: limits for name, limits in series.items() if any(limits)}):
        return None
    times_s = [entry["at_s"] for entry in history]
    times_s.append(max(times_s[-1], (usage.extent_s(case.recording) or (0, 0))[1], 1e-3))
    edges_s, color = np.linspace(0, times_s[-1], BINS + 1), policy_color(case.name)
    figure, panels = _panels(len(series), 2.0)
    for axes, (name, limits) in zip(panels, series.items(), strict=True):
        calls, running = np.array([*limits, limits[-1]], float), usage.running(case.recording, edges_s, name)
        axes.stairs(running, edges_s, fill=True, color=color, alpha=0.28, linewidth=0)
        axes.step(times_s, calls, where="post", color=color, linewidth=1.8)
        most = max(1.0, float(np.nanmax(calls)), float(running.max()))
        # A tool that only waits is allowed thousands of calls.
        if logarithmic := most > 20 * max(1.0, float(running.max())):
            axes.set_yscale("symlog", linthresh=1)
            axes.yaxis.set_minor_locator(NullLocator())
        else:
            axes.yaxis.set_major_locator(MaxNLocator(4, integer=True, steps=[1, 2, 5, 10]))
        axes.set(title="LLM" if name is None else f"tool {_label(name)}", xlabel="time (s)")
        axes.set(ylabel="calls" + " (log scale)" * logarithmic, xlim=(0, times_s[-1]))
        axes.set_ylim(0, (2 if logarithmic else 1.15) * most)
        axes.xaxis.set_major_formatter(_PLAIN)
        axes.yaxis.set_major_formatter(_PLAIN)
        axes.grid()
    allowed = Line2D([], [], color=color, linewidth=1.8, label="allowed at once")
    _legend(figure, [allowed, Patch(color=color, alpha=0.28, linewidth=0, label="running")])
    return figure


@_svg
def energy(cases: Sequence[ReportedRun]) -> Figure | None:
    if not (cases := [case for case in cases if energy_each_j(case.summary)]):
        return None
    parts = [case.summary["energy"] for case in cases]
    devices = [device for device in ("cpu", "gpu") if any(part["per_request_j"][device] for part in parts)]
    figure, panels = _panels(len(devices), 0.85 + 0.32 * len(cases))
    for axes, device in zip(panels, devices, strict=True):
        for row, (case, part) in enumerate(zip(cases, parts, strict=True)):
            if (each_j := part["per_request_j"][device]) and (total_j := case.summary["energy_j"][device]):
                above_j, color = each_j * (part["dynamic_j"][device] or 0) / total_j, policy_color(case.name)
                _stack(axes, row, [(above_j, color, 1), (each_j - above_j, color, 0.28)], joules(each_j))
        bases = " or ".join(sorted({part["basis"][device] for part in parts} - {None}))
        _policy_rows(axes, cases)
        axes.set(title=f"{device.upper()} ({_label(bases)})", xlabel="joules a request")
    shades = {"above idle": 1.0, "idle": 0.28}
    _legend(figure, [Patch(color="#444444", alpha=alpha, lw=0, label=key) for key, alpha in shades.items()])
    return figure

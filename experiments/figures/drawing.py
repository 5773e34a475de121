"""A plate as a picture."""

import math
import textwrap
from collections.abc import Sequence
from typing import Any

from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, LogLocator, NullLocator

from agentsched.analysis.colors import PUBLISHED

from .plates import Panel, Plate, Series

_PANEL_INCHES = 3.9, 2.9
_DIAMOND: dict[str, Any] = {"marker": "D", "markersize": 6, "color": PUBLISHED, "markeredgecolor": "white"}


def draw(plate: Plate) -> Figure:
    columns = max(map(len, plate.rows))
    width = max(9.5, _PANEL_INCHES[0] * columns)
    figure = Figure(figsize=(width, _PANEL_INCHES[1] * len(plate.rows) + 1.2), layout="constrained")
    grid = figure.add_gridspec(len(plate.rows), columns)
    legend: dict[str, Any] = {}
    for number, row in enumerate(plate.rows):
        for column, panel in enumerate(row):
            axes = figure.add_subplot(grid[number, column])
            _draw_panel(axes, panel)
            for handle, label in zip(*axes.get_legend_handles_labels(), strict=True):
                legend.setdefault(label, handle)
    points = (point for row in plate.rows for panel in row for each in panel.series for point in each.points)
    if any(point.published is not None for point in points):
        legend["published"] = Line2D([], [], linestyle="", **_DIAMOND)
    caption = textwrap.wrap(plate.caption, int(width * 13))
    figure.suptitle("\n".join([f"{plate.title} ({plate.basis})", *caption]), fontsize=10, parse_math=False)
    figure.legend(
        legend.values(),
        legend.keys(),
        loc="outside lower center",
        ncols=math.ceil(len(legend) / math.ceil(len(legend) / (width / 1.7))),
        frameon=False,
        handlelength=2.8,
        fontsize=9,
    )
    return figure


def _draw_panel(axes: Axes, panel: Panel) -> None:
    names = list(dict.fromkeys(p.x for each in panel.series for p in each.points if isinstance(p.x, str)))
    bars = [series for series in panel.series if series.shape == "bar"]
    heights = dict.fromkeys(names, 0.0)
    for order, series in enumerate(panel.series):
        # Policies often tie, so each series is thinner than the one that it may cover.
        bulk = 1.6 - 0.85 * order / max(3, len(panel.series) - 1)
        if series.shape in ("span", "rule"):
            _draw_in_time(axes, series)
            continue
        width = 0.8 / len(bars) if series.shape == "bar" else 0.6
        shift = width * (bars.index(series) - (len(bars) - 1) / 2) if series.shape == "bar" else 0
        xs = [names.index(p.x) + shift if isinstance(p.x, str) else p.x for p in series.points]
        ys = [math.nan if point.y is None else point.y for point in series.points]
        floors = [0.0] * len(xs)
        style: dict[str, Any] = {
            "color": series.color,
            "label": series.label if series.legend is None else series.legend,
        }
        if series.shape == "stack":
            floors = [heights[str(point.x)] for point in series.points]
            heights |= {str(p.x): floor + y for p, floor, y in zip(series.points, floors, ys, strict=True)}
            axes.bar(xs, ys, width, floors, **style)
        elif series.shape == "bar":
            # A gain rises or hangs from the level of no effect.
            base = panel.level if isinstance(panel.level, float) else 0.0
            axes.bar(xs, [y - base for y in ys], width, base, **style)
        elif series.shape == "steps":
            axes.step(xs, ys, where="post", linewidth=1.6 * bulk, **style)
        else:
            dashes = "" if series.shape == "dots" else series.dashes
            size = {"s": 9 * bulk, ".": 4, "o": 6 if series.shape == "dots" else 3.5 * bulk}[series.marker]
            axes.plot(
                xs, ys, linestyle=dashes, marker=series.marker, markersize=size, linewidth=1.3 * bulk, **style
            )
        _draw_marks(axes, series, xs, floors)
    _dress(axes, panel, names)


def _draw_marks(axes: Axes, series: Series, xs: Sequence[float], floors: Sequence[float]) -> None:
    for point, x, floor in zip(series.points, xs, floors, strict=True):
        if point.low is not None and point.high is not None:
            color = series.color if series.shape == "dots" else "#555555"
            axes.plot([x, x], [point.low, point.high], color=color, linewidth=0.8, marker="_", markersize=4)
        if point.span:
            axes.plot([x, x], [floor + end for end in point.span], color=PUBLISHED, marker="_", zorder=4)
        if point.published is not None:
            axes.plot([x], [floor + point.published], zorder=5, **_DIAMOND)


def _draw_in_time(axes: Axes, series: Series) -> None:
    points = series.points
    if series.shape == "span":
        rows, starts, ends = zip(*((point.x, point.low, point.high) for point in points), strict=True)
        axes.hlines(rows, starts, ends, color=series.color, label=series.label, linewidth=1.3)
        axes.yaxis.set_inverted(True)
        return
    for point in points:
        axes.axvline(point.y or 0, color=series.color, linewidth=2, label=series.label)
        if point.published is not None:
            axes.axvline(point.published, color=PUBLISHED, linewidth=0.8, linestyle=":")
            axes.plot([point.published], [0], zorder=5, **_DIAMOND)


def _dress(axes: Axes, panel: Panel, names: Sequence[str]) -> None:
    plain = FuncFormatter(lambda value, _: f"{value:,.10g}")
    if "y" in panel.log:
        axes.set_yscale("log")
        axes.use_sticky_edges = False
        axes.autoscale_view()
        _tick_ratios(axes.yaxis)
    elif panel.level is not None:
        axes.use_sticky_edges = False
    elif panel.from_zero:
        axes.set_ylim(bottom=0)
    elif not axes.yaxis_inverted():
        # A scale of a few percent would make a tie look like a trade-off.
        low, high = axes.get_ylim()
        axes.set_ylim(min(low, 0.45 * (low + high)), max(high, 0.55 * (low + high)))
    if "x" in panel.log:
        axes.set_xscale("log", base=2)
        axes.xaxis.set_major_formatter(plain)
    axes.yaxis.set_major_formatter(plain)
    if panel.level == "diagonal":
        _tick_ratios(axes.xaxis)
        axes.axline((1, 1), (2, 2), color="#999999", linewidth=0.8, zorder=0)
    elif panel.level is not None:
        axes.axhline(panel.level, color="#555555", linewidth=0.8)
    if panel.x_most is not None:
        axes.set_xlim(0, panel.x_most * 1.03)
    if shown := [name for name in names if name]:
        axes.set_xticks(range(len(shown)), [name.replace(", ", "\n") for name in shown])
    axes.set_title(panel.title, fontsize=9.5, parse_math=False)
    axes.set_xlabel(panel.x_label, fontsize=9)
    axes.set_ylabel(panel.y_label, fontsize=9)
    axes.tick_params(labelsize=8)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis="y", color="#ebebeb")
    axes.set_axisbelow(True)


def _tick_ratios(axis: Axis) -> None:
    low, high = axis.get_view_interval()
    steps = (1, 3) if high > 300 * low else (1, 2, 5) if high > 12 * low else (1, 1.5, 2, 3, 4, 6, 8)
    axis.set_major_locator(LogLocator(subs=steps, numticks=20))
    axis.set_minor_locator(NullLocator())

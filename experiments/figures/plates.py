"""A figure as data. Its picture and its CSV file are both made from this, so they cannot disagree."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

from agentsched.formats.export import write_csv

TOOL_COLOR, LLM_COLOR, OTHER_COLOR = "#8A6D1D", "#0072B2", "#D0D0D0"
HUES = ("#0072B2", "#8A6D1D", "#7B5EA7", "#44546A", "#A6B83A", "#B5485D")
"""For series that are not policies."""


class Point(NamedTuple):
    """`low` and `high` are our range, or the ends of a span. `span` is a range that the paper gives."""

    x: float | str
    y: float | None
    published: float | None = None
    low: float | None = None
    high: float | None = None
    span: tuple[float, float] | None = None


@dataclass(frozen=True)
class Series:
    """A "span" runs from `low` to `high` in row `x`, and a "rule" is a vertical line at `y`."""

    label: str
    color: str
    points: Sequence[Point]
    shape: Literal["line", "steps", "dots", "bar", "stack", "span", "rule"] = "line"
    dashes: str = "-"
    marker: str = "o"
    legend: str | None = None
    """Its name in the legend, if that is not its label. Empty leaves it out."""


@dataclass(frozen=True)
class Panel:
    """`level` draws a line across, as at a gain of 1. `log` names the logarithmic axes."""

    title: str
    x_label: str
    y_label: str
    series: Sequence[Series]
    log: Literal["", "x", "y", "xy"] = ""
    level: float | Literal["diagonal"] | None = None
    from_zero: bool = True
    x_most: float | None = None


@dataclass(frozen=True)
class Plate:
    name: str
    title: str
    basis: str
    rows: Sequence[Sequence[Panel]]
    caption: str = ""


def write_plate(plate: Plate, folder: Path) -> None:
    from .drawing import draw

    header = ("panel", "series", "x_label", "y_label", "x", "ours", "published", "low", "high", "basis")
    rows = (
        (panel.title, series.label, panel.x_label, panel.y_label, *point[:5], plate.basis)
        for row in plate.rows
        for panel in row
        for series in panel.series
        for point in series.points
    )
    write_csv(folder / f"{plate.name}.csv", header, rows)
    figure = draw(plate)
    figure.savefig(folder / f"{plate.name}.png", dpi=110)
    figure.set_layout_engine("none")
    figure.savefig(folder / f"{plate.name}.pdf", metadata={"CreationDate": None})

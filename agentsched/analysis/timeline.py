"""A picture of what each request was doing, and how busy the CPU tools and the LLM were."""

from collections.abc import Sequence
from itertools import accumulate
from pathlib import Path
from typing import TYPE_CHECKING

from agentsched.analysis.colors import ACTIVITIES
from agentsched.formats import private
from agentsched.metrics.records import RequestRecord, Span
from agentsched.metrics.run_data import RunData

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_COLOURS = {
    "waiting for admission": ACTIVITIES["waiting for admission"],
    "tool queued": ACTIVITIES["tool queued"],
    "tool running": ACTIVITIES["tool computing"],
    **{label: ACTIVITIES[label] for label in ("LLM queued", "LLM prefill", "LLM decode")},
}
_ACTIVITY = {"tool": "tool running", "prefill": "LLM prefill", "decode": "LLM decode", "llm": "LLM decode"}
_MAX_ROWS = 300


def draw_timeline(results: Sequence[RunData], path: Path) -> None:
    """A column for each policy, all on one time scale."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(max(8.0, 4.2 * len(results)), 6), layout="constrained")
    grid = figure.subplots(2, len(results), sharex=True, sharey="row", squeeze=False, height_ratios=(3, 1.2))
    for result, rows, load in zip(results, grid[0], grid[1], strict=True):
        draw_requests(rows, result.requests, result.spans)
        _draw_load(load, result.spans)
        rows.set_title(f"{result.summary['policy']} ({result.summary['basis']})", parse_math=False)
        load.set_xlabel("seconds")
    grid[0][0].set_ylabel("request")
    grid[0][0].invert_yaxis()
    grid[1][0].set_ylabel("calls running")
    grid[1][0].set_xlim(left=0)
    grid[1][0].set_ylim(bottom=0)
    grid[1][-1].legend(fontsize="small")
    add_legend(figure)
    with open(path, "wb", opener=private.opener) as file:
        figure.savefig(file, format="png", dpi=120)


def add_legend(figure: "Figure") -> None:
    from matplotlib.patches import Patch

    patches = [Patch(color=colour, label=label) for label, colour in _COLOURS.items()]
    figure.legend(
        handles=patches, loc="outside upper center", ncols=len(patches), frameon=False, fontsize="small"
    )


def draw_requests(axes: "Axes", requests: Sequence[RequestRecord], spans: Sequence[Span]) -> None:
    from matplotlib.collections import PolyCollection

    stride = max(1, -(-len(requests) // _MAX_ROWS))
    shown = {request.id: request for request in requests[::stride]}
    bars: dict[str, list[list[tuple[float, float]]]] = {label: [] for label in _COLOURS}

    def bar(label: str, row: int, start_s: float, end_s: float) -> None:
        low, high = row - 0.4 * stride, row + 0.4 * stride
        if end_s > start_s:
            bars[label].append([(start_s, low), (end_s, low), (end_s, high), (start_s, high)])

    for id, request in shown.items():
        admitted_s = request.finished_s if request.admitted_s is None else request.admitted_s
        bar("waiting for admission", id, request.arrival_s, admitted_s)
    for span in spans:
        if span.request in shown:
            split_s = span.start_s if span.first_token_s is None else span.first_token_s
            bar(
                "tool queued" if span.kind == "tool" else "LLM queued",
                span.request,
                span.ready_s,
                span.start_s,
            )
            bar("LLM prefill", span.request, span.start_s, split_s)
            bar(_ACTIVITY[span.kind], span.request, split_s, span.end_s)
    for label, boxes in bars.items():
        axes.add_collection(PolyCollection(boxes, facecolors=_COLOURS[label], linewidths=0))
    axes.autoscale_view()
    axes.locator_params(axis="y", integer=True)


def _draw_load(axes: "Axes", spans: Sequence[Span]) -> None:
    for label, colour, tools in (("CPU tools", "tool running", True), ("LLM", "LLM decode", False)):
        changes: dict[float, int] = {0.0: 0}
        for span in spans:
            if (span.kind == "tool") == tools:
                changes[span.start_s] = changes.get(span.start_s, 0) + 1
                changes[span.end_s] = changes.get(span.end_s, 0) - 1
        times_s = sorted(changes)
        running = list(accumulate(changes[time_s] for time_s in times_s))
        axes.step(times_s, running, where="post", color=_COLOURS[colour], label=label, linewidth=1.2)
    axes.locator_params(axis="y", integer=True)

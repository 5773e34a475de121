"""Figs 2, 3, 11 and 12: what the agents cost with no policy. The model is fitted to these."""

from collections.abc import Iterable

from .baselines import Baselines
from .claims import CLAIMS, LLM_BATCHES, SYSTEMS, WORKLOADS
from .plates import HUES, LLM_COLOR, TOOL_COLOR, Panel, Plate, Point, Series

_BOTH = ("sys1", "sys2")
_SIZES = LLM_BATCHES[:8]
_SHORT = {
    "rag": "RAG",
    "web": "Web",
    "chem-heavy": "Chem, heavy",
    "chem-medium": "Chem, medium",
    "swe": "SWE",
    "toolformer": "Tool-, former",
}
_SYSTEM_COLORS = {"sys1": "#8C5A50", "sys2": "#DDBFA8"}
_FITTED = "The model is fitted to the published values."


def _against(x: float | str, ours: float, key: str, scale: float = 1) -> Point:
    if (claim := CLAIMS.get(key)) is None:
        return Point(x, scale * ours)
    span = claim.span and (scale * claim.span[0], scale * claim.span[1])
    return Point(x, scale * ours, scale * claim.published, span=span)


def _stacks(tools: Iterable[Point], rests: Iterable[Point]) -> list[Series]:
    return [
        Series("tool", TOOL_COLOR, list(tools), "stack"),
        Series("LLM call", LLM_COLOR, list(rests), "stack"),
    ]


def fig2(baselines: Baselines) -> Plate:
    shares, seconds = [], []
    for system in _BOTH:
        tool_shares, tools, rests = [], [], []
        for workload, label in _SHORT.items():
            tool_s, lone_s = baselines.tool_s(workload, system), baselines.lone_s(workload, system)
            share = _against(label, tool_s / lone_s, f"tool-share/{workload}/{system}", 100)
            if claim := CLAIMS.get(f"llm-share/{workload}/{system}"):
                share = share._replace(published=100 * (1 - claim.published))
            tool_shares.append(share)
            tools.append(_against(label, tool_s, f"tool-s/{workload}/{system}"))
            total = CLAIMS.get(f"lone-s/{workload}/{system}")
            rests.append(
                Point(label, lone_s - tool_s, total and total.published - (tools[-1].published or 0))
            )
        others = (Point(point.x, 100 - (point.y or 0)) for point in tool_shares)
        shares.append(
            Panel(f"{SYSTEMS[system]}: shares", "", "share of latency (%)", _stacks(tool_shares, others))
        )
        seconds.append(Panel(f"{SYSTEMS[system]}: latency", "", "seconds", _stacks(tools, rests)))
    return Plate("fig02", "Fig 2. Where one request's time goes", "simulated", [shares, seconds], _FITTED)


def fig3(baselines: Baselines) -> Plate:
    def by_system(keys: dict[str, str]) -> list[Series]:
        return [
            Series(
                SYSTEMS[system],
                _SYSTEM_COLORS[system],
                [
                    _against(x, baselines.value(f"{key}/{system}"), f"{key}/{system}")
                    for x, key in keys.items()
                ],
                "bar",
            )
            for system in _BOTH
        ]

    tokens = [
        Series(
            SYSTEMS[system],
            _SYSTEM_COLORS[system],
            [
                _against(n, baselines.tokens_a_second(system, n), f"tokens{n}/llm/{system}")
                for n in LLM_BATCHES
            ],
        )
        for system in _BOTH
    ]
    above = [Panel("The LLM alone", "batch size", "tokens a second", tokens, "x")]
    for system in _BOTH:
        lines = [
            Series(name, color, [Point(n, n / baselines.end_s(workload, system, n)) for n in _SIZES])
            for (workload, name), color in zip(WORKLOADS.items(), HUES, strict=True)
        ]
        above.append(Panel(f"Agents on {SYSTEMS[system]}", "batch size", "requests a second", lines, "xy"))

    lone_s = baselines.tool_s("rag", "sys1")
    searches = [
        _against(n, n * lone_s / baselines.tool_s("rag", "sys1", n), "knee/rag/sys1" if n == 64 else "")
        for n in _SIZES
    ]
    growths = {"LexRank": "growth/web", "bash": "growth/swe"}
    ratios = {f"{_SHORT[name]}, r({n})": f"r{n}/{name}" for name in ("web", "swe") for n in (64, 128)}
    below = [
        Panel(
            "Retrieval saturates, Sys 1",
            "batch size",
            "throughput over one search's (x)",
            [Series("RAG", HUES[0], searches)],
            "x",
        ),
        Panel("Tool time, BS 128 over BS 64", "", "ratio (x)", by_system(growths)),
        Panel("Gain ratio r(BS) = T(BS) / T(BS / 2)", "", "ratio (x)", by_system(ratios)),
    ]
    return Plate("fig03", "Fig 3. Throughput against batch size", "simulated", [above, below], _FITTED)


def fig11(baselines: Baselines) -> Plate:
    names = {"rag": "RAG", "web": "Web", "chem": "ChemCrow", "swe": "SWE", "toolformer": "Toolformer"}
    shares = [
        _against(label, baselines.value(f"energy/{name}/sys2"), f"energy/{name}/sys2", 100)
        for name, label in names.items()
    ]
    runs = {label: baselines.lone(name, "sys2").summary for name, label in _SHORT.items()}
    stacks = [
        Series(
            device.upper(),
            color,
            [
                Point(x, run["energy"]["dynamic_j"][device] / run["counts"]["offered"])
                for x, run in runs.items()
            ],
            "stack",
        )
        for device, color in (("cpu", TOOL_COLOR), ("gpu", LLM_COLOR))
    ]
    panels = [
        Panel(
            "The CPU's share", "", "share of dynamic energy (%)", [Series("CPU", TOOL_COLOR, shares, "bar")]
        ),
        Panel("One request, alone", "", "dynamic energy (joules)", stacks),
    ]
    caption = "One wattage is fitted to the five shares. The joules also rest on an assumed GPU wattage."
    return Plate("fig11", "Fig 11. Energy above idle on Sys 2", "simulated", [panels], caption)


def fig12(baselines: Baselines) -> Plate:
    def end_s(size: int, threads: bool) -> float:
        return baselines.end_s("web", "sys2", size, threads)

    ends = [
        Series(label, color, [Point(n, end_s(n, threads)) for n in _SIZES])
        for label, color, threads in (("processes", HUES[0], False), ("threads", HUES[1], True))
    ]
    ratios = [_against(n, end_s(n, True) / end_s(n, False), "threads/web/sys2" * (n == 128)) for n in _SIZES]
    panels = [
        Panel("The batch's end", "batch size", "seconds", ends, "x"),
        Panel(
            "Slowdown", "batch size", "ratio (x)", [Series("threads over processes", HUES[2], ratios)], "x"
        ),
    ]
    caption = "The share of the work that holds the interpreter's lock is fitted to the one published ratio."
    return Plate(
        "fig12", "Fig 12. Web agents on Sys 2, as threads or processes", "simulated", [panels], caption
    )

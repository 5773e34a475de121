"""Live statistics as one screen of a terminal. All of it is `Text`, which rich never reads as markup."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from rich.cells import cell_len
from rich.console import Group
from rich.text import Text

from agentsched.analysis.comparison import figure
from agentsched.analysis.text_table import printable

Stats = Mapping[str, Any]
_BAR_CELLS = 10
_LONGEST_NAME = 48
_NARROWEST_NAME = 12


class _Table(NamedTuple):
    """The columns in `names` hold users' text. They align left, and are cut to fit."""

    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    names: Sequence[int] = (0,)
    total: int = 0
    """How many rows there would be, if the source has listed only some."""


def dashboard(stats: Stats, source: str, width: int, height: int | None = None, alert: str = "") -> Group:
    """With a `height`, the tables share the lines that there are, busiest rows first."""
    title = f"agentsched  {printable(source)}  {printable(stats['policy'])}  up {_age(stats['uptime_s'])}"
    lines = [Text(title + ("  (q quits)" if height else ""), "bold"), *_overview(stats)]
    if alert:
        lines.insert(0, Text(alert, "bold reverse red"))
    tables = [table for table in (_tools(stats), _classes(stats), _sessions(stats)) if table.rows]
    for table, room in zip(tables, _share_lines(tables, height and height - len(lines)), strict=True):
        if room:
            lines += [Text(), *_table_lines(table, room, width)]
    for line in lines:
        line.truncate(width, overflow="ellipsis")
    return Group(*lines[:height])


def _overview(stats: Stats) -> list[Text]:
    counts, calls, llm, sessions = stats["counts"], stats["tool_calls"], stats["llm"], stats.get("sessions")
    tokens, ttft_s, server = llm["tokens"], llm["ttft_s"], llm["server"]
    ended = ", ".join(
        f"{count:,} {printable(how)}" for how, count in counts.items() if count and how != "offered"
    )
    parts = {}
    if sessions:
        parts["Sessions"] = "{open:,} open, {idle:,} idle, {waiting:,} waiting".format_map(sessions)
    else:
        parts["Requests"] = "{in_service:,} in service, {waiting:,} waiting".format_map(stats)
    parts["Ended"] = ended or "none"
    threads, cores = stats["tool_threads"], stats["cores"]
    parts["Cores"] = (
        f"{_bar(threads / max(1, cores))} {threads:,} of {cores:,}; "
        f"calls: {calls['running']:,} running, {calls['queued']:,} queued"
    )
    parts["LLM"] = "{running:,} in flight, {queued:,} queued, {calls:,} ended, {errors:,} failed".format_map(
        llm
    )
    if llm["calls"]:
        parts["Tokens"] = "{} in, {} cached, {} out".format(
            *(_count(tokens[key]) for key in ("input", "cached", "output"))
        )
    if ttft_s["p50"] is not None:
        parts["TTFT"] = f"P50 {figure(ttft_s['p50'])} s, P90 {figure(ttft_s['p90'])} s"
    if server:
        usage = server["kv_usage"]
        cache = "" if usage is None else f"{_bar(usage)} {usage:.0%} of the KV cache, "
        parts["Server"] = f"{cache}{_count(server['waiting'])} waiting, {_age(server['age_s'])} ago"
    return [Text.assemble((f"{label:<10}", "cyan"), text) for label, text in parts.items()]


def _tools(stats: Stats) -> _Table:
    def busy(item: tuple[str, Stats]) -> tuple[int, float]:
        return item[1]["queued"] + item[1]["running"], item[1]["cpu_s"]

    rows = [
        [
            name,
            *(_count(tool[key]) for key in ("running", "queued", "calls", "errors")),
            *(
                figure(tool[key] / tool["calls"] if tool["calls"] else None)
                for key in ("queued_s", "running_s")
            ),
        ]
        for name, tool in sorted(stats["tools"].items(), key=busy, reverse=True)
    ]
    what = "command" if "sessions" in stats else "tool"
    return _Table((what, "running", "queued", "ended", "failed", "mean wait s", "mean run s"), rows)


def _classes(stats: Stats) -> _Table:
    rows = [
        [
            name,
            *(_count(entry["counts"][key]) for key in ("completed", "failed", "rejected")),
            *(figure(entry["latency_s"]["total"][key]) for key in ("p50", "p90")),
            figure(entry["latency_s"]["wait"]["mean"]),
        ]
        for name, entry in sorted(stats["classes"].items(), key=lambda item: -sum(item[1]["counts"].values()))
    ]
    return _Table(("class", "completed", "failed", "rejected", "P50 s", "P90 s", "mean wait s"), rows)


def _sessions(stats: Stats) -> _Table:
    sessions = stats.get("sessions") or {"oldest": (), "open": 0}
    rows = [
        [
            f"{each['id']} {each['name'] or ''}",
            each["state"],
            _age(each["age_s"]),
            *(_count(each[key]) for key in ("llm_calls", "commands", "tokens")),
            each["doing"] or "",
        ]
        for each in sessions["oldest"]
    ]
    header = ("session", "state", "age", "LLM", "commands", "tokens", "doing")
    return _Table(header, rows, (0, 1, 6), sessions["open"])


def _share_lines(tables: Sequence[_Table], lines: int | None) -> list[int]:
    """How many rows each table gets. A table also takes a blank line and its header."""
    if lines is None:
        return [len(table.rows) for table in tables]
    shares = [0] * len(tables)
    for row in range(lines):
        for index, table in enumerate(tables):
            if row == shares[index] < len(table.rows) and lines >= (needed := 1 if row else 3):
                shares[index] += 1
                lines -= needed
    return shares


def _table_lines(table: _Table, room: int, width: int) -> list[Text]:
    header, total = list(table.header), max(table.total, len(table.rows))
    if room < total:
        header[0] += f" ({room} of {total:,})"
    rows = [header, *([printable(cell, _LONGEST_NAME) for cell in row] for row in table.rows[:room])]
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    for _ in range(sum(widths) + 2 * (len(widths) - 1) - width):
        widest = max(table.names, key=widths.__getitem__)
        widths[widest] -= widths[widest] > _NARROWEST_NAME
    lines = []
    for row in rows:
        cells = [Text(cell, overflow="ellipsis") for cell in row]
        for column, cell in enumerate(cells):
            cell.align("left" if column in table.names else "right", widths[column])
        lines.append(Text("  ").join(cells))
        lines[-1].rstrip()
    lines[0].stylize("bold")
    return lines


def _bar(share: float) -> str:
    return f"[{'|' * round(min(1.0, share) * _BAR_CELLS):<{_BAR_CELLS}}]"


def _count(value: int | None) -> str:
    return "-" if value is None else f"{value:,}"


def _age(seconds: float) -> str:
    minutes, rest_s = divmod(int(seconds), 60)
    return f"{minutes // 60}h{minutes % 60:02}m" if minutes >= 60 else f"{minutes}m{rest_s:02}s"

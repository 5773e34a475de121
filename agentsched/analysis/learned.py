"""Describe the limits that the `auto` policy learned, and why, in a line or two."""

from collections.abc import Iterable, Mapping
from typing import Any

from agentsched.analysis.text_table import printable

_MOST_TOOLS = 6
CAUSES = {
    "cores": "the cores",
    "slowdown": "tools that slow each other",
    "workers": "the workers",
    "llm": "the LLM's queue",
    "kv": "the KV cache",
}


def lines(run: Mapping[str, Any]) -> list[str]:
    if not (learned := run.get("learned")):
        return []
    return [
        printable(line) for line in (_limits(run["policy"], learned), _held(run["policy"], learned)) if line
    ]


def _limits(policy: str, learned: Mapping[str, Any]) -> str:
    history = learned.get("limits") or []
    names = list(dict.fromkeys(name for entry in history for name in entry["tools"]))
    parts = [
        f"{name} {_range(entry['tools'][name] for entry in history if name in entry['tools'])}"
        for name in names[:_MOST_TOOLS]
    ]
    if len(names) > _MOST_TOOLS:
        parts.append(f"{len(names) - _MOST_TOOLS} more in summary.json")
    # It is None until the first LLM call.
    if windows := [entry["llm"] for entry in history if entry["llm"] is not None]:
        parts.append(f"LLM {_range(windows)}")
    return f"Calls at once that {policy} allowed: {', '.join(parts)}." if parts else ""


def _range(limits: Iterable[int]) -> str:
    least, *others = sorted(set(limits))
    return f"{least:,} to {others[-1]:,}" if others else f"{least:,}"


def _held(policy: str, learned: Mapping[str, Any]) -> str:
    held_s = {cause: seconds for cause, seconds in (learned.get("held_s") or {}).items() if seconds > 0}
    if not held_s:
        return f"{policy} held no call back."
    held_s = {cause: seconds for cause, seconds in held_s.items() if seconds >= 0.005}
    if not held_s:
        return f"{policy} hardly held a call back."
    parts = (
        f"{CAUSES.get(cause, cause)} ({held_s[cause]:,.{2 if held_s[cause] < 10 else 0}f} s)"
        for cause in sorted(held_s, key=lambda cause: (cause != learned.get("bottleneck"), -held_s[cause]))
    )
    return f"{policy} held calls back for {', '.join(parts)}."

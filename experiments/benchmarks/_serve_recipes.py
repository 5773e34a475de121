"""Each real harness, without `serve` and under it: whether its outputs differ, and what was scheduled."""

import argparse
import json
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any

from agentsched.analysis.text_table import table

from ._serve_rig import PORT, SCRIPTS, program, run_harness, scheduled, scripted_model

RECIPES = {
    "mini-swe-agent": "mini-swe-agent",
    "inspect": "inspect",
    "openai-chat": "inspect",
    "openai-responses": "inspect",
    "anthropic-messages": "inspect",
    "codex": "codex",
    "codex-no-network": "codex",
}
"""The installed program that each needs."""
PROGRAMS = ("mini-swe-agent", "inspect", "codex")
SUBMIT = "<run>echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT</run>"
_TASKS = [
    f"Task {number}. <run>awk 'BEGIN {{ print ARGV[1] 6 * {number} }}' result=</run> "
    f"<run>printf result=%x {number}00</run>"
    for number in (7, 8)
]
_CODEX_FLAGS = (
    "exec --skip-git-repo-check --model scripted "
    "-c model_provider=served -c model_providers.served.name=served "
    "-c check_for_update_on_startup=false -c analytics.enabled=false -c feedback.enabled=false "
    "--disable plugins --disable apps"
)
_CODEX_SANDBOXES = {
    "codex": "--sandbox workspace-write -c sandbox_workspace_write.network_access=true",
    "codex-no-network": "--sandbox workspace-write",
}


def compare(recipe: str) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder, scripted_model() as url:
        out = Path(folder, "result")
        direct, served = _outputs(recipe, url, None), _outputs(recipe, url, out)
        return {"direct": direct, "served": served, "scheduled": scheduled(out)}


def _outputs(recipe: str, url: str, out: Path | None) -> str:
    python = program(RECIPES[recipe])
    if recipe == "mini-swe-agent":
        tasks = [task + SUBMIT for task in _TASKS]
        job = {"tasks": tasks, "workers": [2], "timeout_s": 60, "max_tokens": 64, "model_url": url}
        (run,) = json.loads(run_harness([python, SCRIPTS / "mini_batch.py", json.dumps(job)], url, out))
        return json.dumps(run["tasks"])
    if recipe == "inspect":
        return run_harness([python, SCRIPTS / "inspect_task.py", *_TASKS], url, out)
    if recipe in _CODEX_SANDBOXES:
        base_url = f"http://127.0.0.1:{PORT}/v1" if out else url
        flags = f"{_CODEX_FLAGS} {_CODEX_SANDBOXES[recipe]} -c model_providers.served.base_url={base_url}"
        return run_harness([program("codex", "codex"), *flags.split(), _TASKS[0]], url, out)
    return run_harness([python, SCRIPTS / "official_clients.py", recipe.split("-")[1], *_TASKS], url, out)


def measure(args: argparse.Namespace) -> dict[str, Any]:
    return {"basis": "measured", "recipes": {recipe: compare(recipe) for recipe in RECIPES}}


def render(report: dict[str, Any]) -> str:
    rows = []
    for recipe, found in report["recipes"].items():
        counts = Counter(request["class"] for request in found["scheduled"])
        steps = [
            step
            for request in found["scheduled"]
            if request["class"] == "session"
            for step in request["steps"]
        ]
        figures = (counts["session"], steps.count("llm"), len(steps) - steps.count("llm"), counts["command"])
        rows.append([recipe, "same" if found["direct"] == found["served"] else "DIFFER", *map(str, figures)])
    header = ("harness", "outputs", "sessions", "LLM calls", "their commands", "other commands")
    return f"Outputs with and without serve, and what it scheduled\n{table(header, rows, labels=2)}"

"""The scenarios on which `auto` is judged. They were fixed before it was tuned, so add to them, never edit.

A load is a share of the bottleneck's capacity, worked out from the steps' mean costs.
"""

from dataclasses import dataclass
from typing import Any

Document = dict[str, Any]

FITTED_CONTENTION = 0.09
"""From Raj et al. (arXiv 2511.00739 v2): LexRank takes 2.18 times as long in a batch of 128 as of 64."""


@dataclass(frozen=True)
class Case:
    """`load` is None for a batch. In a `mixed` case the tools' costs differ at least tenfold."""

    name: str
    document: Document
    load: float | None
    mixed: bool = False


def _tool(name: str, cpu_s: float, cv: float = 0.3, **more: object) -> Document:
    return {"tool": name, "cpu_s": {"mean": cpu_s, "cv": cv}, **more}


def _llm(prompt: int, answer: int, **more: object) -> Document:
    return {"input_tokens": prompt, "output_tokens": {"mean": answer, "cv": 0.3}, **more}


_FETCH = {"tool": "fetch", "wait_s": {"mean": 0.4, "cv": 0.5}}
_STEPS: dict[str, list[Document]] = {
    "web": [_FETCH, _tool("summarize", 2.0), _llm(600, 60)],
    "chem": [
        _llm(400, 40),
        _tool("conformers", 10.0),
        _llm(500, 30),
        _tool("similarity", 0.1),
        _llm(600, 60),
    ],
    "lookup": [_tool("lookup", 0.3, 0.5), _llm(300, 30)],
    "coder": [
        {"repeat": {"min": 1, "max": 7}, "steps": [_llm(200, 40, continues=True), _tool("test", 1.5, 1.0)]}
    ],
    "crawler": [_tool("crawl", 1.0, wait_s={"mean": 2.0, "cv": 0.5}), _llm(400, 40)],
    "rag": [_tool("search", 3.0, 0.05, bandwidth=1 / 12), _llm(800, 50)],
    "chat": [_llm(200, 200)],
    "essay": [_llm(2000, 600)],
}
_CPU_S = {"web": 2.0, "chem": 10.1, "lookup": 0.3, "coder": 6.0, "crawler": 1.0, "rag": 3.0, "chat": 0.0}


def _document(cores: int, shares: dict[str, float], load: Document, **system: object) -> Document:
    classes = [{"name": name, "share": share, "steps": _STEPS[name]} for name, share in shares.items()]
    system = {"cores": cores, "remote_llm": True, **system}
    return {"format": 1, "system": system, "load": {"requests": 1000, **load}, "class": classes}


def _capacity(cores: float, shares: dict[str, float]) -> float:
    return cores * sum(shares.values()) / sum(_CPU_S[name] * share for name, share in shares.items())


def _open(name: str, cores: int, shares: dict[str, float], load: float, **system: object) -> Case:
    document = _document(cores, shares, {"rate": load * _capacity(cores, shares)}, **system)
    return Case(name, document, load, mixed={"chem", "lookup"} <= set(shares))


def cases() -> list[Case]:
    fitted: dict[str, Any] = {"contention": FITTED_CONTENTION}
    web, mixed, chatty = {"web": 1.0}, {"chem": 0.25, "lookup": 0.75}, {"web": 0.75, "chat": 0.25}
    three = {"chem": 0.2, "lookup": 0.5, "coder": 0.3}
    early, late = {"chem": 0.1, "lookup": 0.9}, {"chem": 0.6, "lookup": 0.4}
    bursts = [
        {"duration_s": 40, "rate": 0.5 * _capacity(16, three)},
        {"duration_s": 10, "rate": 2.5 * _capacity(16, three)},
    ]
    shift = [
        {"duration_s": 60, "rate": _capacity(16, early), "shares": early},
        {"duration_s": 200, "rate": _capacity(16, late), "shares": late},
    ]
    talk = {"chat": 0.8, "essay": 0.2}
    return [
        Case("batch, web, 16 cores", _document(16, web, {"requests": 128}), None),
        Case("batch, chem, 64 cores, fitted", _document(64, {"chem": 1}, {"requests": 256}, **fitted), None),
        Case("batch, coder, 8 cores, fitted", _document(8, {"coder": 1}, {"requests": 64}, **fitted), None),
        Case("batch, mixed, 32 cores", _document(32, mixed, {"requests": 400}), None, mixed=True),
        Case("batch, memory-bound, 32 cores", _document(32, {"rag": 1}, {"requests": 256}), None),
        Case("batch, LLM only", _document(8, talk, {"requests": 400}), None),
        _open("50%, web, 8 cores", 8, web, 0.5),
        _open("50%, three agents, 64 cores, fitted", 64, three, 0.5, gpus=2, **fitted),
        _open("90%, web and chat, 16 cores, fitted", 16, chatty, 0.9, **fitted),
        _open("90%, mixed, 8 cores", 8, mixed, 0.9),
        _open("90%, waiting tool, 8 cores, fitted", 8, {"crawler": 1}, 0.9, **fitted),
        _open("110%, web, 32 cores, fitted", 32, web, 1.1, **fitted),
        _open("110%, mixed, 16 cores", 16, mixed, 1.1),
        _open("110%, mixed, 8 cores, fitted", 8, mixed, 1.1, **fitted),
        _open("110%, coder, 128 cores", 128, {"coder": 1}, 1.1, gpus=4),
        Case("110%, memory-bound, 32 cores", _document(32, {"rag": 1}, {"rate": 1.1 * 12 / 3.0}), 1.1),
        Case(
            "bursts, three agents, 16 cores, fitted", _document(16, three, {"phases": bursts}, **fitted), 0.9
        ),
        Case("shifting mix, 16 cores", _document(16, mixed, {"phases": shift}), 1.0, mixed=True),
    ]

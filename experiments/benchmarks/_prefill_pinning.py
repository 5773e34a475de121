"""A prefill that is kept on its own CPUs, against one that the operating system may move."""

import hashlib
import os
import statistics
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from agentsched.host import cores
from agentsched.llm.engine.model import Model
from agentsched.llm.engine.prefilling import Prefiller
from agentsched.llm.handover import Recipe

from ._prefill_prompts import Prompts


def measure(model: Model, length: int, threads: int, rounds: int) -> dict[str, Any] | None:
    """None where there is no choice of CPUs. The job leaves at least half of the cores to its neighbours."""
    allowed, usable = cores.allowed_cpus(), cores.usable_cores()
    if usable < 2 or not hasattr(os, "sched_setaffinity"):
        return None
    threads = min(threads, usable // 2)
    torch.set_num_threads(threads)
    prefiller, prompt = Prefiller(model, Recipe(model.size())), Prompts(model).next(length)
    tokens = len(prefiller.whole(prompt).tokens)

    def time_s(cpus: Sequence[int], neighbours: int) -> float:
        cores.pin(cpus)
        with _busy(neighbours, allowed):
            start_s = time.perf_counter()
            prefiller.whole(prompt)
            return time.perf_counter() - start_s

    cases = []
    sides = {"pinned": allowed[-threads:], "unpinned": allowed}
    try:
        for neighbours in (0, usable - threads):
            orders = (sorted(sides, reverse=round % 2 == 1) for round in range(rounds))
            pairs = [{side: time_s(sides[side], neighbours) for side in order} for order in orders]
            gains = [pair["unpinned"] / pair["pinned"] for pair in pairs]
            medians_s = {f"{side}_s": statistics.median(pair[side] for pair in pairs) for side in sides}
            spread = {"gain": statistics.median(gains), "gain_range": [min(gains), max(gains)]}
            cases.append({"busy_neighbours": neighbours, **medians_s, **spread})
    finally:
        cores.pin(allowed)
    return {"tokens": tokens, "threads": threads, "rounds": rounds, "cases": cases}


@contextmanager
def _busy(count: int, cpus: Sequence[int]) -> Iterator[None]:
    """Threads that stand for tools, and may run on any of `cpus`. Hashing releases the GIL."""
    done, block = threading.Event(), bytes(32 << 20)

    def work() -> None:
        os.sched_setaffinity(0, cpus)
        while not done.is_set():
            hashlib.sha256(block)

    neighbours = [threading.Thread(target=work) for _ in range(count)]
    for thread in neighbours:
        thread.start()
    try:
        yield
    finally:
        done.set()
        for thread in neighbours:
            thread.join()

"""A `Runtime` that is offered twice what its cores could carry."""

import asyncio
import random
import time
from typing import Any

import agentsched as ags
from agentsched.metrics.summary import stats

from ._faults import burn

CALL_S = 0.02
MAX_QUEUE = 32
_WORKERS_A_CORE = 3
"""Or `fcfs` would spend the run starting hundreds."""


async def overload(policy: str, cores: int, seconds: float, unique_names: bool = False) -> dict[str, Any]:
    """Times count from when a request was due, so a driver that falls behind shows."""
    times_s: dict[str, list[float]] = {"completed": [], "rejected": []}
    most, rng = dict.fromkeys(("waiting", "in_service"), 0), random.Random(0)

    async def send(due_s: float) -> None:
        try:
            await runtime.submit(burn, CALL_S, name=f"user {due_s}" if unique_names else None)
        except ags.Rejected:
            times_s["rejected"].append(time.monotonic() - due_s)
        else:
            times_s["completed"].append(time.monotonic() - due_s)

    async def watch() -> None:
        while True:
            now = runtime.stats()
            most.update({key: max(most[key], now[key]) for key in most})
            await asyncio.sleep(0.5)

    runtime = ags.Runtime(
        policy, agents=[burn], max_queue=MAX_QUEUE, max_workers=_WORKERS_A_CORE * cores, share_cores=False
    )
    async with runtime, asyncio.TaskGroup() as tasks:
        watcher = tasks.create_task(watch())
        due_s = start_s = time.monotonic()
        while (due_s := due_s + rng.expovariate(2 * cores / CALL_S)) < start_s + seconds:
            await asyncio.sleep(due_s - time.monotonic())
            tasks.create_task(send(due_s))
        watcher.cancel()
    return {
        "policy": policy,
        "unique_names": unique_names,
        "most": most,
        "counts": runtime.stats()["counts"],
        "latency_s": {status: stats(values) for status, values in times_s.items()},
    }

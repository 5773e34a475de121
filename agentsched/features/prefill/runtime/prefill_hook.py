"""A prefill as a job that the scheduler places. The driver holds only a reference to its cache."""

import asyncio
import dataclasses
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from typing import Any, Protocol

import ray

from agentsched.core.errors import InputError, LlmError
from agentsched.core.scheduler import Scheduler
from agentsched.core.work import Call, Request, Status
from agentsched.features.prefill.routing import CPU_PREFILL, PrefillLimits, Router
from agentsched.features.prefill.runtime.prefill_workers import (
    PrefillProgress,
    PrefillWorker,
    affordable_workers,
)
from agentsched.llm.backend import Backend, CallMeter
from agentsched.llm.handover import Decoder, Handover
from agentsched.llm.messages import Prompt
from agentsched.metrics.pace import Pace
from agentsched.runtime.jobs import Finished, Job, Outcome, Stretch
from agentsched.runtime.lineage import Lineage
from agentsched.runtime.ray.actors import Surroundings

_STORE_SHARE = 0.5
"""Of the object store, for the caches that wait for the engine. Tools pass their values through it too."""
_MOST_REASONS = 8


class Performer(Protocol):
    """The driver, as a prefill needs it."""

    def call_id(self) -> int: ...

    async def perform(self, call: Call, job: Job, lineage: Lineage) -> Any: ...

    def write_spans(
        self, call: Call, after: tuple[int, ...], stretches: Sequence[Stretch], status: Status, end_s: float
    ) -> int | None: ...


class Prefills:
    """Its workers last for a session: they keep nothing from one prompt to the next."""

    def __init__(self, placement: PrefillLimits, backend: Backend, surroundings: Surroundings) -> None:
        assert isinstance(backend, Decoder)
        self._asked = self._placement = placement
        self._decoder: Decoder = backend
        self._surroundings = surroundings
        self._workers: list[PrefillWorker] = []

    def begin(self, performer: Performer, scheduler: Scheduler, act: Callable[[], None]) -> None:
        """A new run begins. It needs `open` before its first call."""
        self._performer = performer
        self._scheduler = scheduler
        self._act = act
        self._held_bytes = 0.0
        self._store_filled = False
        self._misses: Counter[str] = Counter()

    async def open(self) -> None:
        if not self._workers:
            recipe = await self._decoder.recipe()
            threads, count = self._asked.threads, min(self._asked.cap, affordable_workers(recipe))
            self._placement, self._size = dataclasses.replace(self._asked, cap=count), recipe.size
            self._emulated = recipe.folder is None
            self._store_bytes = _STORE_SHARE * ray.cluster_resources().get("object_store_memory", 0.0)
            self._workers = [PrefillWorker(recipe, threads, self._surroundings) for _ in range(count)]
            await asyncio.gather(*(worker.load() for worker in self._workers))
            try:
                self._probe: tuple[float, float] = await self._workers[0].ask("probe")
            except LlmError as error:
                raise InputError(f"cannot prefill on the CPU: {error}") from error
        flops, cpu_s = self._probe
        self._pace = Pace(flops, cpu_s / self._placement.threads)
        self._idle = list(self._workers)
        self._router = Router(self._placement)
        self._scheduler.resources.resize(CPU_PREFILL, len(self._workers))

    async def close(self) -> None:
        workers, self._workers = self._workers, []
        await asyncio.gather(*(worker.close() for worker in workers))

    @asynccontextmanager
    async def place(self, request: Request, lineage: Lineage, prompt: Prompt) -> AsyncIterator[CallMeter]:
        """Prefill on the CPU if the rule says so. Make the LLM call inside the block, with this meter."""
        meter, key = CallMeter(), object()
        if not self._route(key, meter, prompt, request):
            try:
                yield meter
            finally:
                self._router.left(key)
            return
        call, after = self._placement.call(self._performer.call_id(), request), lineage.before()
        job, made = _PrefillJob(self, key, prompt.for_engine()), False
        try:
            await self._performer.perform(call, job, lineage)
            meter.handover, made = job.handover, job.handover.usable
            if made and CPU_PREFILL not in request.marks:
                request.marks += (CPU_PREFILL,)
            yield meter
        finally:
            job.stop()
            if made and not job.handover.usable:
                self._miss("the cache was lost with its worker")
            if call.state != "running":
                self._router.left(key)
            if job.stretch is not None and not job.handover.recorded:
                # The job has ended, and no LLM call has begun whose prefill span would take it in.
                self._performer.write_spans(call, after, [job.stretch], "cancelled", call.ready_s)
            job.handover.release()

    def settings(self) -> dict[str, Any]:
        if not self._workers:
            return {}
        return {"prefill_gflops": 1e-9 / self._pace.of(1.0) / self._placement.threads}

    def figures(self) -> dict[str, Any]:
        return self._router.figures() | {"left_to_engine": self._misses.total()}

    def notes(self) -> list[str]:
        notes = [self._router.note()]
        if self._emulated:
            notes.append("A CPU prefill does the emulated model's arithmetic for real, on random matrices.")
        if self._placement.cap < self._asked.cap:
            notes.append(f"Memory allows {self._placement.cap} of the {self._asked.cap} prefill workers.")
        if self._store_filled:
            notes.append(
                "CPU prefills were held back while caches that waited for the engine filled the store."
            )
        for reason, count in self._misses.items():
            notes.append(f"The engine had to do {count:,} of the CPU's prefills: {reason}.")
        return notes

    def _route(self, key: object, meter: CallMeter, prompt: Prompt, request: Request) -> bool:
        outlook, usage = self._decoder.outlook(prompt, request.kv_history), self._scheduler.usage
        stored = self._held_bytes + outlook.tokens * self._size.kv_bytes <= self._store_bytes
        loading = [worker.load() for worker in self._workers if worker.actor is None]
        if loading or not (stored or self._emulated):
            outlook = outlook._replace(room=False)
        cpu_s = self._pace.of(self._size.cpu_flops(outlook.tokens))
        return self._router.route(time.monotonic(), key, meter, outlook, cpu_s, usage.cores - usage.threads)

    def _hold(self, size_bytes: float) -> None:
        """While the store is full the pool has no slots, so that jobs wait in the scheduler."""
        was_full = self._held_bytes > self._store_bytes
        self._held_bytes += size_bytes
        if (full := self._held_bytes > self._store_bytes) != was_full:
            self._store_filled = True
            self._scheduler.resources.resize(CPU_PREFILL, 0 if full else len(self._workers))
            asyncio.get_running_loop().call_soon(self._act)

    def _miss(self, reason: str) -> None:
        known = reason in self._misses or len(self._misses) < _MOST_REASONS
        self._misses[reason if known else "other reasons"] += 1


class _PrefillJob:
    """It never fails: whatever goes wrong, the engine can still prefill the prompt, or say why not."""

    def __init__(self, owner: Prefills, key: object, prompt: Prompt) -> None:
        self.handover = Handover(time.monotonic(), self._release)
        self.stretch: Stretch | None = None
        self._owner = owner
        self._key = key
        self._prompt = prompt
        self._stopped = asyncio.get_running_loop().create_future()
        self._tokens: int | None = None
        self._held_bytes = 0.0

    def start(self, finished: Finished) -> None:
        owner = self._owner
        worker = next((worker for worker in owner._idle if worker.actor is not None), owner._idle[0])
        owner._idle.remove(worker)
        owner._router.began(self._key)
        self.handover.began_s, self.handover.threads = time.monotonic(), owner._placement.threads
        self._task = asyncio.create_task(self._prefill(worker))
        self._task.add_done_callback(lambda _: finished(self._outcome(worker)))

    def stop(self) -> None:
        if not self._stopped.done():
            self._stopped.set_result(None)

    async def _prefill(self, worker: PrefillWorker) -> None:
        owner, handover = self._owner, self.handover
        prompt: Prompt | None = self._prompt
        if worker.actor is None:
            await asyncio.wait([loading := worker.load(), self._stopped], return_when=asyncio.FIRST_COMPLETED)
            if not loading.done():
                return
            loading.result()
        handover.node = worker.actor.node if worker.actor else None
        while not self._stopped.done():
            progress: PrefillProgress = await worker.ask("step", prompt, owner._store_bytes)
            handover.cpu_s += progress.cpu_s
            if progress.declined is not None:
                raise LlmError(progress.declined)
            prompt, self._tokens = None, progress.tokens
            if progress.cache is not None:
                handover.cache, handover.usable = progress.cache, True
                return
        await worker.ask("drop")

    def _outcome(self, worker: PrefillWorker) -> Outcome:
        owner, handover, stopped = self._owner, self.handover, self._stopped.done()
        owner._idle.append(worker)
        owner._router.left(self._key)
        if not self._task.cancelled() and (error := self._task.exception()) and not stopped:
            owner._miss(str(error))
        if stopped:
            handover.cache = None
        elif handover.usable and self._tokens is not None:
            owner._pace.add(owner._size.cpu_flops(self._tokens), handover.cpu_s / owner._placement.threads)
            self._held_bytes = 0.0 if owner._emulated else self._tokens * owner._size.kv_bytes
            owner._hold(self._held_bytes)
        figures = {"threads": handover.threads, "cpu_s": handover.cpu_s, "node": handover.node}
        self.stretch = Stretch(
            "prefill", end_s=time.monotonic(), figures=figures | {"input_tokens": self._tokens}
        )
        handover.recorded = stopped
        return Outcome((self.stretch,), recorded=stopped)

    def _release(self) -> None:
        self.handover.cache = None
        held_bytes, self._held_bytes = self._held_bytes, 0.0
        self._owner._hold(-held_bytes)

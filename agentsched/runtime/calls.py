"""The driver's lower half: takes calls to the scheduler, runs them when told to, and writes their spans."""

import asyncio
import itertools
import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ray import cloudpickle

from agentsched.core.errors import ToolError
from agentsched.core.kv_history import KvHistory
from agentsched.core.scheduler import Scheduler
from agentsched.core.work import Call, Request, Status
from agentsched.host.cores import usable_cores
from agentsched.llm.backend import CallMeter, Keeping, OnText, TryAgain
from agentsched.llm.messages import Prompt, Reply
from agentsched.metrics.records import Span
from agentsched.runtime.jobs import Job, Outcome, Stretch
from agentsched.runtime.lineage import Lineage
from agentsched.runtime.llm_job import LlmJob
from agentsched.runtime.machine import Machine, RunClock
from agentsched.runtime.pools.batch_job import BatchFailed, joined, shares
from agentsched.runtime.pools.pool_set import Pools
from agentsched.runtime.pools.tool_job import ToolJob, WorkerLost
from agentsched.runtime.pools.worker_pool import Pool
from agentsched.runtime.tools import Tool

_ATTEMPTS = 2
"""How often an idempotent call may be the suspect in a worker's death."""
_TURNS = 32
"""A framework takes several turns of the event loop to get from one call to the next."""

_log = logging.getLogger("agentsched")


@dataclass(slots=True)
class _Pending:
    call: Call
    job: Job
    after: tuple[int, ...]
    answer: asyncio.Future[Outcome]
    last_span: int | None = None
    batch: Sequence[asyncio.Future[Outcome]] = ()
    """The answers of all the calls that share its job, if there are others."""


class Calls:
    def __init__(
        self,
        machine: Machine,
        scheduler: Scheduler,
        clock: RunClock,
        act: Callable[[], None],
        record: Callable[[Span], None],
    ) -> None:
        """`act` asks the scheduler for decisions and carries them out."""
        self.pools = Pools(machine, self)
        self._machine = machine
        self._scheduler = scheduler
        self._clock = clock
        self._act = act
        self._record = record
        self._pending: dict[int, _Pending] = {}
        self._call_ids = itertools.count()
        self._span_ids = itertools.count()
        self._in_use: dict[str, Pool] = {}
        self._drained = asyncio.Event()
        self._failed_batches: set[str] = set()
        if machine.prefills is not None:
            machine.prefills.begin(self, scheduler, act)
        if isinstance(machine.backend, Keeping):
            scheduler.watcher = machine.backend.keeper()

    def call_id(self) -> int:
        return next(self._call_ids)

    async def tool(
        self,
        request: Request,
        lineage: Lineage,
        tool: Tool[..., Any],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
    ) -> Any:
        try:
            arguments = cloudpickle.dumps((args, kwargs))
        except Exception as error:
            raise ToolError(f"the arguments of {tool.name} cannot be pickled: {error}") from None
        suspicions, most_together = 0, tool.batch.max_size if tool.batch else 1
        while True:
            # After a crash among threads each call reruns alone, so that only the guilty one fails.
            pool = self.pools.of(tool, alone=suspicions > 0)
            self._in_use[pool.name] = pool
            pool.callers += 1
            call = Call(self.call_id(), request, "tool", tool.name, tool.threads, pool.name)
            if most_together > 1 and not suspicions:
                call.most_together, call.batch_key = most_together, tool
            try:
                return await self.perform(call, ToolJob(pool, tool, [arguments]), lineage)
            except BatchFailed as failure:
                suspicions, most_together = suspicions + failure.suspect, 1
                if tool.name not in self._failed_batches:
                    self._failed_batches.add(tool.name)
                    _log.warning("A batch of %s failed, so its calls run singly: %s", tool.name, failure)
            except WorkerLost as lost:
                suspicions += lost.suspect
                if lost.began and (not tool.idempotent or suspicions >= _ATTEMPTS):
                    raise ToolError(str(lost)) from None
            finally:
                pool.callers -= 1
                if not pool.callers:
                    del self._in_use[pool.name]

    async def llm(self, request: Request, lineage: Lineage, prompt: Prompt, on_text: OnText | None) -> Reply:
        if self._machine.prefills is None:
            return await self._ask(request, lineage, prompt, on_text, CallMeter())
        async with self._machine.prefills.place(request, lineage, prompt) as meter:
            return await self._ask(request, lineage, prompt, on_text, meter)

    async def _ask(
        self, request: Request, lineage: Lineage, prompt: Prompt, on_text: OnText | None, meter: CallMeter
    ) -> Reply:
        request.kv_history = request.kv_history or KvHistory(request.id, self._scheduler.sticky)
        while True:
            meter.kv_history = request.kv_history
            call = Call(self.call_id(), request, "llm", "llm", tokens=prompt.rough_tokens())
            try:
                reply: Reply = await self.perform(
                    call, LlmJob(self._machine.backend, prompt, on_text, meter), lineage
                )
                return reply
            except TryAgain as again:
                await asyncio.sleep(again.after_s)
            finally:
                request.marks += tuple(mark for mark in meter.marks if mark not in request.marks)
            meter = CallMeter(meter.attempt + 1)

    def start(self, call: Call, batched_calls: Sequence[Call] = ()) -> None:
        pending = self._pending[call.id]
        if not batched_calls:
            if isinstance(pending.job, ToolJob):
                pending.job.node = call.node
            pending.job.start(lambda outcome: self._finish([pending], [outcome]))
            return
        batch = [pending, *(self._pending[batched_call.id] for batched_call in batched_calls)]
        job, answers = joined([each.job for each in batch]), [each.answer for each in batch]
        job.node = call.node
        for each in batch:
            each.job, each.batch = job, answers
        job.start(lambda outcome: self._finish(batch, shares(job, outcome)))

    def stop(self, call: Call) -> None:
        pending = self._pending[call.id]
        if all(answer.done() for answer in pending.batch):
            pending.job.stop()

    def abandon(self, request: Request) -> None:
        """The request is about to leave: wake the tasks that it left waiting for calls."""
        for id in request.calls:
            self._pending[id].answer.cancel()

    def supply_workers(self) -> None:
        for name, pool in self._in_use.items():
            if self._machine.cluster is None:
                if (demand := self._scheduler.resources.demand(name)) > pool.slots:
                    self.pools.grow(pool, {self._machine.sites[0]: demand})
            elif sites := {str(site.name): site for site in pool.sites}:
                wanted = self._scheduler.resources.demand_by_node(name, sites)
                self.pools.grow(pool, {sites[node]: calls for node, calls in wanted.items()})
            else:
                self.pools.strand(pool)

    async def drain(self) -> None:
        """Wait until all work has stopped."""
        while self._pending:
            self._drained.clear()
            await self._drained.wait()

    def resized(self, pool: Pool) -> None:
        self._scheduler.resources.resize(
            pool.name, pool.slots_by_node() if self._machine.cluster else pool.slots
        )
        self._act()

    def broken(self, pool: Pool, error: BaseException) -> None:
        for pending in list(self._pending.values()):
            if pending.call.pool == pool.name and pending.call.state not in ("running", "gone"):
                self._scheduler.withdraw(pending.call)
                if not pending.answer.done():
                    pending.answer.set_result(Outcome((), error=ToolError(str(error))))
        self._act()

    def hold(self, cores: int) -> None:
        self._scheduler.resources.reserve(
            cores, next((site.name for site in self._machine.sites if site.home), None)
        )
        self._act()

    def total(self) -> int:
        return next((site.cores for site in self._machine.sites if site.home), 0) or usable_cores()

    def unused(self) -> int:
        if self._machine.cluster is None:
            return max(0, self._machine.cores - self._scheduler.usage.threads)
        if (home := next((site for site in self._machine.sites if site.home), None)) is None:
            return usable_cores()
        calls = (pending.call for pending in self._pending.values())
        return max(0, home.cores - sum(c.threads for c in calls if c.node == home.name and not c.batched))

    async def perform(self, call: Call, job: Job, lineage: Lineage) -> Any:
        if call.request.state != "admitted":
            raise asyncio.CancelledError
        pending = _Pending(call, job, lineage.before(), asyncio.get_running_loop().create_future())
        self._pending[call.id] = pending
        self._scheduler.ready(self._clock.now_s(), call)
        if call.most_together > 1:
            # Agents that a batch wakes make their next calls in one turn of the loop, which is one instant.
            asyncio.get_running_loop().call_soon(self._act)
        else:
            self._act()
        try:
            outcome = await pending.answer
        finally:
            if call.state != "gone":
                self._scheduler.withdraw(call)
                self._act()
            if call.state == "gone":
                self._forget(call)
        if pending.last_span is not None:
            lineage.after(pending.last_span, pending.after)
        if outcome.error is None:
            return outcome.value
        try:
            raise outcome.error
        finally:
            del outcome, pending, job  # The error's traceback holds this frame, and these hold the error.

    def _finish(self, batch: Sequence[_Pending], outcomes: Sequence[Outcome]) -> None:
        """A job has stopped. It was one call's, or that of several which ran as one."""
        end_s = self._clock.now_s()
        statuses = [self._answer(*ended, end_s) for ended in zip(batch, outcomes, strict=True)]
        if len(batch) == 1:
            self._act()
        else:
            self._act_once_heard([pending.call.request for pending in batch], _TURNS)
        for pending, outcome, status in zip(batch, outcomes, statuses, strict=True):
            if outcome.recorded:
                pending.last_span = self.write_spans(
                    pending.call, pending.after, outcome.stretches, status, end_s
                )

    def _act_once_heard(self, requests: Sequence[Request], turns: int) -> None:
        """A batch's agents go on at the instant that it ends, so their next calls compete for its core."""
        if turns and any(request.state == "admitted" and not request.calls for request in requests):
            asyncio.get_running_loop().call_soon(self._act_once_heard, requests, turns - 1)
        else:
            self._act()

    def _answer(self, pending: _Pending, outcome: Outcome, end_s: float) -> Status:
        self._scheduler.done(end_s, pending.call, outcome.cost() if self._scheduler.learns else None)
        if pending.call.kind == "llm" and self._scheduler.learns:
            self._scheduler.report(end_s, self._machine.backend.pressure())
        self._forget(pending.call)
        if pending.answer.done():
            return "cancelled"
        pending.answer.set_result(outcome)
        return "completed" if outcome.error is None else "failed"

    def write_spans(
        self, call: Call, after: tuple[int, ...], stretches: Sequence[Stretch], status: Status, end_s: float
    ) -> int | None:
        """Returns the id of the last."""
        assert call.start_s is not None
        origin_s, ready_s, last = self._clock.origin_s, call.ready_s, None
        for stretch in stretches:
            span = Span(
                next(self._span_ids),
                call.request.id,
                after,
                stretch.kind,
                stretch.name or call.name,
                status if stretch is stretches[-1] else "completed",
                ready_s if stretch.ready_s is None else stretch.ready_s - origin_s,
                call.start_s if stretch.start_s is None else stretch.start_s - origin_s,
                end_s if stretch.end_s is None else stretch.end_s - origin_s,
                first_token_s=None if stretch.first_token_s is None else stretch.first_token_s - origin_s,
                **stretch.figures,
            )
            self._record(span)
            after, ready_s, last = (span.id,), span.end_s, span.id
        return last

    def _forget(self, call: Call) -> None:
        self._pending.pop(call.id, None)
        if not self._pending:
            self._drained.set()

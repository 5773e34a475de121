"""The asyncio driver: tells the scheduler what happens to requests, and carries out its decisions."""

import asyncio
import contextvars
import inspect
import logging
from collections.abc import Awaitable, Callable, Coroutine, Mapping, Sequence
from typing import Any, TypeVar

from agentsched.core.decisions import Admit, Expire, Reject, Start, Stop, Wake
from agentsched.core.errors import InputError, Rejected, describe
from agentsched.core.policy import Rules
from agentsched.core.work import Request, Status
from agentsched.features.power.runtime.power_hook import Power
from agentsched.features.speculation.patterns import Patterns
from agentsched.features.speculation.runtime.idle_cores import IdleCores
from agentsched.features.speculation.runtime.speculator import Speculator
from agentsched.host.load import CoreWatch
from agentsched.llm.backend import OnText
from agentsched.llm.messages import Prompt, Reply
from agentsched.metrics.kinds import KindLearner
from agentsched.metrics.records import RequestRecord, Sink, Span
from agentsched.runtime import context
from agentsched.runtime.calls import Calls
from agentsched.runtime.interruption import uninterrupted
from agentsched.runtime.lag import Lag
from agentsched.runtime.lineage import Lineage
from agentsched.runtime.machine import Machine, RunClock
from agentsched.runtime.nodes.roster import Roster
from agentsched.runtime.orders import Order

T = TypeVar("T")

_CANCELLATIONS = 10
"""How often, a second apart, closing cancels an agent that catches that and carries on."""

_log = logging.getLogger("agentsched")


class Flight:
    """A request from its arrival to its outcome. `landed` resolves, never with an error, when it has one."""

    def __init__(self, order: Order, request: Request, calls: Calls | Speculator) -> None:
        self.order = order
        self.request = request
        self.landed: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self.record: RequestRecord | None = None
        self.output: Any = None
        self.error: BaseException | None = None
        self.task: asyncio.Task[Any] | None = None
        self.expired = False
        # The submitter's context, because admission happens in that of whichever request made room.
        self.context = contextvars.copy_context()
        self.caller = _Caller(request, calls)


class _Caller:
    """A request as its agent sees it. It holds no input or output, since timers keep copies of a context."""

    def __init__(self, request: Request, calls: Calls | Speculator) -> None:
        self.request = request
        self.loop = asyncio.get_running_loop()
        self.listener: Callable[[Any], None] | None = None
        self._calls = calls
        self._lineage = Lineage()

    @property
    def ended(self) -> bool:
        return self.request.state != "admitted"

    async def run(self, order: Order) -> Any:
        context.caller.set(self)
        Lineage.begin()
        try:
            running = order.agent(order.input)
            if not inspect.isawaitable(running):
                raise InputError(f"an agent must be an async function, and {order.name} is not")
            return await running
        except SystemExit as error:  # asyncio would let this end the loop, and every other request.
            raise RuntimeError(f"the agent called exit({error.code!r})") from error
        finally:
            self.listener = None

    def emit(self, piece: Any) -> None:
        if self.listener is not None:
            self.loop.call_soon_threadsafe(self.listener, piece)

    async def call_tool(self, tool: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
        return await self._on_our_loop(self._calls.tool(self.request, self._lineage, tool, args, kwargs))

    async def call_llm(self, prompt: Prompt, on_text: OnText | None) -> Reply:
        return await self._on_our_loop(self._calls.llm(self.request, self._lineage, prompt, on_text))

    def _on_our_loop(self, call: Coroutine[Any, Any, T]) -> Awaitable[T]:
        """A framework may run part of an agent on another thread's loop. The scheduler lives on one."""
        if asyncio.get_running_loop() is self.loop:
            return call
        return asyncio.wrap_future(asyncio.run_coroutine_threadsafe(call, self.loop))


class Driver:
    """One policy at work, with workers of its own."""

    def __init__(
        self,
        machine: Machine,
        rules: Rules,
        sinks: Sequence[Sink],
        power: Power,
        max_queue: int | None = None,
        patterns: Patterns | None = None,
    ) -> None:
        self.clock = RunClock()
        self.power = power
        self.scheduler = power.scheduler(rules, max_queue)
        self.calls = Calls(machine, self.scheduler, self.clock, self.act, self._record_span)
        self.roster = machine.cluster and Roster(machine.cluster, self.scheduler, self.calls.pools, self.act)
        self.speculator: Speculator | None = None
        if patterns is not None:
            idle = IdleCores(machine, self.calls.pools, self.scheduler.usage, power.llm_on_cpu)
            self.speculator = Speculator(patterns, self.calls, self.scheduler, self.clock, idle)
        self.sink_error: Exception | None = None
        """The first failure to store a record. Requests go on, and the other sinks still get theirs."""
        self._history = KindLearner()
        self._sinks = [self._history, *sinks]
        self._flights: dict[int, Flight] = {}
        self._timer: asyncio.TimerHandle | None = None
        self._backend = machine.backend
        self._watch = CoreWatch(machine.surroundings.cpus) if rules.learner else None
        self.lag = Lag(lambda: self._flights)
        self._closing = self._closed = False
        machine.backend.begin(self.calls)

    def arrive(self, id: int, order: Order, arrival_s: float, deadline_s: float | None = None) -> Flight:
        """Call `act` once every request of this instant has arrived."""
        kind = order.kind if order.declared else self._history.begin(id, order.name, order.kind)
        request = Request(id, order.name, kind, arrival_s, deadline_s)
        self._flights[id] = flight = Flight(order, request, self.speculator or self.calls)
        if self._watch is not None and len(self._flights) == 1:
            self.scheduler.report(self.clock.now_s(), self._backend.pressure())
        self.scheduler.arrive(request)
        self.lag.watch(self.clock.now_s() - arrival_s)
        return flight

    def cancel(self, flight: Flight) -> None:
        if flight.task is not None:
            flight.task.cancel()
        elif flight.request.state == "waiting":
            self.scheduler.leave(flight.request, "cancelled")
            self._land(flight, "cancelled", asyncio.CancelledError())
            self.act()

    def act(self) -> None:
        if self._closed:
            return
        for decision in self.scheduler.decide(self.clock.now_s()):
            match decision:
                case Start(call, batched_calls):
                    self.calls.start(call, batched_calls)
                case Stop(call):
                    self.calls.stop(call)
                case Admit(request):
                    self._take_off(self._flights[request.id])
                case Reject(request, reason):
                    self._land(self._flights[request.id], "rejected", Rejected(reason))
                case Expire(request):
                    self._flights[request.id].expired = True
                    self.cancel(self._flights[request.id])
                case Wake(at_s):
                    self._wake_at(at_s)
        self.calls.supply_workers()
        if self.speculator is not None:
            self.speculator.act()

    async def close(self) -> None:
        """Cancel what is left, and return once no worker is."""
        self._closing = True
        flights = list(self._flights.values())
        # The waiting ones first, or each cancellation would admit another.
        for flight in flights:
            if flight.request.state == "waiting":
                self.scheduler.leave(flight.request, "cancelled")
                self._land(flight, "cancelled", asyncio.CancelledError())
        try:
            for _ in range(_CANCELLATIONS):
                if not self._flights:
                    break
                for flight in list(self._flights.values()):
                    self.cancel(flight)
                await asyncio.wait([flight.landed for flight in self._flights.values()], timeout=1.0)
        finally:
            for flight in list(self._flights.values()):
                self._leave(flight, "cancelled", asyncio.CancelledError())
            await self._stop_work()

    async def _stop_work(self) -> None:
        async def end_workers() -> None:
            if self.speculator is not None:
                await self.speculator.close()
            await self.calls.pools.close()

        try:
            await uninterrupted(end_workers())
            await self.calls.drain()
        finally:
            self._closed = True
            if self.roster is not None:
                self.roster.close()
            if self._timer is not None:
                self._timer.cancel()

    def _take_off(self, flight: Flight) -> None:
        if self.speculator is not None:
            self.speculator.admitted(flight.request, flight.order.input)
        running = flight.caller.run(flight.order)
        flight.task = asyncio.create_task(running, name=context.AGENT_TASK, context=flight.context)
        flight.task.add_done_callback(lambda task: self._agent_ended(flight, task))

    def _agent_ended(self, flight: Flight, task: asyncio.Task[Any]) -> None:
        error = None if task.cancelled() else task.exception()
        if flight.landed.done():  # Closing gave up on it.
            return
        # What an agent makes of the run's end is no outcome of its own, and a resumed run must not keep it.
        cut_short = isinstance(error, KeyboardInterrupt) or (self._closing and task.cancelling())
        if task.cancelled() or cut_short:
            overdue = TimeoutError("the request's deadline passed")
            self._leave(flight, "cancelled", overdue if flight.expired else asyncio.CancelledError())
        elif error is not None:
            self._leave(flight, "failed", error)
        else:
            flight.output = task.result()
            self._leave(flight, "completed", None)

    def _leave(self, flight: Flight, status: Status, error: BaseException | None) -> None:
        self.calls.abandon(flight.request)
        if self.speculator is not None:
            self.speculator.left(flight.request, status)
        self.scheduler.leave(flight.request, status)
        self._land(flight, status, error)
        self.act()

    def _land(self, flight: Flight, status: Status, error: BaseException | None) -> None:
        request = flight.request
        del self._flights[request.id]
        if not self._flights:
            self.lag.stop()
        flight.error, flight.task = error, None
        flight.record = record = RequestRecord(
            request.id,
            request.name,
            request.kind,
            status,
            request.arrival_s,
            request.admitted_s,
            self.clock.now_s(),
            flight.order.input,
            flight.output,
            None if error is None else describe(error),
            request.marks,
        )
        self._store(lambda sink: sink.add_request(record))
        flight.landed.set_result(None)

    def _record_span(self, span: Span) -> None:
        self._store(lambda sink: sink.add_span(span))

    def _store(self, add: Callable[[Sink], None]) -> None:
        for sink in self._sinks:
            try:
                add(sink)
            except Exception as error:
                if self.sink_error is None:
                    self.sink_error = error
                    _log.warning("agentsched: records are being lost: %s", error)

    def _wake_at(self, at_s: float) -> None:
        if self._timer is not None:
            self._timer.cancel()
        if self._watch is not None:
            self._watch.begin()
        self._timer = asyncio.get_running_loop().call_later(at_s - self.clock.now_s(), self._woken, at_s)

    def _woken(self, at_s: float) -> None:
        # An event loop may fire a timer early, and the scheduler does not ask twice for the same time.
        if self.clock.now_s() < at_s:
            self._timer = asyncio.get_running_loop().call_later(at_s - self.clock.now_s(), self._woken, at_s)
            return
        if self._watch is not None:
            busy = None if self.roster else self._watch.busy_cores()  # Ours say nothing of a cluster's.
            self.scheduler.report(self.clock.now_s(), self._backend.pressure(), busy)
        self.act()

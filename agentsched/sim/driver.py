"""The SimPy driver: tells the scheduler what happens on a modelled machine, and carries out its decisions."""

import gc
import math
import sys
from collections.abc import Callable, Sequence
from typing import Any

from agentsched.core.decisions import Admit, Start, Stop, Wake
from agentsched.core.events import Cost, LlmLoad
from agentsched.core.kv_history import KvHistory
from agentsched.core.policy import Rules
from agentsched.core.scheduler import ProtocolError
from agentsched.core.work import Call, Request, Status
from agentsched.features.kv import sim as kv
from agentsched.features.power import sim as power
from agentsched.gpu.fleet import Generation
from agentsched.gpu.server import Server
from agentsched.metrics.records import RequestRecord, Sink, Span
from agentsched.scenario.definition import Scenario
from agentsched.scenario.demand import LlmDemand, Pause, ToolDemand
from agentsched.sim.clock import Alarm, SimClock
from agentsched.sim.coalescing import as_one, batchable_call
from agentsched.sim.cpu import Processors
from agentsched.sim.offering import Offering, Supply
from agentsched.sim.progress import SimRequest, Work

_MOST_AWAITED = 256
_SHORTEST_JOB_S = 0.001
"""Less detokenising than this is done with the tokenising, to save an event."""


class Simulation:
    """One run. Requests that arrive during the warm-up load the machine, but reach no sink."""

    def __init__(
        self,
        scenario: Scenario,
        offering: Offering,
        rules: Rules,
        server: Server | None,
        sinks: Sequence[Sink],
    ) -> None:
        self.held_cores = server.held_cores if server else 0.0
        self._workers = rules.tool_calls(min(scenario.requests, scenario.load.concurrency or sys.maxsize))
        self.cpu: Processors[Work]
        self.cpu, self._scheduler = power.machine(scenario, rules, self.held_cores, self._workers)
        self.fleet = kv.fleet(scenario.system, server) if server else None
        self.backlog: list[int] = []
        """The requests in the system, as each arrival of an open loop found them."""
        self.work_s = 0.0
        self.warmup_requests = 0
        self.carried_requests, self.carried_cpu_s = 0, 0.0
        """What was done for warm-up requests after the warm-up: it belongs in throughput and utilisation."""
        self.too_large = 0

        self._scenario = scenario
        self._offering = offering
        self._sinks = sinks
        self._token_s = (server.profile.tokenize_s, server.profile.detokenize_s) if server else (0.0, 0.0)
        self._learns = self._scheduler.learns
        self._scheduler.resources.reserve(math.floor(self.held_cores + 0.5))
        if self.fleet is not None:
            self._scheduler.report(0.0, self.fleet.pressure())
        self._supplies = [Supply(entry, scenario.load.seed) for entry in scenario.classes]
        self._clock = clock = SimClock()
        self._cpu_alarm = Alarm(clock, self._cpu_finished)
        self._gpu_alarm = Alarm(clock, self._gpu_finished)
        self._policy_alarm = Alarm(clock, self._woken)
        self._scheduler.watcher = kv.keeper(scenario.system, self.fleet, clock, self._gpu_alarm)
        self._queued: dict[int, Work] = {}
        self._arrived = self._left = self._measured_left = self._calls = self._spans = 0
        self._warmup_gpu_s = 0.0
        self._window_s = math.inf

    def run(self) -> None:
        self._clock.at(self._offering.times_s[0], self._arrivals)
        # A run makes no cycles, and the collector would walk every waiting request again and again.
        collecting = gc.isenabled()
        gc.disable()
        try:
            self._clock.run()
        finally:
            if collecting:
                gc.enable()
        if self._left < self._scenario.requests:
            raise ProtocolError(f"the policy never finished {self._scenario.requests - self._left} requests")

    def gpu_busy_s(self) -> float | None:
        return None if self.fleet is None else self.fleet.busy_s(self._clock.now_s) - self._warmup_gpu_s

    def energy(self, server: Server | None, summary: dict[str, Any]) -> dict[str, Any]:
        return power.figures(self._scenario, server, self._scheduler, summary)

    def _window_open(self) -> bool:
        return self._measured_left + self.warmup_requests < self._scenario.requests

    def _arrivals(self, _: object) -> None:
        times_s, now_s = self._offering.times_s, self._clock.now_s
        while self._arrived < len(times_s) and times_s[self._arrived] <= now_s:
            self.backlog.append(self._arrived - self._left)
            self._arrive()
        if self._arrived < len(times_s):
            self._clock.at(times_s[self._arrived], self._arrivals)
        self._act()

    def _arrive(self) -> None:
        id, now_s = self._arrived, self._clock.now_s
        self._arrived += 1
        if id < self._scenario.warmup_requests or now_s < self._scenario.warmup_s:
            self.warmup_requests += 1
        elif id == self.warmup_requests:
            self._window_s = now_s
            self._warmup_gpu_s = self.fleet.busy_s(now_s) if self.fleet else 0.0
        supply = self._supplies[self._offering.classes[id]]
        supply.expect(id)
        self._scheduler.arrive(Request(id, supply.name, supply.kind, now_s))

    def _woken(self) -> None:
        if self._learns:
            load = LlmLoad()
            if self.fleet is not None:
                self.fleet.next_replica(self._clock.now_s)  # It brings them all up to date.
                self._gpu_alarm.set(self.fleet.next_s())
                load = self.fleet.pressure()
            self._scheduler.report(self._clock.now_s, load, self.cpu.busy_cores())
        self._act()

    def _act(self) -> None:
        """Carry out decisions until none makes another event."""
        again = True
        while again:
            again = False
            for decision in self._scheduler.decide(self._clock.now_s):
                if type(decision) is Start:
                    work = self._queued.pop(decision.call.id)
                    if decision.batched_calls:
                        work.batched_calls = [
                            self._queued.pop(batched_call.id) for batched_call in decision.batched_calls
                        ]
                        work.demand = as_one([each.demand for each in (work, *work.batched_calls)])
                    self._start(work)
                elif type(decision) is Admit:
                    self._admit(decision.request)
                    again = True
                elif type(decision) is Wake:
                    self._policy_alarm.set(decision.at_s)
                elif type(decision) is not Stop:  # A batch runs on when one of its requests has failed.
                    raise ProtocolError(f"a simulated request has no deadline, so {decision} cannot happen")
        self._cpu_alarm.set(self.cpu.next_s)

    def _admit(self, request: Request) -> None:
        program = self._supplies[self._offering.classes[request.id]].take(request.id)
        flight = SimRequest(request, program, request.id >= self.warmup_requests)
        if self.fleet is not None:
            for step in program.steps:
                if type(step) is LlmDemand and not self.fleet.fits(step):
                    self.too_large += 1
                    tokens = step.input_tokens + step.output_tokens
                    self._leave(flight, "rejected", f"a call of {tokens:,} tokens does not fit the KV cache")
                    return
        if not program.steps:
            self._leave(flight, "completed")
        elif program.after is None:
            self._ready(flight, 0, ())
        else:
            for index, earlier in enumerate(program.after):
                if not earlier:
                    self._ready(flight, index, ())

    def _ready(self, flight: SimRequest, index: int, after: tuple[int, ...]) -> None:
        work = Work(flight, index, after)
        demand = work.demand
        if type(demand) is Pause:
            self._clock.at(self._clock.now_s + demand.seconds, self._paused, work)
            return
        self._calls = id = self._calls + 1
        if type(demand) is not ToolDemand:
            work.call = Call(id, flight.request, "llm", "llm", tokens=demand.input_tokens)
        elif demand.batch is None:
            work.call = Call(id, flight.request, "tool", demand.name, demand.threads)
        else:
            work.call = batchable_call(id, flight.request, demand)
        self._queued[id] = work
        self._scheduler.ready(self._clock.now_s, work.call)

    def _start(self, work: Work) -> None:
        demand, now_s = work.demand, self._clock.now_s
        if type(demand) is not ToolDemand:
            cpu_s, work.text_s = (
                demand.input_tokens * self._token_s[0],
                demand.output_tokens * self._token_s[1],
            )
            if work.text_s < _SHORTEST_JOB_S:
                cpu_s, work.text_s = cpu_s + work.text_s, 0.0
            if cpu_s:
                self._compute(work, ToolDemand("tokenize", cpu_s), self._generate)
            else:
                self._generate(work, 0.0, 0.0)
        elif demand.wait_s or not demand.cpu_s:
            self._clock.at(now_s + demand.wait_s, self._waited, work)
        else:
            self._compute(work, demand, self._tool_done)

    def _compute(self, work: Work, demand: ToolDemand, then: Callable[[Work, float, float], None]) -> None:
        work.then = then
        self.work_s += demand.cpu_s
        self.cpu.add(self._clock.now_s, demand, work)

    def _paused(self, work: Work) -> None:
        self._follow(work, work.after)
        self._act()

    def _waited(self, work: Work) -> None:
        if work.demand.cpu_s:
            self._compute(work, work.demand, self._tool_done)
            self._cpu_alarm.set(self.cpu.next_s)
        else:
            self._tool_done(work, 0.0, 0.0)
            self._act()

    def _cpu_finished(self) -> None:
        spans = self._spans
        for work, cpu_s, runqueue_s in self.cpu.finish():
            work.then(work, cpu_s, runqueue_s)
        if self._spans == spans:  # No call has ended, so the scheduler has heard nothing new.
            self._cpu_alarm.set(self.cpu.next_s)
        else:
            self._act()

    def _tool_done(self, work: Work, cpu_s: float, runqueue_s: float, together: int = 1) -> None:
        if work.batched_calls:
            batch, work.batched_calls = [work, *work.batched_calls], ()
            for each in batch:
                self._tool_done(each, cpu_s / len(batch), runqueue_s, len(batch))
            return
        call, cost = work.call, Cost(cpu_s, runqueue_s, together) if self._learns else None
        self._scheduler.done(self._clock.now_s, call, cost)
        self._spans = id = self._spans + 1
        if work.flight.measured:
            assert call.start_s is not None
            times_s = call.ready_s, call.start_s, self._clock.now_s
            span = Span(
                id,
                call.request.id,
                work.after,
                "tool",
                call.name,
                "completed",
                *times_s,
                call.threads,
                cpu_s,
                runqueue_s,
            )
            if together > 1:
                span = span._replace(together=together)
            for sink in self._sinks:
                sink.add_span(span)
        elif (inside_s := self._clock.now_s - self._window_s) > 0 and self._window_open():
            assert call.start_s is not None
            self.carried_cpu_s += cpu_s * inside_s / max(inside_s, self._clock.now_s - call.start_s)
        self._follow(work, (id,))

    def _generate(self, work: Work, cpu_s: float, runqueue_s: float) -> None:
        """The host turns tokens into text while the GPU makes them, and the call ends when both are done."""
        assert self.fleet is not None
        request = work.call.request
        if request.kv_history is None and (work.demand.blocks or self._scheduler.watcher):
            request.kv_history = KvHistory(request.id, self._scheduler.sticky)
        work.cpu_s, work.parts, work.generation = cpu_s, 1, Generation(work.demand, work, request.kv_history)
        self.fleet.add(self._clock.now_s, work.generation)
        self._gpu_alarm.set(self.fleet.next_s())
        if work.text_s:
            work.parts = 2
            self._compute(work, ToolDemand("detokenize", work.text_s), self._part_done)

    def _gpu_finished(self) -> None:
        assert self.fleet is not None
        ended = self.fleet.advance(self._clock.now_s)
        self._gpu_alarm.set(self.fleet.next_s())
        if ended:
            for generation in ended:
                self._part_done(generation.owner, 0.0, 0.0)
            self._act()

    def _part_done(self, work: Any, cpu_s: float, runqueue_s: float) -> None:
        work.cpu_s += cpu_s
        work.parts -= 1
        if work.parts:
            return
        call, generation, (input_tokens, output_tokens, _, _) = work.call, work.generation, work.demand
        work.generation = None  # The two refer to each other.
        if self._learns:
            assert self.fleet is not None
            self._scheduler.done(self._clock.now_s, call, Cost(None, None, 1, input_tokens, output_tokens))
            self._scheduler.report(self._clock.now_s, self.fleet.pressure())
        else:
            self._scheduler.done(self._clock.now_s, call)
        self._spans = id = self._spans + 2
        if work.flight.measured:
            request, first_s = call.request.id, generation.first_token_s
            # By position, because this is the simulator's inner loop.
            read = None, work.cpu_s, None, input_tokens, None, generation.cached_tokens
            again: Any = None, None, None, 1, generation.recomputed_tokens if generation.known_tokens else 0
            written = None, None, None, input_tokens, output_tokens
            times_s = call.ready_s, generation.began_s, first_s
            prefill = Span(
                id - 1, request, work.after, "prefill", "llm", "completed", *times_s, *read, *again
            )
            times_s = first_s, first_s, self._clock.now_s
            decode = Span(id, request, (id - 1,), "decode", "llm", "completed", *times_s, *written)
            for sink in self._sinks:
                sink.add_span(prefill)
                sink.add_span(decode)
        self._follow(work, (id,))

    def _follow(self, work: Work, spans: tuple[int, ...]) -> None:
        flight = work.flight
        if flight.after is None:
            if work.index + 1 < len(flight.steps):
                self._ready(flight, work.index + 1, spans)
            else:
                self._leave(flight, "completed")
            return
        flight.spans[work.index] = spans
        for index in flight.followers[work.index]:
            flight.awaited[index] -= 1
            if not flight.awaited[index]:
                self._ready(flight, index, _joined([flight.spans[other] for other in flight.after[index]]))
        flight.left -= 1
        if not flight.left:
            self._leave(flight, "completed")

    def _leave(self, flight: SimRequest, status: Status, error: str | None = None) -> None:
        request = flight.request
        self._scheduler.leave(request, status)
        self._left += 1
        if flight.measured:
            times_s = request.arrival_s, request.admitted_s, self._clock.now_s
            record = RequestRecord(
                request.id, request.name, request.kind, status, *times_s, None, None, error, request.marks
            )
            for sink in self._sinks:
                sink.add_request(record)
            self._measured_left += 1
        elif status == "completed" and self._clock.now_s > self._window_s and self._window_open():
            self.carried_requests += 1
        if self._offering.closed and self._arrived < self._scenario.requests:
            self._arrive()


def _joined(groups: Sequence[tuple[int, ...]]) -> tuple[int, ...]:
    """The spans that a step waited for. Of very many, the last to end, or two fans would list every pair."""
    if len(groups) == 1:
        return groups[0]
    spans = tuple(span for group in groups for span in group)
    return spans if len(spans) <= _MOST_AWAITED else tuple(sorted(set(spans))[-_MOST_AWAITED:])

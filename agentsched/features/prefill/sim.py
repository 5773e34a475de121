"""A simulation in which prompts may be prefilled on the CPU. It extends the driver so as not to slow it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from agentsched.core.events import Cost
from agentsched.core.policy import Rules
from agentsched.features.prefill.routing import CPU_PREFILL, PrefillLimits, Router
from agentsched.gpu.generation import Generation, Prefilled
from agentsched.gpu.prefill_forecast import PrefillForecast
from agentsched.gpu.server import Server
from agentsched.gpu.size import GFLOPS, TRANSFER_GBS
from agentsched.metrics.pace import Pace
from agentsched.metrics.records import RequestRecord, Sink, Span
from agentsched.scenario.definition import Scenario
from agentsched.scenario.demand import LlmDemand, ToolDemand
from agentsched.sim.driver import Simulation
from agentsched.sim.offering import Offering
from agentsched.sim.progress import SimRequest, Work


@dataclass(slots=True, eq=False)
class _Ticket:
    """An LLM call that has been routed. `ahead` is what its CPU job changes in its prefill span."""

    generation: Generation | None = None
    ahead: dict[str, Any] | None = None

    @property
    def first_token_s(self) -> float | None:
        return None if self.generation is None else self.generation.first_token_s


class _Merging:
    """A sink that makes the next prefill span begin with the CPU job that came before it."""

    def __init__(self, sinks: Sequence[Sink]) -> None:
        self._sinks = sinks
        self.ahead: dict[str, Any] | None = None

    def add_request(self, record: RequestRecord) -> None:
        for sink in self._sinks:
            sink.add_request(record)

    def add_span(self, span: Span) -> None:
        if self.ahead is not None and span.kind == "prefill":
            span = span._replace(**self.ahead | {"cpu_s": self.ahead["cpu_s"] + span.cpu_s})
        for sink in self._sinks:
            sink.add_span(span)


class PrefillSimulation(Simulation):
    def __init__(
        self, scenario: Scenario, offering: Offering, rules: Rules, server: Server, sinks: Sequence[Sink]
    ) -> None:
        self._merging = _Merging(sinks)
        super().__init__(scenario, offering, rules, server, [self._merging])
        assert self.fleet is not None
        system = scenario.system
        placement = PrefillLimits.of(system.prefill, system.cores, system.prefill_cap, system.prefill_threads)
        self.router = Router(placement)
        self._forecast = PrefillForecast(self.fleet, system.transfer_gbs or TRANSFER_GBS)
        self._core_flops = 1e9 * (system.prefill_gflops or GFLOPS)
        self._pace = Pace(self._core_flops * system.cpu_speed * placement.threads, 1.0)
        self._tokenize_s = server.profile.tokenize_s / system.cpu_speed
        self._tickets: dict[Work, _Ticket] = {}
        self._scheduler.resources.resize(CPU_PREFILL, placement.cap)

    def _ready(self, flight: SimRequest, index: int, after: tuple[int, ...]) -> None:
        demand = flight.steps[index]
        if not isinstance(demand, LlmDemand):
            super()._ready(flight, index, after)
            return
        assert self.fleet is not None
        now_s, ticket, usage = self._clock.now_s, _Ticket(), self._scheduler.usage
        outlook = self._forecast.outlook(now_s, demand, flight.request.kv_history)
        outlook = outlook._replace(delay_s=outlook.tokens * self._tokenize_s)
        self._gpu_alarm.set(self.fleet.next_s())
        cpu_s = self._pace.of(self._forecast.size.cpu_flops(outlook.tokens))
        if self.router.route(now_s, ticket, ticket, outlook, cpu_s, usage.cores - usage.threads):
            self._calls += 1
            work = self._queued[self._calls] = Work(flight, index, after)
            work.call = self.router.placement.call(self._calls, flight.request)
            self._scheduler.ready(now_s, work.call)
        else:
            super()._ready(flight, index, after)
        self._tickets[self._queued[self._calls]] = ticket

    def _start(self, work: Work) -> None:
        if not work.call.prefill:
            super()._start(work)
            return
        self.router.began(self._tickets[work])
        cpu_s = self._forecast.size.cpu_flops(work.demand.input_tokens) / self._core_flops
        self._compute(work, ToolDemand(CPU_PREFILL, cpu_s, threads=work.call.threads), self._prefilled)

    def _prefilled(self, work: Work, cpu_s: float, runqueue_s: float) -> None:
        call, ticket, now_s = work.call, self._tickets[work], self._clock.now_s
        self._scheduler.done(now_s, call, Cost(cpu_s, runqueue_s))
        self.router.left(ticket)
        self._pace.add(self._forecast.size.cpu_flops(work.demand.input_tokens), cpu_s / call.threads)
        if CPU_PREFILL not in call.request.marks:
            call.request.marks += (CPU_PREFILL,)
        times_s = {"ready_s": call.ready_s, "start_s": call.start_s}
        ticket.ahead = {"name": CPU_PREFILL, **times_s, "threads": call.threads, "cpu_s": cpu_s}
        self._clock.at(now_s, lambda _: self._act())  # Once all that ends at this instant has.
        self._clock.at(now_s + self._forecast.transfer_s(work.demand.input_tokens), self._transferred, work)

    def _transferred(self, job: Work) -> None:
        super()._ready(job.flight, job.index, job.after)
        work = self._queued[self._calls]
        work.demand = Prefilled(*job.demand)
        self._tickets[work] = self._tickets.pop(job)
        self._act()

    def _generate(self, work: Work, cpu_s: float, runqueue_s: float) -> None:
        super()._generate(work, cpu_s, runqueue_s)
        self._tickets[work].generation = work.generation

    def _part_done(self, work: Any, cpu_s: float, runqueue_s: float) -> None:
        if work.parts == 1:
            ticket = self._tickets.pop(work)
            self.router.left(ticket)
            self._merging.ahead = ticket.ahead
        super()._part_done(work, cpu_s, runqueue_s)

"""CPU prefill in a simulated run: a call wrapper that may turn an LLM call into a CPU job and a decode.

The jobs run on the nodes that host an LLM server, each with a cap of its own. Where no node hosts one, the
server is on a machine that is not simulated, and every prompt is prefilled on the GPU.
"""

import dataclasses
from dataclasses import dataclass

from agentsched.core.events import Cost, Observer
from agentsched.core.work import Call
from agentsched.features.prefill.routing import CPU_PREFILL, PrefillLimits, Router
from agentsched.gpu.fleet import Fleet
from agentsched.gpu.generation import Prefilled
from agentsched.gpu.prefill_forecast import PrefillForecast
from agentsched.gpu.size import GFLOPS, TRANSFER_GBS
from agentsched.metrics.pace import Pace
from agentsched.scenario.demand import LlmDemand, ToolDemand
from agentsched.sim.driver import Simulation
from agentsched.sim.sim_request import Work

NO_HOST = "No node hosts an LLM server, so prefill has no effect: every prompt is prefilled on the GPU."


def attach(simulation: Simulation) -> Router | None:
    """Returns the router, or None if no prompt can go to a CPU."""
    if simulation.fleet is None or simulation.scenario.system.prefill == "gpu" or not simulation.cpus.held:
        return None
    prefill = _CpuPrefill(simulation, simulation.fleet)
    simulation.wrappers.append(prefill.wrap)
    simulation.scheduler.observe(prefill)
    return prefill.router


@dataclass(slots=True, eq=False)
class _RoutedCall:
    """An LLM step, as the router sees it."""

    work: Work

    @property
    def first_token_s(self) -> float | None:
        return None if self.work.generation is None else self.work.generation.first_token_s


class _CpuPrefill(Observer):
    def __init__(self, simulation: Simulation, fleet: Fleet) -> None:
        system, cpus = simulation.scenario.system, simulation.cpus
        mode, cap = system.prefill, system.prefill_cap
        limits = PrefillLimits.of(mode, min(node.cores for node in cpus.held), cap, system.prefill_threads)
        caps = {node.name: PrefillLimits.of(mode, node.cores, cap, limits.threads).cap for node in cpus.held}
        simulation.scheduler.resources.capacities.set_limit(CPU_PREFILL, caps)
        self.router = Router(dataclasses.replace(limits, cap=sum(caps.values())))
        self._simulation = simulation
        self._hosts = caps.keys()
        self._idle_cores = sum(max(1, node.cores - cpus.reserved(node)) for node in cpus.held)
        self._forecast = PrefillForecast(fleet, system.transfer_gbs or TRANSFER_GBS)
        self._core_flops = 1e9 * (system.prefill_gflops or GFLOPS)
        self._pace = Pace(self._core_flops * system.cpu_speed * limits.threads, 1.0)
        self._tokenize_s = fleet.profile.tokenize_s / system.cpu_speed
        self._routed: dict[Call, _RoutedCall] = {}
        """By the call that is queued or running for each: its CPU job, or its LLM call."""

    def wrap(self, work: Work) -> bool:
        demand, simulation = work.demand, self._simulation
        if not isinstance(demand, LlmDemand):
            return False
        now_s, routed = simulation.clock.now_s, _RoutedCall(work)
        outlook = self._forecast.outlook(now_s, demand, work.progress.request.kv_history)
        outlook = outlook._replace(delay_s=outlook.tokens * self._tokenize_s)
        simulation.executor.fleet_changed()
        cpu_s = self._pace.of(self._forecast.size.cpu_flops(outlook.tokens))
        if self.router.route(now_s, routed, routed, outlook, cpu_s, self._idle_cores):
            limits, flops = self.router.limits, self._forecast.size.cpu_flops(demand.input_tokens)
            work = Work(work.progress, work.index, work.after)
            work.demand = ToolDemand(CPU_PREFILL, flops / self._core_flops, threads=limits.threads)
            simulation.submit(work, limits.call)
        else:
            simulation.submit(work)
        self._routed[work.call] = routed
        return True

    def call_started(self, now_s: float, call: Call) -> None:
        if call.node in self._hosts and not call.batched:
            self._idle_cores -= call.threads
        if call.prefill:
            self.router.began(self._routed[call])

    def call_ended(self, now_s: float, call: Call, cost: Cost | None) -> None:
        if call.node in self._hosts and not call.batched:
            self._idle_cores += call.threads
        if (routed := self._routed.pop(call, None)) is None:
            return
        self.router.left(routed)
        if call.prefill and cost is not None:
            self._prefilled(now_s, call, cost.cpu_s or 0.0, routed)

    def call_withdrawn(self, now_s: float, call: Call) -> None:
        if (routed := self._routed.pop(call, None)) is not None:
            self.router.left(routed)
            if routed.work.earlier is not None:
                self._simulation.recorder.llm_part(now_s, routed.work, "cancelled")

    def _prefilled(self, now_s: float, job: Call, cpu_s: float, routed: _RoutedCall) -> None:
        work, tokens = routed.work, routed.work.demand.input_tokens
        self._pace.add(self._forecast.size.cpu_flops(tokens), cpu_s / self.router.limits.threads)
        if CPU_PREFILL not in job.request.marks:
            job.request.marks += (CPU_PREFILL,)
        times_s = {"ready_s": job.ready_s, "start_s": job.start_s}
        cpu = {"threads": job.threads, "cpu_s": cpu_s, "node": job.node or None}
        work.call, work.earlier = job, {"name": CPU_PREFILL, **times_s, **cpu}
        self._simulation.clock.at(now_s + self._forecast.transfer_s(tokens), self._transferred, routed)

    def _transferred(self, routed: _RoutedCall) -> None:
        work, simulation = routed.work, self._simulation
        if work.progress.request.state != "admitted":
            simulation.recorder.llm_part(simulation.clock.now_s, work, "cancelled")
            return
        work.demand = Prefilled(*work.demand)
        simulation.submit(work)
        self._routed[work.call] = routed
        simulation.act()

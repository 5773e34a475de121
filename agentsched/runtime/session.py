"""A cluster and an LLM back end, on which policies run one after another."""

import asyncio
import copy
import dataclasses
import importlib.metadata
import os
import platform
import sys
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from typing import Any

from agentsched.config.options import Options
from agentsched.core.policy import Policy, Rules, Setting
from agentsched.features.power.runtime import power_hook
from agentsched.features.prefill.routing import CPU_PREFILL
from agentsched.features.prefill.runtime.prefill_hook import Prefills
from agentsched.features.speculation.runtime.pattern_file import first_patterns
from agentsched.formats.results import Log
from agentsched.host import cores
from agentsched.llm.backend import Isolating
from agentsched.metrics.records import Memory, Sink
from agentsched.metrics.run_data import RunData
from agentsched.metrics.summary import Tally
from agentsched.runtime.backends import make_backend
from agentsched.runtime.driver import Driver
from agentsched.runtime.machine import Machine
from agentsched.runtime.nodes.membership import Membership
from agentsched.runtime.orders import Order, RunPlan
from agentsched.runtime.ray import daemons
from agentsched.runtime.ray.actors import Surroundings
from agentsched.runtime.sites import Site
from agentsched.runtime.tools import Tool
from agentsched.scenario.arrivals import Load


class Session:
    def __init__(
        self, options: Options, environment: dict[str, str | None], cluster: Membership | None
    ) -> None:
        self.options = options
        self.patterns = first_patterns(options)
        cpus = None if options.cores is None else options.cpus()
        surroundings = Surroundings(
            environment, [os.path.abspath(entry) for entry in sys.path], cpus, os.getcwd()
        )
        backend = make_backend(options, surroundings)
        prefills = None if options.prefill == "gpu" else Prefills(options.placement(), backend, surroundings)
        sites = [Site(options.budget, surroundings)] if cluster is None else cluster.nodes
        self.machine = Machine(sites, backend, surroundings, options.max_workers, prefills, cluster)
        self.on_cluster = cluster is not None
        self._cores = self.machine.cores

    async def close(self) -> None:
        try:
            if self.machine.prefills is not None:
                await self.machine.prefills.close()
        finally:
            await self.machine.backend.close()

    def isolate_prompt_caches(self) -> None:
        """Call this before the first of several runs. Those on a server then get a nonce in their prompts."""
        if isinstance(self.machine.backend, Isolating):
            self.machine.backend.isolate_prompt_caches()

    def environment(self) -> dict[str, Any]:
        return {
            "agentsched": importlib.metadata.version("agentsched"),
            "python": platform.python_version(),
            "platform": platform.platform(),
            **self.options.recorded(),
            "cores": self._cores,
            "affinity": self.machine.surroundings.cpus or cores.allowed_cpus(),
            "cpu_quota": cores.cpu_quota(),
            **(self.machine.prefills.settings() if self.machine.prefills else {}),
            "speculate": self.patterns is not None,
            "speculate_from": self.options.speculate_from and os.path.abspath(self.options.speculate_from),
            **power_hook.describe(self.options),
            **self.machine.backend.settings(),
            # A profile's own name does not lead back to its file.
            **(
                {"gpu": os.path.abspath(path)}
                if (path := self.options.profile) and os.path.isfile(path)
                else {}
            ),
        }

    @asynccontextmanager
    async def driver(
        self, rules: Rules, sinks: Sequence[Sink], max_queue: int | None = None
    ) -> AsyncIterator[Driver]:
        """Each driver has new workers, so that no policy gains from what another left in their caches."""
        with power_hook.open_power(self.options, self.machine.backend, metered=not self.on_cluster) as opened:
            driver = Driver(self.machine, rules, sinks, opened, max_queue, copy.deepcopy(self.patterns))
            try:
                yield driver
            finally:
                await driver.close()
                if driver.speculator is not None:
                    driver.speculator.store(sink for sink in sinks if isinstance(sink, Log))

    async def warm(
        self, driver: Driver, rules: Rules, tools: Sequence[Tool[..., Any]], uses_llm: bool, requests: int
    ) -> None:
        work = [asyncio.ensure_future(driver.calls.pools.warm(tools, rules, requests))]
        if uses_llm or self.options.llm or self.options.model or self.machine.prefills:
            work.append(asyncio.ensure_future(self.machine.backend.open()))
        try:
            await asyncio.gather(*work)
        finally:
            for task in work:
                task.cancel()
            await asyncio.wait(work)
        if driver.speculator is not None:
            await driver.speculator.warm(tools)
        if self.machine.prefills is not None:
            await self.machine.prefills.open()  # Last, because it times the engine.

    async def run(
        self,
        policy: Policy,
        plan: RunPlan,
        sinks: Sequence[Sink] = (),
        warmed: Callable[[], None] | None = None,
    ) -> RunData:
        rules = policy.build(Setting(self.machine.cores, plan.load.batch))
        tally, memory = Tally(), Memory()
        async with self.driver(rules, [tally, memory, *sinks]) as driver:
            at_once = min(len(plan.orders), plan.load.concurrency or len(plan.orders))
            with daemons.stopping_if_one_dies():
                await self.warm(driver, rules, plan.tools, plan.uses_llm, at_once)
                await driver.power.start_meters()
                if warmed is not None:
                    warmed()
                first_cores = self.machine.cores
                await _offer(driver, plan.orders, plan.load)
            summary = self.summary(driver, policy, rules, tally)
        if first_cores != self._cores:
            summary["notes"].append(
                f"Nodes came or went before {policy.name} began, "
                f"so the cores were {first_cores} and not {self._cores}."
            )
        requests = sorted(memory.requests, key=lambda record: record.id)
        environment = self.environment() | {"requests": len(requests), **dataclasses.asdict(plan.load)}
        return RunData(summary, environment, requests, memory.spans)

    def summary(self, driver: Driver, policy: Policy, rules: Rules, tally: Tally) -> dict[str, Any]:
        backend, pools, prefills = self.machine.backend, driver.calls.pools, self.machine.prefills
        waits = {
            name: count
            for name, count in driver.scheduler.resources.worker_waits.items()
            if name != CPU_PREFILL
        }
        roster, origin_s = driver.roster, driver.clock.origin_s
        cores = roster.mean_cores(origin_s) if roster else self.machine.cores
        summary = tally.summary(policy.name, backend.basis, cores, backend.gpu_busy_s())
        notes = [*backend.notes(), *(prefills.notes() if prefills else ()), *rules.notes]
        notes += self.options.notes([policy])
        notes += roster.notes(origin_s) if roster else []
        if waits:
            calls = ", ".join(f"{count} of {name}" for name, count in waits.items())
            cause = (
                f"{pools.limited_by} allows no more" if pools.limited_by else "workers were still starting"
            )
            notes.append(f"Workers limited {policy.name}: calls waited for one ({calls}), because {cause}.")
        ledger = driver.speculator.ledger if driver.speculator else None
        notes += [ledger.note(policy.name)] if ledger else []
        if driver.lag.suspect:
            notes.append(driver.lag.note(policy.name))
        if driver.sink_error is not None:
            notes.append(f"Some records could not be stored: {driver.sink_error}")
        workers = {
            "count": pools.workers or pools.workers_at_close,
            "limited": bool(waits),
            "calls_that_waited": dict(waits),
        }
        summary["prefill"] = prefills.figures() if prefills else None
        learned = rules.learner.explain() if rules.learner else None
        energy, energy_notes = driver.power.figures(summary, cores)
        return summary | {
            **energy,
            "limits": dict(rules.limits),
            "learned": learned,
            "speculation": ledger.figures() if ledger else None,
            "workers": workers,
            "nodes": roster.figures(origin_s) if roster else None,
            "driver_lag": driver.lag.figures(),
            "notes": [*notes, *energy_notes],
        }


async def _offer(driver: Driver, orders: Sequence[Order], load: Load) -> None:
    """Bring in every request at its time, and wait for all. A late driver does not move an arrival."""
    landed: asyncio.Queue[float] = asyncio.Queue()

    def arrive(id: int, arrival_s: float) -> None:
        flight = driver.arrive(id, orders[id], arrival_s)
        flight.landed.add_done_callback(lambda _: landed.put_nowait(driver.clock.now_s()))

    times_s = load.times_s(len(orders))
    driver.clock.restart()
    for id, arrival_s in enumerate(times_s):
        if arrival_s > driver.clock.now_s():
            driver.act()
            await asyncio.sleep(arrival_s - driver.clock.now_s())
        arrive(id, arrival_s)
    driver.act()
    for id in range(len(times_s), len(orders) + len(times_s)):
        left_s = await landed.get()
        if id < len(orders):
            arrive(id, left_s)
            driver.act()
    await driver.calls.drain()

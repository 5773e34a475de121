"""From a scenario and a policy to a result."""

import dataclasses
import functools
import math
import statistics
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar, overload

from agentsched.config.sim_options import SourceOptions
from agentsched.core.errors import InputError
from agentsched.core.policy import Policy, Rules, Setting
from agentsched.features.power import sim as power
from agentsched.features.prefill.sim import PrefillSimulation
from agentsched.gpu.server import Server
from agentsched.metrics.records import Memory, Sink
from agentsched.metrics.run_data import RunData
from agentsched.metrics.summary import Tally
from agentsched.scenario.definition import Scenario
from agentsched.sim.cluster import ClusterSimulation
from agentsched.sim.driver import Simulation
from agentsched.sim.offering import Offering, offer
from agentsched.sim.overload import in_doubt, sign_of_overload

T = TypeVar("T")
_PROBE_REQUESTS = 4000


def simulate(scenario: Scenario, policy: Policy, seeds: int = 1, sinks: Sequence[Sink] = ()) -> RunData:
    """The run with the scenario's seed. With more `seeds`, its summary also has confidence intervals."""
    server = _server(scenario)
    # A user's governor may not choose the same a second time, so its records cannot be made later.
    kept = [] if isinstance(scenario.dvfs, str) else [Memory()]
    summary = _summarise(scenario, policy, server, [*sinks, *kept])
    if seeds > 1:
        loads = (
            dataclasses.replace(scenario.load, seed=scenario.load.seed + step) for step in range(1, seeds)
        )
        others = [_summarise(dataclasses.replace(scenario, load=load), policy, server, ()) for load in loads]
        summary["seeds"] = _across([summary, *others])
        if all(other["latency_s"] == summary["latency_s"] for other in others):
            summary["seeds"] |= {
                "latency_s": dict.fromkeys(summary["seeds"]["latency_s"]),
                "throughput_rps": None,
                "classes": {},
            }
            summary["notes"].append(
                "Nothing here is random, so seeds give no interval. --rate draws arrivals."
            )
        elif not summary["overloaded"] and (count := summary["seeds"]["overloaded"]):
            summary["notes"].append(f"{policy.name} is overloaded with {count} of the {seeds} seeds.")

    @functools.cache
    def records() -> Memory:
        memory = kept[0] if kept else Memory()
        if not kept:
            _summarise(scenario, policy, server, [memory])
        memory.requests.sort(key=lambda record: record.id)
        return memory

    return RunData(
        summary,
        _environment(scenario, server),
        _Later(lambda: records().requests),
        _Later(lambda: records().spans),
    )


class _Later(Sequence[T]):
    """Records that are made when first read, by running the simulation again. Most are never read."""

    def __init__(self, make: Callable[[], list[T]]) -> None:
        self._make = make

    @overload
    def __getitem__(self, index: int) -> T: ...
    @overload
    def __getitem__(self, index: slice) -> list[T]: ...
    def __getitem__(self, index: int | slice) -> T | list[T]:
        return self._make()[index]

    def __len__(self) -> int:
        return len(self._make())

    def __iter__(self) -> Iterator[T]:
        return iter(self._make())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and self._make() == list(other)

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (self._make(),)


def _server(scenario: Scenario) -> Server | None:
    system = scenario.system
    if not any(entry.uses_llm for entry in scenario.classes):
        return None
    limits = {
        name: getattr(system, name) for name in ("max_seqs", "max_batch_tokens", "kv_tokens", "prefix_cache")
    }
    nodes = system.members
    if system.remote_llm or (nodes and not any(node.lasts for node in nodes)):
        limits |= {"host_cores": 0.0, "tokenize_s": 0.0, "detokenize_s": 0.0}
    return Server.of(system.gpu, system.gpus, system.gpu_speed, **limits)


def _simulation(
    scenario: Scenario, offering: Offering, rules: Rules, server: Server | None, sinks: Sequence[Sink]
) -> Simulation:
    if scenario.system.members:
        return ClusterSimulation(scenario, offering, rules, server, sinks)
    if server is None or scenario.system.prefill == "gpu":
        return Simulation(scenario, offering, rules, server, sinks)
    return PrefillSimulation(scenario, offering, rules, server, sinks)


def _summarise(
    scenario: Scenario, policy: Policy, server: Server | None, sinks: Sequence[Sink]
) -> dict[str, Any]:
    cores, offering, tally = scenario.system.total_cores, offer(scenario), Tally()
    rules = policy.build(Setting(cores, offering.batch))
    simulation = _simulation(scenario, offering, rules, server, [tally, *sinks])
    simulation.run()
    if simulation.warmup_requests == scenario.requests:
        raise InputError(
            f"all {scenario.requests} requests arrive during the warm-up, so none is left to measure"
        )

    notes = [*scenario.notes, *rules.notes, *(simulation.fleet.notes() if simulation.fleet else ())]
    sign = _overload(scenario, policy, server, simulation, offering)
    if sign:
        notes.append(f"{policy.name} is overloaded: {sign}. Its latencies depend on the length of the run.")
    if simulation.too_large and server:
        kv_tokens = server.profile.kv_tokens
        notes.append(f"{simulation.too_large:,} requests were rejected: they exceed {kv_tokens:,} KV tokens.")
    cluster = simulation if isinstance(simulation, ClusterSimulation) else None
    if cluster:
        notes += cluster.notes()
    elif simulation.held_cores >= cores:
        notes.append(
            f"The LLM server holds {simulation.held_cores:g} of the {cores} cores, and tools share them."
        )
    if simulation.warmup_requests:
        notes.append("Requests that arrived during the warm-up are in no count and no latency.")
    router = simulation.router if isinstance(simulation, PrefillSimulation) else None
    if router:
        notes.append(router.note())
    present = cluster.mean_cores() if cluster else cores
    summary = tally.summary(policy.name, "simulated", present, simulation.gpu_busy_s())
    if makespan_s := summary["makespan_s"]:
        summary["throughput_rps"] += simulation.carried_requests / makespan_s
        if summary["utilization"]["cpu"] is not None:
            summary["utilization"]["cpu"] += simulation.carried_cpu_s / present / makespan_s
    return summary | {
        **simulation.energy(server, summary),
        "limits": dict(rules.limits),
        "learned": rules.learner.explain() if rules.learner else None,
        "overloaded": sign is not None,
        "warmup_requests": simulation.warmup_requests,
        "preemptions": simulation.fleet.preemptions if simulation.fleet else None,
        "prefill": router.figures() if router else None,
        "nodes": cluster.figures() if cluster else None,
        "notes": notes,
    }


def _overload(
    scenario: Scenario, policy: Policy, server: Server | None, simulation: Simulation, offering: Offering
) -> str | None:
    if offering.closed or offering.batch:
        return None
    peak_rate = (
        simulation.lasting_rate() if isinstance(simulation, ClusterSimulation) else simulation.cpu.peak_rate()
    )
    if not peak_rate:  # With no node left, requests fail and do not queue.
        return None
    sign = sign_of_overload(simulation.backlog, simulation.work_s / (peak_rate * offering.times_s[-1]))
    settled = all(node.lasts for node in scenario.system.members)
    steady = settled and scenario.arrivals_s is None and not scenario.phases
    if sign or not steady or scenario.requests >= _PROBE_REQUESTS or not in_doubt(simulation.backlog):
        return sign
    # A short run cannot tell a GPU that is filling its batches from one that is falling behind.
    longer = dataclasses.replace(scenario, requests=_PROBE_REQUESTS)
    offering = offer(longer)
    probe = _simulation(longer, offering, policy.build(Setting(scenario.system.total_cores)), server, ())
    probe.run()
    sign = _overload(longer, policy, server, probe, offering)
    return sign and f"over {_PROBE_REQUESTS:,} requests, {sign}"


def _environment(scenario: Scenario, server: Server | None) -> dict[str, Any]:
    environment = {
        "source": scenario.source,
        **{name: value for name, value in scenario.given.items() if name in SourceOptions.model_fields},
        **dict(scenario.system),
        "cores": scenario.system.total_cores,
        "requests": scenario.requests,
        **dataclasses.asdict(scenario.load),
        **power.settings(scenario),
        "attention": None,
    }
    if isinstance(scenario.system.nodes, tuple):
        environment["nodes"] = [node._asdict() for node in scenario.system.members]
    if server is None:
        return environment | {"gpu": None, "gpus": None}
    profile = server.profile
    limits = {
        name: getattr(profile, name) for name in ("max_seqs", "max_batch_tokens", "kv_tokens", "prefix_cache")
    }
    return (
        environment
        | limits
        | {"gpu": scenario.system.gpu or profile.name, "gpus": server.replicas * profile.gpus}
    )


def _across(runs: Sequence[dict[str, Any]]) -> dict[str, Any]:
    def latency(parts: Sequence[dict[str, Any]]) -> dict[str, Any]:
        totals = [part["latency_s"]["total"] for part in parts]
        return {key: _interval([total[key] for total in totals]) for key in totals[0]}

    names = sorted({name for run in runs for name in run["classes"]})
    return {
        "count": len(runs),
        "confidence": 0.95,
        "overloaded": sum(run["overloaded"] for run in runs),
        "latency_s": latency(runs),
        "throughput_rps": _interval([run["throughput_rps"] for run in runs]),
        "classes": {
            name: latency([run["classes"][name] for run in runs if name in run["classes"]]) for name in names
        },
    }


def _interval(values: Sequence[float | None]) -> dict[str, float] | None:
    """Student's interval for the mean over independent runs."""
    from scipy.special import stdtrit

    known = [value for value in values if value is not None]
    if len(known) < 2:
        return None
    mean = statistics.fmean(known)
    half = float(stdtrit(len(known) - 1, 0.975)) * statistics.stdev(known) / math.sqrt(len(known))
    return {"mean": mean, "low": mean - half, "high": mean + half}

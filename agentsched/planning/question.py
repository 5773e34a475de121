"""What the planner is asked: the targets, the choices that are open, and what each costs."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from agentsched import policies
from agentsched.config.plan_options import CORES_A_GPU, SOUGHT_CORES, SOUGHT_GPUS, PlanOptions
from agentsched.config.policy_options import PolicyOptions
from agentsched.core.errors import InputError, check_amount, unknown
from agentsched.core.policy import Policy
from agentsched.gpu.profile import GpuProfile
from agentsched.gpu.server import Server
from agentsched.scenario.definition import Scenario
from agentsched.sim import sources

ALL = "*"
"""In place of a class: all requests together."""


class SystemChoice(NamedTuple):
    """Hardware under a load. `cores` are each node's, and `rate` is None for a batch or a closed loop."""

    cores: int
    gpus: int
    rate: float | None


@dataclass(frozen=True, kw_only=True)
class Question:
    """`gpus` holds whole replicas only, or 0 alone if no request calls an LLM."""

    scenario: Scenario
    targets_s: Mapping[str, float]
    policies: Sequence[Policy | str]
    caps: Mapping[str, Any]
    cores: range
    gpus: range
    profile: GpuProfile | None
    core_price: float
    gpu_price: float
    priced: bool
    seeks_rate: bool
    requests: int | None
    unused: Sequence[str]
    """The notes on options that have no effect, which are also among the scenario's."""

    @property
    def nodes(self) -> int:
        """They are equal, and all stay."""
        return len(self.scenario.system.members) or 1

    def cost(self, point: SystemChoice) -> float:
        return round(self.nodes * point.cores * self.core_price + point.gpus * self.gpu_price, 12)

    def rank(self, point: SystemChoice) -> tuple[float, float, int]:
        """The lower, the better an answer."""
        return -(point.rate or 0.0), self.cost(point), point.gpus

    def held_cores(self, gpus: int) -> float:
        """What the LLM servers keep for themselves."""
        if self.profile is None or self.scenario.system.remote_llm:
            return 0.0
        return gpus // self.profile.gpus * self.profile.host_cores


def ask(
    source: sources.Source,
    p90: float | Mapping[str, float],
    policy: Policy | str | Sequence[Policy | str] | None,
    options: PlanOptions,
) -> Question:
    caps = options.given(PolicyOptions)
    scenario = _on_equal_nodes(sources.scenario_for(source, options, sought=("cores", "gpus")))
    unused = sources.unused_notes(scenario, PlanOptions)
    most_cores = max(1, SOUGHT_CORES // (len(scenario.system.members) or 1))
    seeks_rate = options.cores is not None and not (options.rate or options.concurrency)
    if seeks_rate and options.max_gpus:
        raise InputError(
            "with cores and no load, the highest rate is sought for fixed hardware: "
            "give gpus in place of max_gpus, or give a rate"
        )

    profile, gpus = None, range(1)
    if any(entry.uses_llm for entry in scenario.classes):
        fixed = options.gpus or (scenario.system.gpus if seeks_rate else None)
        server = Server.of(
            scenario.system.gpu or scenario.fitted_gpu, fixed, max_seqs=scenario.system.max_seqs
        )
        profile, least = server.profile, server.replicas * server.profile.gpus
        most = least if fixed or seeks_rate else options.max_gpus or max(SOUGHT_GPUS, least)
        if most < least:
            raise InputError(f"a replica of {profile.name} takes {least} GPUs, and max_gpus is {most}")
        gpus = range(least, most + 1, profile.gpus)

    core_price = options.core_price or (options.gpu_price or CORES_A_GPU) / CORES_A_GPU
    return Question(
        scenario=dataclasses.replace(scenario, policies=(), caps={}, notes=[*scenario.notes, *unused]),
        targets_s=_targets_s(p90, scenario),
        policies=_policies(policy, caps, scenario),
        caps=caps,
        cores=range(options.cores or 1, (options.cores or options.max_cores or most_cores) + 1),
        gpus=gpus,
        profile=profile,
        core_price=core_price,
        gpu_price=options.gpu_price or core_price * CORES_A_GPU,
        priced=bool(options.core_price or options.gpu_price),
        seeks_rate=seeks_rate,
        requests=options.requests,
        unused=unused,
    )


def _on_equal_nodes(scenario: Scenario) -> Scenario:
    system = scenario.system
    if not isinstance(system.nodes, tuple):
        return scenario
    count = sum(node.is_there(0.0) for node in system.nodes)
    note = (
        f"The source lists its nodes. The plan is for as many as it starts with, {count:,}, "
        "all of one size and speed, of which none joins or dies."
    )
    system = system.model_copy(update={"nodes": count})
    return dataclasses.replace(scenario, system=system, notes=[*scenario.notes, note])


def _targets_s(p90: float | Mapping[str, float], scenario: Scenario) -> dict[str, float]:
    targets_s = dict(p90) if isinstance(p90, Mapping) else {ALL: p90}
    if not targets_s or None in targets_s.values():
        raise InputError("p90 must give a target in seconds")
    names = {entry.name for entry in scenario.classes}
    for name, target_s in targets_s.items():
        check_amount("p90" if name == ALL else f"the p90 of {name}", target_s)
        if name != ALL and name not in names:
            raise unknown("class", str(name), names)
    return {name: float(target_s) for name, target_s in targets_s.items()}


def _policies(
    policy: Policy | str | Sequence[Policy | str] | None, caps: Mapping[str, Any], scenario: Scenario
) -> list[Policy | str]:
    """In order of preference. By default, those that could make a difference and can honour the `caps`."""
    chosen: list[Policy | str]
    if policy is None:
        kinds = {entry.kind for entry in scenario.classes}
        useful = ["auto", "fcfs"] if kinds == {"gpu"} else ["auto", "per-core", "fcfs", "comb"]
        useful += ["mas"] * (len(kinds) > 1)
        capped = [name for name in policies.known() if all(name in policies.taking(cap) for cap in caps)]
        chosen = [*([name for name in useful if name in capped] or capped or useful)]
    elif isinstance(policy, str):
        chosen = [*dict.fromkeys(name.strip().lower() for name in policy.split(","))]
    else:
        chosen = list(policy) if isinstance(policy, Sequence) else [policy]
    if not chosen:
        raise InputError("policy must name at least one")
    for each in chosen:
        policies.resolve(each, **caps)
    for cap in caps:
        if not any(each in policies.taking(cap) for each in chosen):
            raise InputError(f"{cap} is an option of none of the policies that are given by name")
    return chosen

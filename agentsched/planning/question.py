"""What the planner is asked: the targets, the choices that are open, and what each costs."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from agentsched import policies
from agentsched.core.errors import InputError, check_amount, check_count, unknown
from agentsched.core.policy import Policy
from agentsched.formats.scenario_file import CAPS, check_system
from agentsched.gpu.profile import GpuProfile
from agentsched.gpu.server import Server
from agentsched.scenario.definition import Scenario
from agentsched.sim import sources

ALL = "*"
"""In place of a class: all requests together."""
MAX_CORES = 4096
MAX_GPUS = 64
CORES_A_GPU = 50.0
"""What a GPU is assumed to cost in cores, as at $2 and $0.04 an hour."""
_PRICES = (1e-9, 1e12)


class Limits(NamedTuple):
    cores: int | None
    gpus: int | None
    max_cores: int | None
    max_gpus: int | None
    core_price: float | None
    gpu_price: float | None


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
    limits: Limits,
    settings: Mapping[str, Any],
) -> Question:
    settings = {name: value for name, value in settings.items() if value is not None}
    caps = {name: settings.pop(name) for name in (*CAPS, "without") if name in settings}
    reading = {name: settings.pop(name, None) for name in ("max_gap_s", "cpu_share")}
    _check(limits)
    scenario = _on_equal_nodes(sources.adjust(sources.read_source(source, **reading), **settings))
    most_cores = max(1, MAX_CORES // (len(scenario.system.members) or 1))
    seeks_rate = limits.cores is not None and not {"rate", "concurrency"} & set(settings)
    if seeks_rate and limits.max_gpus:
        raise InputError(
            "with cores and no load, the highest rate is sought for fixed hardware: "
            "give gpus in place of max_gpus, or give a rate"
        )

    profile, gpus = None, range(1)
    if any(entry.uses_llm for entry in scenario.classes):
        fixed = limits.gpus or (scenario.system.gpus if seeks_rate else None)
        server = Server.of(scenario.system.gpu, fixed, max_seqs=scenario.system.max_seqs)
        profile, least = server.profile, server.replicas * server.profile.gpus
        most = least if fixed or seeks_rate else limits.max_gpus or max(MAX_GPUS, least)
        if most < least:
            raise InputError(f"a replica of {profile.name} takes {least} GPUs, and max_gpus is {most}")
        gpus = range(least, most + 1, profile.gpus)

    core_price = limits.core_price or (limits.gpu_price or CORES_A_GPU) / CORES_A_GPU
    return Question(
        scenario=dataclasses.replace(scenario, policies=(), caps={}),
        targets_s=_targets_s(p90, scenario),
        policies=_policies(policy, caps, scenario),
        caps=caps,
        cores=range(limits.cores or 1, (limits.cores or limits.max_cores or most_cores) + 1),
        gpus=gpus,
        profile=profile,
        core_price=core_price,
        gpu_price=limits.gpu_price or core_price * CORES_A_GPU,
        priced=bool(limits.core_price or limits.gpu_price),
        seeks_rate=seeks_rate,
        requests=settings.get("requests"),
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
    system = dataclasses.replace(system, nodes=count)
    return dataclasses.replace(scenario, system=system, notes=[*scenario.notes, note])


def _check(limits: Limits) -> None:
    for name, value in limits._asdict().items():
        (check_amount if name.endswith("price") else check_count)(name, value)
        if name.endswith("price") and value is not None and not _PRICES[0] <= value <= _PRICES[1]:
            raise InputError(f"{name} must be from {_PRICES[0]:g} to {_PRICES[1]:g}: choose another unit")
    for name in ("cores", "gpus"):
        fixed, most = getattr(limits, name), getattr(limits, f"max_{name}")
        if fixed and most:
            raise InputError(f"give {name} or max_{name}, not both")
        if fixed or most:
            check_system({name: fixed or most}, "settings")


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
        capped = [name for name in policies.known() if caps.keys() <= _options(name)]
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
        if not any(isinstance(each, str) and cap in _options(each) for each in chosen):
            raise InputError(f"{cap} is an option of none of the policies that are given by name")
    return chosen


def _options(name: str) -> set[str]:
    return {field.name for field in dataclasses.fields(policies.known()[name])}

"""Scenario files. docs/scenarios.md describes the format."""

import os
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from agentsched.core.errors import InputError, unknown
from agentsched.core.work import KINDS, Kind
from agentsched.features.kv import KV_RULES
from agentsched.features.power.governors import governor_for
from agentsched.features.power.power_model import PowerModel
from agentsched.features.prefill.routing import MODES
from agentsched.formats.fields import Fields
from agentsched.formats.scenario_nodes import MAX_CORES, read_nodes
from agentsched.formats.scenario_steps import read_steps
from agentsched.formats.toml import read_toml
from agentsched.scenario.arrivals import MAX_REQUESTS, Load
from agentsched.scenario.definition import Phase, Scenario, System
from agentsched.scenario.sampling import MAX_STEPS, SampledClass, ToolStep, leaves, usual_steps

FORMAT = 1
DEFAULT_REQUESTS = 1000


def _one_of(known: Sequence[str], fields: Fields, key: str) -> str:
    if (word := fields.text(key)) not in known:
        raise InputError(f"{fields.where}: {unknown(key, word, known)}")
    return word


_Reader = Callable[[Fields, str], Any]
_POSITIVE: _Reader = partial(Fields.number, least=1e-6, most=1e6)
_SYSTEM: dict[str, _Reader] = {
    "cores": partial(Fields.whole, most=MAX_CORES),
    "nodes": read_nodes,
    "cpu_speed": _POSITIVE,
    "smt": partial(Fields.number, least=1, most=2),
    "contention": partial(Fields.number, most=100),
    "memory_bandwidth": _POSITIVE,
    "background_cores": Fields.number,
    "idle_worker_cores": partial(Fields.number, most=1),
    "gpu": Fields.text,
    "gpus": partial(Fields.whole, most=10_000),
    "gpu_speed": _POSITIVE,
    "remote_llm": Fields.flag,
    "max_seqs": Fields.whole,
    "max_batch_tokens": Fields.whole,
    "kv_tokens": Fields.whole,
    "prefix_cache": Fields.flag,
    "kv": partial(_one_of, KV_RULES),
    "kv_core_wait": Fields.flag,
    "prefill": partial(_one_of, MODES),
    "prefill_cap": Fields.whole,
    "prefill_threads": Fields.whole,
    "prefill_gflops": _POSITIVE,
    "transfer_gbs": _POSITIVE,
}
_ARRIVALS: dict[str, _Reader] = {
    "rate": partial(Fields.number, least=1e-6),
    "concurrency": Fields.whole,
    "seed": partial(Fields.whole, least=0),
}
_WINDOW: dict[str, _Reader] = {
    "mix_every": Fields.whole,
    "warmup_s": Fields.number,
    "warmup_requests": partial(Fields.whole, least=0),
}
CAPS: dict[str, _Reader] = {
    "b_cap": Fields.whole,
    "overlap_s": Fields.number,
    "n_max": Fields.whole,
    "e_cap_cpu": Fields.whole,
    "e_cap_gpu": Fields.whole,
    "e_cap_shared": partial(Fields.whole, least=0),
}


def read_scenario(path: Path) -> Scenario:
    document = read_toml(path, named=("shares", "mixes"), words=("kind", "kv", "prefill", "dvfs"))
    try:
        return parse_scenario(document, str(path), path.parent)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def parse_scenario(document: Mapping[str, Any], source: str, folder: Path) -> Scenario:
    """`folder` is where a GPU profile with a relative path is looked for first."""
    version = document.get("format")
    if type(version) is not int or version != FORMAT:
        problem = "it has no format" if version is None else f"its format is {version!r:.40}"
        raise InputError(f"{problem}, and this version of agentsched reads scenarios with format = {FORMAT}")
    top = Fields(document, "the scenario", ("format", "note", "system", "load", "policy", "power", "class"))
    classes = [_class(entry, number) for number, entry in enumerate(top.items("class"), 1)]
    names = [entry.name for entry in classes]
    for name, count in Counter(names).items():
        if count > 1:
            raise InputError(f"two classes are named {name!r}")
    if not any(entry.share for entry in classes):
        raise InputError("every class has a share of 0")

    load = Fields(document.get("load", {}), "[load]", ("requests", "phases", "mixes", *_ARRIVALS, *_WINDOW))
    if "phases" in load and ("rate" in load or "concurrency" in load):
        raise InputError("[load]: phases set the rate themselves, so leave out rate and concurrency")
    policy = Fields(document.get("policy", {}), "[policy]", ("name", *CAPS))
    return Scenario(
        source=source,
        system=_system(top.raw("system"), folder),
        classes=classes,
        requests=load.whole("requests", most=MAX_REQUESTS) if "requests" in load else DEFAULT_REQUESTS,
        load=Load(**_read(load, _ARRIVALS)),
        phases=_phases(load, names) if "phases" in load else (),
        mixes=[_shares(mix, "[load] mixes", names) for mix in load.items("mixes")] if "mixes" in load else (),
        policies=policy.text("name").split(",") if "name" in policy else (),
        caps=_read(policy, CAPS),
        idempotent=_idempotent(classes),
        notes=[top.text("note")] if "note" in top else [],
        **_read(load, _WINDOW),
        **_power(document.get("power", {})),
    )


def check_system(values: Mapping[str, Any], where: str) -> dict[str, Any]:
    """Settings of a `System`, held to the same bounds as in a file."""
    return _read(Fields(values, where, _SYSTEM), _SYSTEM)


def check_caps(values: Mapping[str, Any], where: str) -> dict[str, Any]:
    return _read(Fields(values, where, CAPS), CAPS)


def _read(fields: Fields, readers: Mapping[str, _Reader]) -> dict[str, Any]:
    return {key: read(fields, key) for key, read in readers.items() if key in fields}


def _system(table: Any, folder: Path) -> System:
    values = check_system(table, "[system]")
    if isinstance(nodes := values.get("nodes"), tuple) and all(node.cores for node in nodes):
        values.setdefault("cores", nodes[0].cores)
    if "cores" not in values:
        raise InputError("[system] needs cores")
    if "gpu" in values and os.path.isfile(folder / values["gpu"]):
        values["gpu"] = str((folder / values["gpu"]).absolute())
    return System(**values)


def _idempotent(classes: Sequence[SampledClass]) -> frozenset[str]:
    steps = (step for entry in classes for step in leaves(entry.steps))
    return frozenset(step.name for step in steps if isinstance(step, ToolStep) and step.idempotent)


def _power(table: Any) -> dict[str, Any]:
    names = list(vars(PowerModel()))
    fields = Fields(table, "[power]", ("dvfs", "dvfs_target_s", *names))
    dvfs = fields.text("dvfs") if "dvfs" in fields else "off"
    target_s = fields.number("dvfs_target_s", above=0) if "dvfs_target_s" in fields else None
    values = _read(fields, dict.fromkeys(names, Fields.number))
    try:
        governor_for(dvfs, target_s)
        return {"power": PowerModel(**values), "dvfs": dvfs, "dvfs_target_s": target_s}
    except InputError as error:
        raise InputError(f"[power]: {error}") from None


def _class(table: object, number: int) -> SampledClass:
    entry = Fields(table, f"class {number}", ("name", "share", "kind", "deadline_s", "steps"))
    name = entry.text("name")
    entry.where = f"class {name!r}"
    steps = read_steps(entry.raw("steps"), entry.where)
    if (usual := usual_steps(steps)) > MAX_STEPS:
        raise InputError(
            f"{entry.where}: a request would have {usual:.6g} steps, over the limit of {MAX_STEPS:,}"
        )
    kind: Kind = "cpu" if any(isinstance(step, ToolStep) for step in leaves(steps)) else "gpu"
    if "kind" in entry:
        kind = entry.raw("kind")
        if kind not in KINDS:
            raise InputError(f"{entry.where}: {unknown('kind', str(kind), KINDS)}")
    share = entry.number("share") if "share" in entry else 1.0
    deadline_s = entry.number("deadline_s") if "deadline_s" in entry else None
    return SampledClass(number, name, kind, share, steps, "kind" in entry, deadline_s)


def _phases(load: Fields, names: Sequence[str]) -> list[Phase]:
    phases = []
    for number, table in enumerate(load.items("phases"), 1):
        phase = Fields(table, f"[load] phase {number}", ("duration_s", "rate", "shares"))
        shares = _shares(phase.raw("shares"), phase.where, names) if "shares" in phase else None
        phases.append(Phase(phase.number("duration_s", above=0), phase.number("rate"), shares))
    if sum(phase.rate * phase.duration_s for phase in phases) < 1:
        raise InputError(
            "[load]: the phases together bring less than one request; raise a rate or a duration"
        )
    return phases


def _shares(table: object, where: str, names: Sequence[str]) -> list[float]:
    fields = Fields(table, where, names)
    shares = [fields.number(name) if name in fields else 0.0 for name in names]
    if not any(shares):
        raise InputError(f"{where}: no class has a share above 0")
    return shares

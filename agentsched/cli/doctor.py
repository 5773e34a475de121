"""Print what this machine offers: cores, caches, instruction set, clock control and energy counters."""

import dataclasses
import json
import platform
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from agentsched.analysis.text_table import printable
from agentsched.cli import flags
from agentsched.core.errors import InputError
from agentsched.features.power.runtime import cpufreq, throttle
from agentsched.host import cores, energy_counters, memory, processor
from agentsched.host.root import host_root

Part = Mapping[str, Any]


def main(argv: Sequence[str]) -> int:
    parser = flags.Parser("doctor", __doc__)
    parser.add_argument("--json", action="store_true", help="print the findings as JSON")
    args = parser.parse_args(argv)
    report = examine(host_root())
    print(json.dumps(report, indent=2) if args.json else render(report))
    return 0


def examine(root: Path) -> dict[str, Any]:
    """Read the machine's properties, without changing anything."""
    cpus = cores.allowed_cpus()
    return {
        "format": 1,
        "processor": processor.model(root),
        "cores": {
            "usable": cores.usable_cores(root),
            "affinity": cpus,
            "quota": cores.cpu_quota(root),
            "smt": cores.share_physical_cores(root),
        },
        "memory_available_bytes": memory.available_bytes(root),
        "caches": [dataclasses.asdict(cache) for cache in processor.caches(root, cpus[0])],
        "instruction_set": {"architecture": platform.machine(), "vector": processor.vector_flags(root)},
        "attention": _kernel(),
        "cpufreq": _cpufreq(root, cpus),
        "energy": {
            "cpu": _counter(lambda: energy_counters.Rapl(root)),
            "gpu": _counter(energy_counters.Nvml),
        },
    }


def _kernel() -> str:
    from agentsched.attention import kernel_name

    try:
        return kernel_name()
    except (InputError, ImportError) as error:
        return f"none ({error})"


def _cpufreq(root: Path, cpus: Sequence[int]) -> dict[str, Any] | None:
    if not (policies := cpufreq.policies(root, cpus)):
        return None
    refusal = next(filter(None, (policy.refusal() for policy in policies)), None)
    return {
        "governors": sorted({policy.governor for policy in policies if policy.governor}),
        "drivers": sorted({policy.driver for policy in policies if policy.driver}),
        "policies": len(policies),
        "min_khz": min(policy.min_khz for policy in policies),
        "max_khz": max(policy.max_khz for policy in policies),
        "writable": refusal is None,
        "reason": refusal,
        "left_by_crash": throttle.abandoned(root),
    }


def _counter(open_counter: Callable[[], energy_counters.EnergyCounter]) -> dict[str, Any]:
    try:
        with closing(open_counter()) as counter:
            return {"readable": True, "counters": list(counter.names), "reason": None}
    except energy_counters.CounterUnavailable as error:
        return {"readable": False, "counters": [], "reason": str(error)}


def render(report: Part) -> str:
    found, vector = report["cores"], report["instruction_set"]["vector"]
    threads = ", two to a physical core" * found["smt"]
    rows = {
        "Processor": report["processor"] or "unknown",
        "Usable cores": f"{found['usable']} (CPUs {_ranges(found['affinity'])}{threads})",
        "CPU quota": "none" if found["quota"] is None else f"{found['quota']:g} cores",
        "Memory": f"{_size(report['memory_available_bytes'])} available",
        "Caches": ", ".join(map(_cache, report["caches"])) or "unknown",
        "Instruction set": " ".join([report["instruction_set"]["architecture"], *(vector or ())]),
        "Attention": report["attention"],
        **_clock(report["cpufreq"]),
        "CPU energy": _energy("RAPL", report["energy"]["cpu"]),
        "GPU energy": _energy("NVML", report["energy"]["gpu"]),
    }
    return "\n".join(f"{label:<16} {printable(text)}" for label, text in rows.items())


def _clock(found: Part | None) -> dict[str, str]:
    if found is None:
        return {"Governor": "none: this machine has no cpufreq", "DVFS": "simulated, or as a dry run"}
    names = (
        f"{', '.join(found['governors']) or 'unknown'} ({', '.join(found['drivers']) or 'unknown driver'})"
    )
    rows = {
        "Governor": f"{names}, {found['min_khz'] / 1e6:.2f} to {found['max_khz'] / 1e6:.2f} GHz",
        "DVFS": "--dvfs-write can set the clock"
        if found["writable"]
        else f"no permission to set the clock ({found['reason']})",
    }
    if found["left_by_crash"]:
        rows["Warning"] = "a run crashed while it set the clock; the next real run restores it"
    return rows


def _energy(source: str, found: Part) -> str:
    if found["readable"]:
        return f"measured by {source}: {', '.join(found['counters'])}"
    return f"not measured: {found['reason']}"


def _cache(cache: Part) -> str:
    shared = f" (shared by {cache['shared_by']} CPUs)" if (cache["shared_by"] or 1) > 1 else ""
    return f"{cache['name']} {_size(cache['size_bytes'])}{shared}"


def _size(size_bytes: int) -> str:
    power = min(3, max(1, (size_bytes.bit_length() - 1) // 10))
    return f"{round(size_bytes / 1024**power, 2):g} {'KMG'[power - 1]}iB"


def _ranges(cpus: Sequence[int]) -> str:
    known = set(cpus)
    firsts, lasts = ([cpu for cpu in cpus if cpu + step not in known] for step in (-1, 1))
    return ",".join(str(a) if a == b else f"{a}-{b}" for a, b in zip(firsts, lasts, strict=True))

"""The processor's name, its caches and its vector instructions, as Linux describes them."""

from dataclasses import dataclass
from pathlib import Path

from agentsched.host import cgroups

_UNITS = {"K": 1 << 10, "M": 1 << 20, "G": 1 << 30}
_VECTOR_FLAGS = (
    *("sse4_2", "avx", "avx2", "fma", "f16c", "avx512f", "avx512_bf16", "avx512_fp16", "amx_bf16"),
    *("asimd", "asimdhp", "bf16", "sve", "sve2", "sme"),
)


@dataclass(frozen=True)
class CpuCache:
    """One cache of a CPU, which is `shared_by` this many CPUs."""

    name: str
    size_bytes: int
    shared_by: int | None


def model(root: Path) -> str | None:
    return _described(root).get("model name")


def vector_flags(root: Path) -> list[str] | None:
    """The CPU's vector instruction sets, or None if the system does not report them."""
    described = _described(root)
    flags = described.get("flags") or described.get("Features")
    return None if flags is None else [flag for flag in _VECTOR_FLAGS if flag in flags.split()]


def caches(root: Path, cpu: int) -> list[CpuCache]:
    """The CPU's data and unified caches, L1 first."""
    found = []
    for folder in (root / f"sys/devices/system/cpu/cpu{cpu}/cache").glob("index*"):
        level, kind = cgroups.number(folder / "level"), cgroups.read(folder / "type")
        size = cgroups.read(folder / "size") or ""
        digits = size[:-1] if size[-1:] in _UNITS else size
        if level and kind != "Instruction" and digits.isdecimal():
            shared_by = len(cpu_list(folder / "shared_cpu_list")) or None
            name = f"L{level}" + "d" * (kind == "Data")
            found.append(CpuCache(name, int(digits) * _UNITS.get(size[-1], 1), shared_by))
    return sorted(found, key=lambda cache: cache.name)


def cpu_list(path: Path) -> list[int]:
    """The CPUs that a file lists, as "0-3,8" or as "0 1 2"."""
    cpus: list[int] = []
    for part in (cgroups.read(path) or "").replace(",", " ").split():
        first, _, last = part.partition("-")
        if first.isdecimal() and (last or first).isdecimal():
            cpus += range(int(first), int(last or first) + 1)
    return cpus


def _described(root: Path) -> dict[str, str]:
    first = (cgroups.read(root / "proc/cpuinfo") or "").partition("\n\n")[0]
    pairs = (line.partition(":") for line in first.splitlines())
    return {key.strip(): value.strip() for key, _, value in pairs}

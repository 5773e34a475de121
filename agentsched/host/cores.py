"""How many cores this process can really use. Ray's own count misses affinity masks and nested quotas."""

import os
from collections.abc import Collection
from pathlib import Path

from agentsched.host import cgroups


def allowed_cpus() -> list[int]:
    """The CPUs that this process may run on. The kernel folds cpusets into the affinity mask."""
    if hasattr(os, "sched_getaffinity"):
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))


def cpu_quotas(root: Path = Path("/")) -> dict[str, float]:
    """The CPU quota in cores of each cgroup above this process, keyed alike in every container."""
    quotas = {}
    for folder in cgroups.folders("cpu", root):
        limit, _, period = (cgroups.read(folder / "cpu.max") or "").partition(" ")
        if limit.isdigit():
            quota = int(limit) / int(period or 100_000)
        elif limit_us := cgroups.number(folder / "cpu.cfs_quota_us"):
            quota = limit_us / (cgroups.number(folder / "cpu.cfs_period_us") or 100_000)
        else:
            continue
        found = folder.stat()
        quotas[f"{found.st_dev}:{found.st_ino}"] = quota
    return quotas


def cpu_quota(root: Path = Path("/")) -> float | None:
    """The smallest cgroup CPU quota above this process, in cores."""
    return min(cpu_quotas(root).values(), default=None)


def usable_cores(root: Path = Path("/")) -> int:
    """The cores that affinity and quotas allow. A fractional quota rounds down, to avoid throttling."""
    cpus = len(allowed_cpus())
    quota = cpu_quota(root)
    return cpus if quota is None else max(1, min(cpus, int(quota)))


def share_physical_cores(root: Path = Path("/")) -> bool:
    """Whether our CPUs are hardware threads, two to a physical core."""
    cpus = allowed_cpus()
    lists = {
        cgroups.read(root / f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list") for cpu in cpus
    }
    return None not in lists and 2 * len(lists) <= len(cpus)


def pin(cpus: Collection[int]) -> None:
    """Keep every thread of this process, and whatever they start, on these CPUs. Linux only."""
    if not hasattr(os, "sched_setaffinity"):
        return
    for thread in os.listdir("/proc/self/task"):
        try:
            os.sched_setaffinity(int(thread), cpus)
        except ProcessLookupError:
            continue

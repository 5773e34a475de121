"""What cpufreq offers. It acts on policies, each of which covers one CPU or several."""

import os
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from agentsched.host import cgroups
from agentsched.host.processor import cpu_list

FOLDER = "sys/devices/system/cpu/cpufreq"
CAP_FILE = "scaling_max_freq"
"""Every driver has it, where `scaling_setspeed` needs a governor that `intel_pstate` lacks."""


@dataclass(frozen=True)
class FrequencyPolicy:
    """`min_khz` and `max_khz` are the limits in force, which an administrator may have narrowed."""

    path: Path
    cpus: list[int]
    driver: str | None
    governor: str | None
    min_khz: int
    max_khz: int

    def refusal(self) -> str | None:
        """Why its cap cannot be written, if it cannot. Opening the file changes nothing."""
        try:
            os.close(os.open(self.path / CAP_FILE, os.O_WRONLY))
        except OSError as error:
            return f"{self.path / CAP_FILE}: {error.strerror}"
        return None


def policies(root: Path, cpus: Collection[int]) -> list[FrequencyPolicy]:
    """The cpufreq policies that cover any of these CPUs."""
    found = []
    for path in (root / FOLDER).glob("policy[0-9]*"):
        covered = cpu_list(path / "affected_cpus") or cpu_list(path / "related_cpus")
        floors = [cgroups.number(path / name) or 0 for name in ("scaling_min_freq", "cpuinfo_min_freq")]
        max_khz = cgroups.number(path / CAP_FILE)
        if max_khz and any(floors) and not set(covered).isdisjoint(cpus):
            driver, governor = (cgroups.read(path / f"scaling_{name}") for name in ("driver", "governor"))
            found.append(FrequencyPolicy(path, covered, driver, governor, min(max(floors), max_khz), max_khz))
    return sorted(found, key=lambda policy: policy.cpus)

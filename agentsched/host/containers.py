"""A container's CPU time, from its cgroup. The work of `docker exec` is there, not under the caller."""

import json
import re
from contextlib import suppress
from pathlib import Path

from agentsched.host.root import host_root

_GROUPS = ("docker/{}*", "system.slice/docker-{}*.scope", "machine.slice/libpod-{}*.scope")
_COUNTERS = (("", "cpu.stat"), ("cpuacct/", "cpuacct.usage"), ("cpu,cpuacct/", "cpuacct.usage"))
"""The hierarchy and the file, for cgroup v2 and for v1."""


class ContainerCpu:
    def __init__(self, counter: Path) -> None:
        self._counter = counter
        self._first_s = self._last_s = self._read_s()

    def used_s(self) -> float:
        """Since this was made. It stays at its last value once the container is gone."""
        with suppress(OSError, ValueError):
            self._last_s = self._read_s()
        return max(0.0, self._last_s - self._first_s)

    def _read_s(self) -> float:
        text = self._counter.read_text()
        usage = re.search(r"^usage_usec (\d+)", text, re.MULTILINE)
        return int(usage[1]) / 1e6 if usage else int(text) / 1e9


def container_cpu(container: str) -> ContainerCpu | None:
    """For a container's id, a prefix that only it has, or its name if Docker's own files can be read."""
    root = host_root()
    if not (id := container if re.fullmatch("[0-9a-f]{4,64}", container) else _id_of(root, container)):
        return None
    for hierarchy, file in _COUNTERS:
        for group in _GROUPS:
            with suppress(OSError, ValueError):
                (counter,) = (root / "sys/fs/cgroup").glob(f"{hierarchy}{group.format(id)}/{file}")
                return ContainerCpu(counter)
    return None


def _id_of(root: Path, name: str) -> str | None:
    with suppress(OSError, ValueError):
        for config in (root / "var/lib/docker/containers").glob("*/config.v2.json"):
            if json.loads(config.read_bytes()).get("Name") == f"/{name}":
                return config.parent.name
    return None

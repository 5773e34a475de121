"""Energy counters: RAPL for the CPU's packages, and NVML for NVIDIA GPUs."""

import importlib
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Protocol

from agentsched.host import cgroups


class CounterUnavailable(Exception):
    """A counter cannot be read. The message says why."""


class EnergyCounter(Protocol):
    @property
    def names(self) -> Sequence[str]:
        """The CPU packages or GPUs that this counter sums."""

    def joules(self) -> float:
        """The energy used since the counter was opened. Raises `CounterUnavailable`."""

    def close(self) -> None: ...


class Rapl:
    """CPU package energy. Read it at least once a minute, because the counters wrap every few minutes."""

    def __init__(self, root: Path) -> None:
        # A sub-domain is counted in its package, "psys" covers more than the CPU, and "-mmio" is a copy.
        zones = sorted((root / "sys/class/powercap").glob("intel-rapl:*"))
        named = {zone: cgroups.read(zone / "name") or "" for zone in zones if zone.name.count(":") == 1}
        self._zones = [zone for zone, name in named.items() if name.startswith("package")]
        if not self._zones:
            raise CounterUnavailable("this machine has no RAPL")
        self.names = [named[zone] for zone in self._zones]
        self._ranges_uj = [_microjoules(zone / "max_energy_range_uj") for zone in self._zones]
        self._last_uj = self._read()
        self._total_uj = 0

    def joules(self) -> float:
        now_uj = self._read()
        for now, last, range_uj in zip(now_uj, self._last_uj, self._ranges_uj, strict=True):
            self._total_uj += now - last + (range_uj if now < last else 0)
        self._last_uj = now_uj
        return self._total_uj / 1e6

    def close(self) -> None:
        """Nothing to close: RAPL files are opened for each read."""

    def _read(self) -> list[int]:
        return [_microjoules(zone / "energy_uj") for zone in self._zones]


def _microjoules(path: Path) -> int:
    try:
        return int(path.read_text())
    except PermissionError:
        raise CounterUnavailable(f"no permission to read {path}, which most kernels keep for root") from None
    except (OSError, ValueError) as error:
        raise CounterUnavailable(
            f"cannot read {path}: {getattr(error, 'strerror', 'it holds no number')}"
        ) from None


class Nvml:
    """Whole-GPU energy of the GPUs in CUDA_VISIBLE_DEVICES. Tested against a fake NVML, not on a GPU."""

    def __init__(self) -> None:
        try:
            self._nvml: Any = importlib.import_module("pynvml")
        except ImportError:
            raise CounterUnavailable("nvidia-ml-py is not installed") from None
        self._call("Init")
        try:
            self._handles = self._visible()
            if not self._handles:
                raise CounterUnavailable("NVML sees no GPU")
            self.names = [str(self._call("DeviceGetName", handle)) for handle in self._handles]
            self._first_mj = self._millijoules()
        except CounterUnavailable:
            self.close()
            raise

    def joules(self) -> float:
        if (used_mj := self._millijoules() - self._first_mj) < 0:
            raise CounterUnavailable("NVML's counter went back, as it does when the driver is reloaded")
        return used_mj / 1e3

    def close(self) -> None:
        with suppress(CounterUnavailable):
            self._call("Shutdown")

    def _visible(self) -> list[Any]:
        handles = [self._call("DeviceGetHandleByIndex", i) for i in range(self._call("DeviceGetCount"))]
        if (listed := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
            return handles
        uuids = [str(self._call("DeviceGetUUID", handle)) for handle in handles]
        chosen: dict[int, Any] = {}
        for name in map(str.strip, listed.split(",")):
            found = [i for i, uuid in enumerate(uuids) if name == str(i) or (name and uuid.startswith(name))]
            if len(found) != 1:
                break  # Like CUDA, ignore every entry after one that names no GPU.
            chosen[found[0]] = handles[found[0]]
        return list(chosen.values())

    def _millijoules(self) -> int:
        return sum(self._call("DeviceGetTotalEnergyConsumption", handle) for handle in self._handles)

    def _call(self, name: str, *args: object) -> Any:
        try:
            return getattr(self._nvml, f"nvml{name}")(*args)
        except self._nvml.NVMLError as error:
            raise CounterUnavailable(f"nvml{name} says: {error}") from None

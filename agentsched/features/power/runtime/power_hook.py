"""The energy and the CPU clock of a real run."""

import asyncio
import dataclasses
import ipaddress
import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

from agentsched.config.options import Options
from agentsched.core.errors import InputError
from agentsched.core.errors import describe as describe_error
from agentsched.core.events import Observer
from agentsched.features.power import power_model
from agentsched.features.power.dvfs import Dvfs
from agentsched.features.power.governors import clocks_from, governor_for, name_of
from agentsched.features.power.runtime import throttle
from agentsched.features.power.runtime.energy_meter import EnergyMeter
from agentsched.features.power.runtime.node_clocks import NodeClocks
from agentsched.host import energy_counters
from agentsched.host.root import host_root
from agentsched.runtime.hooks import CallHandler, RunHook, RunParts
from agentsched.runtime.machine import Machine

_log = logging.getLogger("agentsched")


def prepare(options: Options) -> None:
    """Before a session: undo what a crashed run did to the clock, and say if this one will not set it."""
    try:
        if throttle.recover(host_root()):
            _log.warning("agentsched: restored the CPU clock that a crashed run had left")
    except InputError as error:
        if options.dvfs_write:
            raise
        _log.warning("agentsched: %s", error)
    if options.dvfs != "off" and not options.dvfs_write:
        _log.warning("agentsched: %s", _dry_run(options))


def describe(options: Options) -> dict[str, Any]:
    """For a result's environment."""
    return {
        "dvfs": name_of(options.dvfs),
        "dvfs_target_s": options.dvfs_target_s,
        "dvfs_write": options.dvfs_write,
        "power": dataclasses.asdict(power_model.PowerModel().changed(options.power)),
    }


def _dry_run(options: Options) -> str:
    return (
        f"DVFS ({name_of(options.dvfs)}) is a dry run: its choices are recorded, but the clock, the latency "
        "and the energy stay as they are. --dvfs-write sets the real clock."
    )


class PowerHook(RunHook):
    """It is also the `ClockControl` of the run's DVFS."""

    def __init__(self, options: Options, machine: Machine) -> None:
        self._options, self._machine, self._backend = options, machine, machine.backend
        self._model = power_model.PowerModel().changed(options.power)
        self._node_clocks: NodeClocks | None = None
        self._dvfs: Dvfs | None = None
        self._meters: dict[str, EnergyMeter] = {}
        self._fault: str | None = None
        self.applied = options.dvfs_write
        self.clocks: Sequence[float] = ()

    async def open(self) -> Observer | None:
        if (governor := governor_for(self._options.dvfs, self._options.dvfs_target_s)) is None:
            return None
        lowest = self._model.min_clock
        if self.applied:
            self._node_clocks = NodeClocks(self._machine.nodes, self._write_failed)
            lowest = await self._node_clocks.open()
        self.clocks = clocks_from(lowest)
        self._dvfs = Dvfs(governor, self)
        return self._dvfs

    def wrap(self, calls: CallHandler, parts: RunParts) -> CallHandler:
        self._clock = parts.driver.clock
        return calls

    async def close(self) -> None:
        for meter in self._meters.values():
            meter.close()
        if self._node_clocks is not None:
            await self._node_clocks.close()

    def turn(self, now_s: float, clock: float) -> None:
        if self._node_clocks is not None:
            self._node_clocks.set(clock)

    def busy_s(self, now_s: float) -> None:
        """A worker reports its CPU time only when the call ends."""

    def llm_on_cpu(self) -> bool:
        return self._machine.llm_on_cpu()

    def failed(self, error: Exception) -> None:
        if self._fault is None:
            self._fault = f"DVFS stopped, and the run went on at the full clock: {describe_error(error)}"
            _log.warning("agentsched: %s", self._fault)
            self.turn(0.0, 1.0)

    def _write_failed(self, error: Exception) -> None:
        assert self._dvfs is not None
        self._dvfs.give_up(self._clock.now_s(), error)

    async def start(self) -> None:
        """With an energy counter it takes a second, to measure the idle power."""
        sources: dict[str, Callable[[], energy_counters.EnergyCounter]] = {}
        if not self._machine.nodes.is_cluster:  # This machine's counter does not see a cluster's tools.
            sources["cpu"] = lambda: energy_counters.Rapl(host_root())
        if self._gpu_may_be_here():
            sources["gpu"] = energy_counters.Nvml
        for device, source in sources.items():
            with suppress(energy_counters.CounterUnavailable):
                self._meters[device] = EnergyMeter(source())
        await asyncio.gather(*(asyncio.to_thread(meter.measure_idle) for meter in self._meters.values()))
        for meter in self._meters.values():
            meter.start()

    def stats(self) -> dict[str, Any]:
        return {"cpu_clock": self._dvfs.clock if self._dvfs and self.applied else 1.0}

    def summarize(self, summary: dict[str, Any], cores: float) -> None:
        wall_s = summary["makespan_s"] or 0.0
        notes = summary["notes"]
        notes += [self._fault] if self._fault else []
        if self._dvfs is not None and not self.applied:
            notes.append(_dry_run(self._options))
        settings, used = self._backend.settings(), {}
        for device, meter in self._meters.items():
            if device == "gpu" and settings["llm"] == "local" and settings.get("device") != "cuda":
                continue
            if energy := meter.energy(wall_s):
                used[device] = energy
                whole = ", ".join(meter.names)
                notes.append(f"{device.upper()} energy is that of all of {whole}, other programs included.")
            else:
                notes.append(f"{device.upper()} energy was not measured: {meter.fault}.")
        if "cpu" not in used:
            stays = self._dvfs.stays if self._dvfs and self.applied else {}
            spent = power_model.TimeAtClock(wall_s, cores * power_model.worked_s(summary, "cpu"))
            used["cpu"] = self._model.cpu(cores, spent, stays)
        if "gpu" not in used and summary["utilization"]["gpu"] is not None:
            used["gpu"] = self._model.gpu(
                settings.get("gpus") or 1, wall_s, power_model.worked_s(summary, "gpu")
            )
        dvfs = self._dvfs.figures() if self._dvfs else None
        summary |= power_model.figures(summary, used["cpu"], used.get("gpu")) | {"dvfs": dvfs}

    def _gpu_may_be_here(self) -> bool:
        if self._options.backend != "http":
            return self._options.backend == "local"
        return all(_is_loopback(urlsplit(url).hostname) for url in self._backend.settings()["llm"].split(","))


def _is_loopback(host: str | None) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return False

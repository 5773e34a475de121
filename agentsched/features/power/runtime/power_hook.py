"""The energy and the CPU clock of a real run."""

import asyncio
import dataclasses
import ipaddress
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any
from urllib.parse import urlsplit

from agentsched.config.options import Options
from agentsched.core.errors import InputError
from agentsched.core.policy import Rules
from agentsched.core.scheduler import Scheduler
from agentsched.features.power import power_model
from agentsched.features.power.dvfs import GovernedScheduler
from agentsched.features.power.governors import clocks_from, governor_for, name_of
from agentsched.features.power.runtime import throttle
from agentsched.features.power.runtime.energy_meter import EnergyMeter
from agentsched.host import energy_counters
from agentsched.host.root import host_root
from agentsched.llm.backend import Backend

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


class Power:
    """For one run. It is the scheduler's `Dial`."""

    def __init__(self, options: Options, backend: Backend, stack: ExitStack, metered: bool) -> None:
        """Without `metered`, the tools run where this machine's CPU counter does not see them."""
        self._metered = metered
        self._options, self._backend, self._stack = options, backend, stack
        self._model = power_model.PowerModel().changed(options.power)
        self._throttle: throttle.Throttle | None = None
        self._governed: GovernedScheduler | None = None
        self._meters: dict[str, EnergyMeter] = {}
        self._fault: str | None = None
        if options.dvfs_write:
            self._throttle = throttle.Throttle(host_root(), options.cpus())
            stack.callback(self._throttle.close)
        self.applied = options.dvfs_write
        self.clocks: Sequence[float] = clocks_from(
            self._throttle.lowest if self._throttle else self._model.min_clock
        )

    def scheduler(self, rules: Rules, max_queue: int | None) -> Scheduler:
        options = self._options
        if (governor := governor_for(options.dvfs, options.dvfs_target_s)) is None:
            return Scheduler(rules, options.budget, max_queue)
        self._governed = GovernedScheduler(rules, options.budget, max_queue, governor, self)
        return self._governed

    def turn(self, now_s: float, clock: float) -> None:
        if self._throttle is not None:
            self._throttle.set(clock)

    def busy_s(self, now_s: float) -> None:
        """A worker reports its CPU time only when the call ends."""

    def llm_on_cpu(self) -> bool:
        settings = self._backend.settings()
        # An engine that is still loading has no device yet.
        engines = (part for part in (settings, settings.get("fallback", {})) if part.get("llm") == "local")
        return any(engine.get("device") in ("cpu", None) for engine in engines)

    def failed(self, error: Exception) -> None:
        self._fault = f"DVFS stopped, and the run went on at the full clock: {type(error).__name__}: {error}"
        _log.warning("agentsched: %s", self._fault)
        with suppress(OSError):  # Closing the throttle tries again, and reports it.
            self.turn(0.0, 1.0)

    async def start_meters(self) -> None:
        """Once everything is warm, and before the first request. With a counter, it takes a second."""
        sources: dict[str, Callable[[], energy_counters.Counter]] = {}
        if self._metered:
            sources["cpu"] = lambda: energy_counters.Rapl(host_root())
        if self._gpu_may_be_here():
            sources["gpu"] = energy_counters.Nvml
        for device, source in sources.items():
            with suppress(energy_counters.Unavailable):
                self._meters[device] = EnergyMeter(source())
                self._stack.callback(self._meters[device].close)
        await asyncio.gather(*(asyncio.to_thread(meter.measure_idle) for meter in self._meters.values()))
        for meter in self._meters.values():
            meter.start()

    @property
    def clock(self) -> float:
        """The one in force. A dry run changes none."""
        return self._governed.clock if self._governed and self._throttle else 1.0

    def figures(self, summary: Mapping[str, Any], cores: float) -> tuple[dict[str, Any], list[str]]:
        """The keys to add to a summary, and the notes."""
        wall_s = summary["makespan_s"] or 0.0
        notes = [self._fault] if self._fault else []
        if self._governed is not None and self._throttle is None:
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
            stays = self._governed.stays if self._governed and self._throttle else {}
            spent = power_model.Stay(wall_s, cores * power_model.worked_s(summary, "cpu"))
            used["cpu"] = self._model.cpu(cores, spent, stays)
        if "gpu" not in used and summary["utilization"]["gpu"] is not None:
            used["gpu"] = self._model.gpu(
                settings.get("gpus") or 1, wall_s, power_model.worked_s(summary, "gpu")
            )
        dvfs = self._governed.figures() if self._governed else None
        return power_model.figures(summary, used["cpu"], used.get("gpu")) | {"dvfs": dvfs}, notes

    def _gpu_may_be_here(self) -> bool:
        if self._options.backend != "http":
            return self._options.backend == "local"
        return all(_is_loopback(urlsplit(url).hostname) for url in self._backend.settings()["llm"].split(","))


@contextmanager
def open_power(options: Options, backend: Backend, *, metered: bool = True) -> Iterator[Power]:
    with ExitStack() as stack:
        yield Power(options, backend, stack, metered)


def _is_loopback(host: str | None) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return False

"""Caps the real CPU clock, and sees to it that the old caps come back.

They are written to a journal before the first change, and restored on `close`, at exit, on a signal that
would end the process, or else by the next `recover`. A lock tells a run that crashed from one that lives.
"""

import atexit
import json
import os
import re
import signal
import threading
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from agentsched.core.errors import InputError
from agentsched.features.power.runtime import cpufreq
from agentsched.host import cgroups

FORMAT = 1
_FATAL = ("SIGTERM", "SIGHUP", "SIGQUIT", "SIGINT", "SIGUSR1", "SIGUSR2", "SIGXCPU")
_SIGNALS = [number for number in signal.Signals if number.name in _FATAL]


def journal_path(root: Path) -> Path:
    return root / f"var/tmp/agentsched-cpufreq-{os.geteuid()}.json"


def check(root: Path, cpus: Collection[int]) -> list[cpufreq.FrequencyPolicy]:
    """The policies that a `Throttle` would write. Raises `InputError` if it could not."""
    policies = cpufreq.policies(root, cpus)
    if not policies:
        raise InputError(
            f"cannot set the CPU clock: {root / cpufreq.FOLDER} has no policy for our CPUs, as in most "
            "virtual machines. Leave out --dvfs-write, or use agentsched simulate"
        )
    for policy in policies:
        if refusal := policy.refusal():
            raise InputError(
                f"no permission to set the CPU clock ({refusal}). It takes root and a writable /sys"
            )
    return policies


def abandoned(root: Path) -> bool:
    """Whether a run that is no longer alive has left its journal."""
    if not os.path.lexists(journal_path(root)) or (lock := _lock(root)) is None:
        return False
    os.close(lock)
    return True


def recover(root: Path) -> bool:
    """Restore the caps that a crashed run left, if any. Raises `InputError` if that fails."""
    if not os.path.lexists(journal_path(root)) or (lock := _lock(root)) is None:
        return False
    try:
        return _replay(root)
    finally:
        os.close(lock)


class Throttle:
    """A clock of 1 is the cap that each policy had before, so no administrator's limit is ever raised."""

    def __init__(self, root: Path, cpus: Collection[int]) -> None:
        check(root, cpus)
        self._root, self._pid = root, os.getpid()
        self._lock = _lock(root)
        if self._lock is None:
            raise InputError("cannot set the CPU clock: another agentsched run is setting it")
        try:
            _replay(root)
            self._policies = check(root, cpus)
            self._caps_khz = {policy.path.name: policy.max_khz for policy in self._policies}
            _write_journal(root, self._caps_khz)
        except BaseException:
            os.close(self._lock)
            raise
        self.lowest = min(policy.min_khz / policy.max_khz for policy in self._policies)
        atexit.register(self.close)
        # A program that handles a signal itself, or ignores it, goes on to a `close` or to its exit.
        if threading.current_thread() is threading.main_thread():
            for number in _SIGNALS:
                if signal.getsignal(number) == signal.SIG_DFL:
                    signal.signal(number, self._signalled)

    def set(self, clock: float) -> None:
        """Raises `OSError`."""
        if self._lock is not None:
            for policy in self._policies:
                _write_cap(policy.path, max(policy.min_khz, round(clock * policy.max_khz)))

    def close(self) -> None:
        """Raises `InputError` if a cap cannot be restored. The journal then stays for the next start."""
        if self._lock is None or os.getpid() != self._pid:
            return
        try:
            _restore(self._root, self._caps_khz)
        finally:
            lock, self._lock = self._lock, None
            os.close(lock)
            atexit.unregister(self.close)
            if threading.current_thread() is threading.main_thread():
                for number in _SIGNALS:
                    if signal.getsignal(number) == self._signalled:
                        signal.signal(number, signal.SIG_DFL)

    def _signalled(self, number: int, _: object) -> None:
        try:
            self.close()
        finally:
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)


def _lock(root: Path) -> int | None:
    """Lock cpufreq's own folder. That lock holds across users, and is released however the process ends."""
    import fcntl  # Windows has none, and can still simulate.

    try:
        descriptor = os.open(root / cpufreq.FOLDER, os.O_RDONLY)
    except OSError:
        return None
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        os.close(descriptor)
        return None
    return descriptor


def _boot(root: Path) -> str | None:
    return cgroups.read(root / "proc/sys/kernel/random/boot_id")


def _write_journal(root: Path, caps_khz: Mapping[str, int]) -> None:
    path = journal_path(root)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w") as file:
            json.dump({"format": FORMAT, "boot": _boot(root), "caps_khz": caps_khz}, file)
    except OSError as error:
        raise InputError(f"cannot record the CPU's present clock in {path}: {error.strerror}") from None


def _replay(root: Path) -> bool:
    path = journal_path(root)
    try:
        # Anyone can write to its folder.
        if path.lstat().st_uid != os.geteuid() or path.is_symlink():
            raise ValueError("it is not this user's own file")
        # An empty one is of a run that ended before it changed anything.
        text = path.read_bytes()
        journal: Any = json.loads(text) if text else {"format": FORMAT, "caps_khz": {}}
        if journal["format"] != FORMAT:
            raise ValueError(f"its format is not {FORMAT}")
        caps_khz = dict(journal["caps_khz"]) if journal.get("boot") == _boot(root) else {}
        for name, khz in caps_khz.items():
            if not re.fullmatch("policy[0-9]+", name) or type(khz) is not int or khz <= 0:
                raise ValueError(f"{name!r:.40} has no valid cap")
    except FileNotFoundError:
        return False
    except (OSError, ValueError, KeyError, TypeError, RecursionError) as error:
        raise InputError(
            f"cannot restore the CPU clock from {path} ({error}): check {cpufreq.CAP_FILE}, then delete it"
        ) from None
    _restore(root, caps_khz)
    return bool(caps_khz)


def _restore(root: Path, caps_khz: Mapping[str, int]) -> None:
    faults = []
    for name, khz in caps_khz.items():
        try:
            with suppress(FileNotFoundError):
                _write_cap(root / cpufreq.FOLDER / name, khz)
        except OSError as error:
            faults.append(f"{name}: {error.strerror}")
    if faults:
        raise InputError(f"cannot restore the CPU clock ({faults[0]}); {journal_path(root)} has the old caps")
    journal_path(root).unlink(missing_ok=True)


def _write_cap(policy: Path, khz: int) -> None:
    descriptor = os.open(policy / cpufreq.CAP_FILE, os.O_WRONLY | os.O_TRUNC)
    try:
        os.write(descriptor, f"{khz}\n".encode())
    finally:
        os.close(descriptor)

"""Finds every process that descends from a worker, and, as a program, clears up after a driver that died.

A process that forks twice and calls setsid is in nobody's tree and nobody's group, and it may clear its
environment too. It does keep its resource limits. Linux has ignored the limit on file locks since 2.4.25, so
a number in that limit marks a process and all that it will ever start. Elsewhere nothing is marked.

It imports nothing outside the standard library, so that the program is small.
"""

import os
import resource
import select
import shutil
import signal
import sys
import time
from collections.abc import Container, Iterator
from contextlib import suppress

_RLIMIT_LOCKS = 10
_PATIENCE_S = 10.0


def wear(mark: int, pid: int = 0) -> None:
    """Mark a process, by default this one."""
    if sys.platform == "linux":
        with suppress(OSError, ValueError):  # It is gone, or someone has set a real limit.
            resource.prlimit(pid, _RLIMIT_LOCKS, (mark, resource.prlimit(pid, _RLIMIT_LOCKS)[1]))


def wearers(marks: Container[int]) -> Iterator[tuple[int, int]]:
    """The id and the mark of each process that has one of these."""
    if sys.platform == "linux":
        for pid in _pids():
            with suppress(OSError):
                if (mark := resource.prlimit(pid, _RLIMIT_LOCKS)[0]) in marks:
                    yield pid, mark


def sweep(marks: Container[int]) -> None:
    """Kill those processes, and any that they start meanwhile. Returns once all have stopped."""
    deadline_s, clear = time.monotonic() + _PATIENCE_S, 0
    # A process may fork and exit between our listing it and our look at it, so one clear pass is too few.
    while clear < 2 and time.monotonic() < deadline_s:
        if [pid for pid, _ in wearers(marks) if _kill(pid)]:
            clear = 0
            time.sleep(0.005)
        else:
            clear += 1


def _pids() -> list[int]:
    return [int(name) for name in os.listdir("/proc") if name.isdigit()] if sys.platform == "linux" else []


def _kill(pid: int) -> bool:
    """Whether it has yet to stop. A zombie has, unless it has other threads."""
    try:
        os.kill(pid, signal.SIGKILL)
        with open(f"/proc/{pid}/stat", "rb") as file:
            fields = file.read().rpartition(b")")[2].split()
        return fields[0] not in (b"Z", b"X") or int(fields[17]) > 1
    except (OSError, IndexError):
        return False


def main(driver: int, marks: range, folders: list[str]) -> None:
    # If the driver is itself a tool's child, whatever kills that tool has to leave us to finish.
    wear(resource.RLIM_INFINITY)
    # Standard input closes when the driver dies, unless a fork of the driver still holds the other end.
    while os.getppid() == driver and not select.select([0], [], [], 1.0)[0]:
        pass
    # A process of Ray's that has only just begun has no mark yet, and still has its own command line.
    flags = {os.fsencode(f"--temp{dash}dir={folder}") for folder in folders for dash in "-_"}
    for pid in _pids():
        with suppress(OSError), open(f"/proc/{pid}/cmdline", "rb") as file:
            if flags.intersection(file.read().split(b"\0")):
                wear(marks.start, pid)
    sweep(marks)
    for folder in folders:
        shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    main(int(sys.argv[1]), range(int(sys.argv[2]), int(sys.argv[3])), sys.argv[4:])

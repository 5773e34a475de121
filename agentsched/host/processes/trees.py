"""Finding and ending the processes that we started."""

import os
import signal
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress

import psutil

from agentsched.host.processes import process_marks


def family(process: psutil.Process) -> list[psutil.Process]:
    """A process and its descendants."""
    try:
        return [process, *process.children(recursive=True)]
    except psutil.Error:
        return []


def alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def mentions(process: psutil.Process, text: str) -> bool:
    """Whether the process's command line holds this text."""
    try:
        return any(text in argument for argument in process.cmdline())
    except psutil.Error:
        return False


def find(pid: int, created_s: float) -> psutil.Process | None:
    """The process with this id, or None if it is gone or the id has been reused."""
    with suppress(psutil.Error):
        if abs((process := psutil.Process(pid)).create_time() - created_s) < 0.005:
            return process
    return None


def kill_group(pid: int, created_s: float) -> list[psutil.Process]:
    """Kill a worker's process group, even if the worker is dead. Returns its process tree, for `kill_all`."""
    process = find(pid, created_s)
    processes = [] if process is None else family(process)
    if processes or not psutil.pid_exists(pid):
        with suppress(OSError):
            os.killpg(pid, signal.SIGKILL)
    return processes


def await_exit(pid: int, created_s: float, patience_s: float = 1.0) -> None:
    """Wait for a worker to exit after `ray.kill`."""
    deadline_s, process = time.monotonic() + patience_s, find(pid, created_s)
    while process is not None and alive(process) and time.monotonic() < deadline_s:
        time.sleep(0.005)


def kill_with_marked(processes: Iterable[psutil.Process], mark: int) -> None:
    """Kill these processes and all others that have the worker's mark, and wait until they have stopped."""
    kill_all(processes)
    process_marks.kill_marked({mark})


def kill_all(processes: Iterable[psutil.Process], patience_s: float = 10.0) -> None:
    """Kill, and return once all have stopped. psutil does not signal a process id that has been reused."""
    processes = list(processes)
    for process in processes:
        with suppress(psutil.Error):
            process.kill()
    deadline_s = time.monotonic() + patience_s
    while any(map(alive, processes)) and time.monotonic() < deadline_s:
        time.sleep(0.005)


def set_environment(values: Mapping[str, str | None]) -> None:
    """Set variables of this process; None unsets one."""
    for name, value in values.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value

"""A program that runs its arguments as a command, and leaves none of the command's processes behind.

It stops them when the command ends, and when its own standard input closes. The caller holds the other end,
so that covers both a time-out and the caller's death. On Linux it adopts orphans, so neither setsid nor a
double fork escapes. It waits for each process, which passes their CPU time up to the caller.

It runs once for every command, so it imports little, and nothing outside the standard library.
"""

import ctypes
import os
import select
import signal
import sys

_PR_SET_CHILD_SUBREAPER = 36


def main(command: list[str]) -> int:
    _adopt_orphans()
    # Two of us, so that if the command kills its parent, the other clears up. Process 1 cannot be killed.
    child = 0 if os.getpid() == 1 else os.fork()
    if child == 0:
        _adopt_orphans()
        child = os.posix_spawnp(
            command[0],
            command,
            os.environ,
            file_actions=[(os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDONLY, 0)],
            setpgroup=0,
            setsigdef=[signal.SIGPIPE, signal.SIGXFSZ],  # Python ignores these, and that is inherited.
        )
        code = _watch(child)
        _kill(-child)
    else:
        code = _watch(child)
        # Where orphans cannot be adopted, only the inner one knows what to kill: give it time to.
        if sys.platform != "linux" and code is None:
            os.waitpid(child, 0)
    _sweep()
    if code is None:
        return 128 + signal.SIGKILL
    return code if code >= 0 else 128 - code


def _adopt_orphans() -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1), 0, 0, 0)


def _watch(child: int) -> int | None:
    """The child's exit code, or None if standard input closes first."""
    wakeups, wake = os.pipe()
    os.set_blocking(wake, False)
    signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
    for number in (signal.SIGCHLD, signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: None)
    while True:
        pid, status = os.waitpid(-1, os.WNOHANG)
        if pid == child:
            return os.waitstatus_to_exitcode(status)
        if pid == 0:
            if 0 in select.select([0, wakeups], [], [])[0]:
                return None
            os.read(wakeups, 4096)


def _sweep() -> None:
    """Kill a generation at a time: the children of the dead become ours, until there are none."""
    try:
        while True:
            if os.waitpid(-1, os.WNOHANG)[0]:
                continue
            children = _children()
            if not children:
                return
            for pid in children:
                _kill(pid)
            for pid in children:
                os.waitpid(pid, 0)
    except ChildProcessError:
        return


def _children() -> list[int]:
    found = []
    for name in filter(str.isdigit, os.listdir("/proc") if sys.platform == "linux" else []):
        try:
            with open(f"/proc/{name}/stat", "rb") as file:
                if int(file.read().rpartition(b")")[2].split()[1]) == os.getpid():
                    found.append(int(name))
        except (OSError, IndexError):
            continue
    return found


def _kill(target: int) -> None:
    try:
        os.kill(target, signal.SIGKILL)
    except OSError:
        return


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))

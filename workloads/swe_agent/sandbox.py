"""The bubblewrap sandbox. It starts from an empty file system, and is given only what programs need."""

import os
import sys
from collections.abc import Iterator
from pathlib import Path

from .scratch import Scratch

PROJECT, TMP, REAPER = "/scratch/project", "/scratch/tmp", "/scratch/reaper.py"
"""Where these are, seen from inside."""

# Never a whole prefix: a home folder can be one, and /usr/src or /usr/home may hold the user's files.
_PREFIX_PARTS = ("bin", "sbin", "lib", "lib32", "lib64", "libexec", "include", "pyvenv.cfg")
_SYSTEM_FILES = ("/usr/share", "/etc/alternatives", "/etc/ld.so.cache", "/etc/localtime")


def wrapper(bwrap: str, scratch: Scratch, reaper: Path) -> list[str]:
    """The start of a command line that runs the rest as process 1 of a sandbox."""
    prefixes = ["/", "/usr", "/usr/local", sys.base_prefix, sys.prefix]
    prefixes += [os.path.realpath(prefix) for prefix in prefixes]
    parts = [os.path.join(prefix, part) for prefix in dict.fromkeys(prefixes) for part in _PREFIX_PARTS]
    visible = [path for path in (*parts, *_SYSTEM_FILES) if os.path.exists(path)]
    links = [path for path in _links(sys.executable) if not any(map(Path(path).is_relative_to, visible))]

    # Without --as-pid-1, bwrap does not wait for its own init, and the command's CPU time is lost.
    line = [bwrap, "--unshare-all", "--cap-drop", "ALL", "--new-session", "--die-with-parent", "--as-pid-1"]
    for path in visible:
        line += ["--ro-bind", path, path]
    for path in links:
        line += ["--symlink", os.path.realpath(path), path]
    # An interpreter under /tmp has already made that a read-only folder. TMPDIR works either way.
    if not any(path.startswith("/tmp/") for path in (*visible, *links)):
        line += ["--symlink", TMP, "/tmp"]
    line += ["--ro-bind", str(reaper), REAPER, "--proc", "/proc", "--dev", "/dev"]
    for outside, inside in ((scratch.project, PROJECT), (scratch.tmp, TMP), (scratch.tmp, "/dev/shm")):
        line += ["--bind", str(outside), inside]
    for path in ("/proc", "/dev", "/"):
        line += ["--remount-ro", path]
    return [*line, "--chdir", PROJECT, "--"]


def _links(path: str) -> Iterator[str]:
    """The links on the way from a venv's python to the real one."""
    while os.path.islink(path):
        yield path
        path = os.path.normpath(os.path.join(os.path.dirname(path), os.readlink(path)))

"""A node's copy of the driver's files. Each keeps its whole path, under one private folder.

So a path that is relative to the working folder, or to a module's `__file__`, leads to the copy.
"""

import fcntl
import json
import os
import shutil
import stat
import tempfile
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from agentsched.runtime.nodes.manifest import FileEntry

VARIABLE = "AGENTSCHED_MIRROR"
_PREFIX = "agentsched-node-"


def local_path(path: str | os.PathLike[str]) -> Path:
    """Inside a tool: where this machine has one of the tool's `files`, or anything in one of them.

    On the machine that started the run, and for a path that was not sent, it is the path itself.
    """
    root = os.environ.get(VARIABLE)
    if root and os.path.isabs(path) and os.path.lexists(copy := root + os.path.abspath(path)):
        return Path(copy)
    return Path(path)


def matches(entry: FileEntry, path: str) -> bool:
    """Whether this is the driver's file, as on a shared file system, or an exact copy of it."""
    try:
        status = os.stat(path)
    except OSError:
        return False
    if stat.S_ISDIR(entry.mode):
        return stat.S_ISDIR(status.st_mode)
    return (status.st_size, status.st_mtime_ns) == (entry.size, entry.mtime_ns)


class Mirror:
    def __init__(self) -> None:
        for stale in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*"):
            _clear_if_abandoned(stale)
        self._folder = Path(tempfile.mkdtemp(prefix=_PREFIX)).resolve()
        self.root = str(self._folder / "root")
        # Locked before it has its name, or another run could take the folder for abandoned.
        self._list = (self._folder / "new").open("w", buffering=1)
        fcntl.flock(self._list, fcntl.LOCK_EX)
        (self._folder / "new").rename(self._folder / "list")

    def has(self, entry: FileEntry) -> bool:
        return matches(entry, self.root + entry.path)

    def folder(self, path: str) -> None:
        os.makedirs(self.root + path, exist_ok=True)

    def link(self, entry: FileEntry) -> None:
        (partial := self._folder / "partial").unlink(missing_ok=True)
        partial.symlink_to(entry.path)
        self._put(partial, entry)

    def write(self, entry: FileEntry, offset: int, data: bytes) -> None:
        """One piece of a file. They come in order, and the file appears with the last."""
        if stat.S_ISDIR(entry.mode):
            self.folder(entry.path)
            return
        partial = self._folder / "partial"
        if not offset:
            partial.unlink(missing_ok=True)
        try:
            with partial.open("ab") as file:
                file.write(data)
        except OSError:
            # Remove the partial file, or the disk would stay full for Ray and other tools too.
            partial.unlink(missing_ok=True)
            raise
        if offset + len(data) == entry.size:
            # Copies are read-only, because a tool's changes would not reach the driver.
            partial.chmod(entry.mode & 0o100 | 0o400)
            os.utime(partial, ns=(entry.mtime_ns, entry.mtime_ns))
            self._put(partial, entry)

    def close(self) -> str | None:
        """Returns the folder, if tools have left files of their own in it."""
        try:
            return None if _clear(self._folder) else self.root
        finally:
            self._list.close()

    def _put(self, partial: Path, entry: FileEntry) -> None:
        print(json.dumps(entry), file=self._list)
        self.folder(os.path.dirname(entry.path))
        partial.replace(self.root + entry.path)


def _clear_if_abandoned(folder: Path) -> None:
    """Remove a mirror that a killed run left behind."""
    with suppress(OSError):
        if folder.lstat().st_uid == os.geteuid() and not folder.is_symlink():
            with (folder / "list").open() as held:
                fcntl.flock(held, fcntl.LOCK_EX | fcntl.LOCK_NB)
                _clear(folder)


def _clear(folder: Path) -> bool:
    """Remove the copies, but nothing that a tool has written. Returns whether the folder is gone."""
    for entry in _listed((folder / "list").read_text().splitlines()):
        if os.path.islink(path := f"{folder}/root{entry.path}") or matches(entry, path):
            os.unlink(path)
    for name in ("partial", "list"):
        (folder / name).unlink(missing_ok=True)
    for parent, _, _ in os.walk(folder, topdown=False):
        if os.path.basename(parent) == "__pycache__":
            shutil.rmtree(parent, ignore_errors=True)
        with suppress(OSError):
            os.rmdir(parent)
    return not folder.exists()


def _listed(lines: Iterable[str]) -> Iterable[FileEntry]:
    for line in lines:
        with suppress(ValueError):  # The last may be cut short.
            yield FileEntry(*json.loads(line))

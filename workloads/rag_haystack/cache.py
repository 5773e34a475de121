"""Cached folders that are built once, checked on every use, and removed when stale.

An entry is the folder `SLOT.KEY`. A slot keeps one entry, so a new key replaces the old one, except while
another run still reads it. All changes to a slot happen under its lock.
"""

import contextlib
import fcntl
import json
import os
import shutil
import sys
import time
import weakref
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path

from filelock import FileLock, Timeout

FORMAT = 1
MAX_IDLE_S = 30 * 24 * 3600
_MANIFEST = "manifest.json"


class CacheEntry:
    """A sound cached folder. No run removes it while this object lives."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        # Search workers reopen the index for each policy, so an open mapping would not be enough.
        lease = os.open(folder / _MANIFEST, os.O_RDONLY)
        weakref.finalize(self, os.close, lease)
        fcntl.flock(lease, fcntl.LOCK_SH)

    def keep_for(self, reader: object) -> None:
        """Stay alive for as long as `reader` does."""
        weakref.finalize(reader, lambda _: None, self)


def open_entry(root: Path, slot: str, key: str, build: Callable[[Path], None]) -> CacheEntry:
    """The entry for `key`. If it is missing or damaged, `build` first fills an empty folder."""
    root.mkdir(parents=True, exist_ok=True)
    _remove_idle(root)
    folder = root / f"{slot}.{key}"
    with _locked(root, slot):
        for other in root.glob(f"{slot}.*"):
            if other != folder:
                _remove_unless_leased(other)
        if not _is_sound(folder):
            _build(folder, root / f"{slot}.building", build)
        folder.chmod(0o700)  # Embeddings give away much of their text.
        os.utime(folder)
        return CacheEntry(folder)


def _lock(root: Path, slot: str) -> FileLock:
    return FileLock(root / f"lock-{slot}")


@contextlib.contextmanager
def _locked(root: Path, slot: str) -> Iterator[None]:
    lock = _lock(root, slot)
    try:
        lock.acquire(timeout=2)
    except Timeout:
        print("Waiting for another run that is building the index.", file=sys.stderr)
        lock.acquire()
    try:
        yield
    finally:
        lock.release()


def _build(folder: Path, draft: Path, build: Callable[[Path], None]) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    draft.mkdir(mode=0o700)
    try:
        build(draft)
        (draft / _MANIFEST).write_bytes(_manifest(draft))
        draft.rename(folder)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _is_sound(folder: Path) -> bool:
    try:
        return (folder / _MANIFEST).read_bytes() == _manifest(folder)
    except OSError:
        return False


def _manifest(folder: Path) -> bytes:
    files = {}
    for path in sorted(folder.iterdir()):
        if path.name != _MANIFEST and not path.name.startswith("."):
            checksum = 0
            with path.open("rb") as file:
                while block := file.read(1 << 20):
                    checksum = zlib.crc32(block, checksum)
                files[path.name] = {"bytes": file.tell(), "crc32": checksum}
    return json.dumps({"format": FORMAT, "files": files}).encode()


def _remove_unless_leased(folder: Path) -> None:
    try:
        with (folder / _MANIFEST).open("r+b") as lease:
            fcntl.flock(lease, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return
    except OSError:
        pass  # no manifest: what a killed build left behind
    shutil.rmtree(folder, ignore_errors=True)


def _remove_idle(root: Path) -> None:
    """Nobody opens the slot of a corpus that was moved or deleted, so age has to clear it."""

    def is_idle(folder: Path) -> bool:
        return time.time() - folder.stat().st_mtime > MAX_IDLE_S

    for folder in root.glob("*.*"):
        with contextlib.suppress(OSError):  # it is gone already, or its slot is busy
            if is_idle(folder):
                with _lock(root, folder.stem).acquire(timeout=0):
                    if is_idle(folder):
                        _remove_unless_leased(folder)

"""A request's scratch folder.

Commands may have left anything in it, and this code runs outside the sandbox. So it follows no link, and
opens nothing but regular files.
"""

import fcntl
import os
import shutil
import stat
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path

import agentsched as ags

from .patch import make_patch

_LEFT_OUT = (".git", ".hg", ".svn", ".venv", ".tox", ".*_cache", "__pycache__")
_SECRETS = (".env", ".env.*")
_TESTS = ("test*.py", "*_test.py", "conftest.py", "test", "tests")
_MAX_COPY_BYTES = 200_000_000
_PREFIX = "agentsched-swe-"

_leases: dict[Path, int] = {}
"""An open, locked file in each folder of this process. The lock ends with the process, however that ends."""


@dataclass(frozen=True)
class Scratch:
    """Commands work in `project` and `tmp`. `original` keeps what the project was, out of their sight."""

    root: Path

    @classmethod
    def create(cls) -> "Scratch":
        scratch = cls(Path(tempfile.mkdtemp(prefix=_PREFIX)).resolve())
        # Locked before it has its name, or another run could take the folder for abandoned.
        _leases[scratch.root] = lease = os.open(scratch.root / "new", os.O_CREAT | os.O_WRONLY, 0o600)
        with suppress(OSError):  # With no locks, there is no lease, and nobody else removes the folder.
            fcntl.flock(lease, fcntl.LOCK_EX)
            (scratch.root / "new").rename(scratch.root / "lease")
        for folder in (scratch.project, scratch.tmp, scratch.original):
            folder.mkdir()
        return scratch

    @property
    def project(self) -> Path:
        return self.root / "project"

    @property
    def tmp(self) -> Path:
        return self.root / "tmp"

    @property
    def original(self) -> Path:
        return self.root / "original"

    def fill(self, source: Mapping[str, str] | Path) -> None:
        """Start from files given by name and text, or from a copy of a folder."""
        if isinstance(source, Path):
            _copy(source.resolve(), self.original)
        else:
            for name, text in source.items():
                (self.original / name).write_text(text, encoding="utf-8")
        _copy(self.original, self.project)

    def diff(self) -> str:
        """All that has changed, as a patch for `git apply`."""
        _unlock(self.project)
        return make_patch(_files(self.original), _files(self.project), self.root)

    def restore_tests(self) -> None:
        """Put the original tests back, so that editing or deleting them does not make them pass."""
        _unlock(self.project)
        for name, source in _files(self.original).items():
            if source.is_symlink() or not any(fnmatch(part, test) for part in name.parts for test in _TESTS):
                continue
            for parent in reversed(name.parents[:-1]):
                folder = self.project / parent
                if folder.is_symlink() or not folder.is_dir():
                    folder.unlink(missing_ok=True)
                    folder.mkdir()
            target = self.project / name
            if target.is_dir() and not target.is_symlink():
                shutil.rmtree(target)
            target.unlink(missing_ok=True)
            shutil.copy(source, target)

    def remove(self, patience_s: float = 10.0) -> None:
        """The command of a cancelled request may still be writing, so one pass is not always enough."""
        deadline_s = time.monotonic() + patience_s
        shutil.rmtree(self.root, ignore_errors=True)
        while self.root.exists() and time.monotonic() < deadline_s:
            time.sleep(0.02)
            _unlock(self.root)
            shutil.rmtree(self.root, ignore_errors=True)
        if (lease := _leases.pop(self.root, None)) is not None:
            os.close(lease)


def remove_abandoned() -> None:
    """A run that was killed could not remove its own folders."""
    for root in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*"):
        with suppress(OSError):
            if root.is_symlink() or root.stat().st_uid != os.geteuid():
                continue
            with open(os.open(root / "lease", os.O_WRONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "wb") as lease:
                fcntl.flock(lease, fcntl.LOCK_EX | fcntl.LOCK_NB)
            Scratch(root).remove(patience_s=0.1)


def _walk(folder: Path, left_out: tuple[str, ...] = _LEFT_OUT) -> Iterator[os.DirEntry[str]]:
    """Parents come before their contents. Venvs are left out, whatever their names."""
    with os.scandir(folder) as listing:
        entries = list(listing)
    for entry in entries:
        if any(fnmatch(entry.name, pattern) for pattern in left_out):
            continue
        if not entry.is_dir(follow_symlinks=False):
            yield entry
        elif not os.path.lexists(os.path.join(entry, "pyvenv.cfg")):
            yield entry
            yield from _walk(Path(entry), left_out)


def _files(folder: Path) -> dict[Path, Path]:
    """The regular files and the links, by relative name."""
    paths = (Path(entry) for entry in _walk(folder) if entry.is_symlink() or entry.is_file())
    return {path.relative_to(folder): path for path in paths}


def _copy(source: Path, target: Path) -> None:
    """It never makes `target` itself, so a copy that outlives a cancelled request leaves nothing behind."""
    if target.is_relative_to(source):
        raise ags.InputError(f"{source} holds the folder for temporary files, so it cannot be copied there")
    size_bytes = 0
    for entry in _walk(source, (*_LEFT_OUT, *_SECRETS)):
        path = Path(entry)
        copy = target / path.relative_to(source)
        if entry.is_symlink():
            # A link that led out of the copy would let a command change the user's files.
            if (end := Path(os.path.realpath(path))).is_relative_to(source):
                copy.symlink_to(os.path.relpath(end, path.parent))
        elif entry.is_dir():
            copy.mkdir()
        elif entry.is_file():
            size_bytes += entry.stat().st_size
            if size_bytes > _MAX_COPY_BYTES:
                raise ags.InputError(f"{source} is too large to copy: over {_MAX_COPY_BYTES // 10**6} MB")
            shutil.copyfile(path, copy)
            copy.chmod(entry.stat().st_mode & 0o777 | 0o600)


def _unlock(root: Path) -> None:
    """Take back any permission that a command has removed."""

    def allow(path: str | Path) -> None:
        with suppress(OSError):
            mode = os.lstat(path).st_mode
            needed = 0o700 if stat.S_ISDIR(mode) else 0o400 if stat.S_ISREG(mode) else 0
            if mode & needed != needed:
                os.chmod(path, stat.S_IMODE(mode) | needed)

    allow(root)
    for folder, folders, files in os.walk(root):
        for name in (*folders, *files):
            allow(os.path.join(folder, name))

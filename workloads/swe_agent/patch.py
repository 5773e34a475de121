"""The difference between two sets of files, as a patch for `git apply`.

Git is handed the files' bytes and never looks into the folders, so nothing that a command has left in them
(attributes, ignore rules, links, pipes) can steer it.
"""

import filecmp
import os
import re
import subprocess
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path

import agentsched as ags

_MAX_CHANGED_BYTES = 200_000_000


def make_patch(before: Mapping[Path, Path], after: Mapping[Path, Path], temporary: Path) -> str:
    """Each mapping gives the regular files and links by relative name. Git's files go under `temporary`."""
    same = {name for name in before.keys() & after.keys() if _same(before[name], after[name])}
    old, new = ({name: files[name] for name in files.keys() - same} for files in (before, after))
    sizes = {name: path.lstat().st_size for name, path in new.items()}
    if sum(sizes.values()) > _MAX_CHANGED_BYTES:
        raise ags.ToolError(
            f"the changed files are too large for a patch: over {_MAX_CHANGED_BYTES // 10**6} MB, "
            f"of which the largest is {max(sizes, key=sizes.__getitem__)}"
        )
    with tempfile.TemporaryDirectory(dir=temporary) as repository:
        _git(repository, "init", "--bare", "--template=")
        _git(repository, "fast-import", given=b"".join([*_commit(b"old", old), *_commit(b"new", new)]))
        (attributes := Path(repository, "info/attributes")).parent.mkdir()
        attributes.write_bytes(b"".join(_mark_other_encodings([*old.items(), *new.items()])))
        return _git(repository, "diff-tree", "--patch", "--binary", "old", "new").decode()


def _git(repository: str, *arguments: str, given: bytes = b"") -> bytes:
    # With no HOME either, none of the user's settings can change the format.
    settings = {"GIT_DIR": repository, "GIT_CONFIG_NOSYSTEM": "1", "GIT_ATTR_NOSYSTEM": "1"}
    done = subprocess.run(
        ["git", *arguments],
        input=given,
        capture_output=True,
        cwd=repository,
        env=settings | {"PATH": os.environ.get("PATH", os.defpath)},
        check=False,
    )
    if done.returncode:
        raise ags.ToolError(f"git {arguments[0]} failed: {done.stderr.decode(errors='replace').strip()}")
    return done.stdout


def _commit(branch: bytes, files: Mapping[Path, Path]) -> Iterator[bytes]:
    """A commit of these files, in the language of `git fast-import`."""
    yield b"commit refs/heads/%s\ncommitter <> 0 +0000\ndata 0\n" % branch
    for name, path in files.items():
        quoted, content = b"".join(b"\\%03o" % byte for byte in bytes(name)), _content(path)
        yield b'M %s inline "%s"\ndata %d\n%s\n' % (_mode(path), quoted, len(content), content)


def _mark_other_encodings(files: list[tuple[Path, Path]]) -> Iterator[bytes]:
    """The patch has to be valid text, so a file that is not UTF-8 goes into it as binary."""
    for name, path in files:
        try:
            _content(path).decode()
        except UnicodeDecodeError:
            yield b"/%s binary\n" % re.sub(rb"[^\w./]", b"?", bytes(name))


def _same(old: Path, new: Path) -> bool:
    if _mode(old) != _mode(new):
        return False
    return _content(old) == _content(new) if old.is_symlink() else filecmp.cmp(old, new, shallow=False)


def _mode(path: Path) -> bytes:
    return b"120000" if path.is_symlink() else b"100755" if path.stat().st_mode & 0o100 else b"100644"


def _content(path: Path) -> bytes:
    return os.readlink(bytes(path)) if path.is_symlink() else path.read_bytes()

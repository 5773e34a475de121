"""The files that a worker needs on another machine: the user's own modules, and what its tools declare.

Installed packages are not sent. A module is the user's if it lives anywhere else.
"""

import csv
import dis
import functools
import glob
import importlib.util
import inspect
import os
import site
import stat
import sys
import sysconfig
import warnings
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatch
from importlib.machinery import ModuleSpec, all_suffixes
from types import CodeType
from typing import Any, NamedTuple

from agentsched.core.errors import InputError
from agentsched.runtime.tools import Tool

MAX_FILES = 100_000
_NOT_DATA = (
    *("__pycache__", ".*_cache", ".hypothesis", ".ipynb_checkpoints", ".tox", ".nox", ".coverage*"),
    *(".git*", ".hg*", ".svn", ".keep", ".*ignore", ".editorconfig", ".flake8", ".python-version"),
    *(".idea", ".vscode", ".*.sw?", ".#*", ".DS_Store", "._*", ".nfs*"),
)
"""What caches, version control, editors and file systems leave in a package."""


class FileEntry(NamedTuple):
    """A file, or an empty folder, as the driver sees it."""

    path: str
    size: int
    mtime_ns: int
    mode: int


@dataclass(frozen=True)
class Manifest:
    """`hidden` are the paths of the hidden files in packages that no tool has declared."""

    entries: tuple[FileEntry, ...]
    import_path: tuple[str, ...]
    cwd: str
    hidden: frozenset[str]

    def check_sendable(self, missing: Iterable[FileEntry]) -> None:
        """Raises `InputError` if a node lacks what is not sent, since a tool might then answer otherwise."""
        for entry in missing:
            if entry.path in self.hidden:
                raise InputError(
                    f"{entry.path} is hidden and may hold secrets, so it is not sent with its package: "
                    "list it in the tool's files=, or move it out of the package"
                )
            if not stat.S_ISREG(entry.mode) and not stat.S_ISDIR(entry.mode):
                raise InputError(
                    f"{entry.path} is not a regular file, so it cannot be sent: "
                    "give the tool on_driver=True, or move it"
                )


def manifest(tools: Collection[Tool[..., Any]]) -> Manifest:
    entries = {entry.path: entry for tool in tools for entry in declared_files(tool)}
    allowed = set(entries)
    roots = [os.path.abspath(root) for root in sys.path if not _installed(os.path.abspath(root))]
    loaded = dict(sys.modules)
    names = set(users_modules())
    # What a function imports when it is called has not been loaded yet.
    names.update(name for tool in tools for code in _codes(tool) for name in _imported_by(code))
    if script := getattr(loaded.get("__main__"), "__file__", None):
        names.update(_imports_of(_entry(script)) if os.path.isfile(script) and not _installed(script) else ())
    seen = {"__main__", "agentsched", "ray"}
    while todo := names - seen:
        seen |= todo
        for name in todo:
            for root, entry, is_hidden in _files_of(_spec(loaded.get(name)) or _find(name)):
                roots.append(root)
                entries[entry.path] = entry
                if not is_hidden:
                    allowed.add(entry.path)
                    names.update(_imports_of(entry))
                _check_count(len(entries), f"the module {name}")
    hidden = frozenset(entries.keys() - allowed)
    return Manifest(tuple(entries.values()), tuple(dict.fromkeys(roots)), os.getcwd(), hidden)


def users_modules() -> frozenset[str]:
    """The top-level names of the user's loaded modules, including the package of one run with -m."""
    specs = filter(None, map(_spec, sys.modules.copy().values()))
    return frozenset(spec.name.partition(".")[0] for spec in specs if _is_users(spec))


def declared_files(tool: Tool[..., Any]) -> list[FileEntry]:
    entries = []
    for path in tool.files:
        try:
            for entry in _walk(path, in_package=False):
                entries.append(entry)
                _check_count(len(entries), f"the files of {tool.name}")
        except OSError as error:
            raise InputError(
                f"cannot read {error.filename or path}, one of the files of {tool.name}: {error.strerror}"
            ) from None
    return entries


def _check_count(count: int, what: str) -> None:
    if count > MAX_FILES:
        raise InputError(f"with {what}, a worker would need more than {MAX_FILES:,} files")


def _entry(path: str) -> FileEntry:
    status = os.stat(path)
    return FileEntry(path, status.st_size, status.st_mtime_ns, status.st_mode)


def _walk(path: str, *, in_package: bool, above: tuple[str, ...] = ()) -> Iterator[FileEntry]:
    """Links are followed, since a model in a cache is made of them, but not round a loop."""
    entry = _entry(path)
    if not stat.S_ISDIR(entry.mode):
        yield entry
    elif (real := os.path.realpath(path)) not in above:
        children = [os.path.join(path, name) for name in sorted(os.listdir(path)) if name != "__pycache__"]
        children = list(filter(_is_package_data if in_package else os.path.exists, children))
        if not children:
            yield entry._replace(size=0)
        for child in children:
            yield from _walk(child, in_package=in_package, above=(*above, real))


def _is_package_data(path: str) -> bool:
    """False for a virtual environment, and for what a tool could not read on this machine either."""
    return (
        not any(fnmatch(os.path.basename(path), pattern) for pattern in _NOT_DATA)
        and not any(os.path.exists(os.path.join(path, mark)) for mark in ("pyvenv.cfg", "conda-meta"))
        and os.access(path, os.R_OK | (os.X_OK if os.path.isdir(path) else 0))
    )


def _spec(module: object) -> ModuleSpec | None:
    """A module's spec, read without `getattr`, which would make a lazy module load."""
    spec = inspect.getattr_static(module, "__spec__", None)
    return spec if isinstance(spec, ModuleSpec) else None


def _find(name: str) -> ModuleSpec | None:
    try:
        return importlib.util.find_spec(name)
    except (ImportError, ValueError):
        return None


def _places(spec: ModuleSpec) -> list[str]:
    places = spec.submodule_search_locations or ([spec.origin] if spec.origin and spec.has_location else [])
    return [os.path.abspath(place) for place in places]


def _is_users(spec: ModuleSpec) -> bool:
    return spec.has_location and not _installed(spec.origin or "")


def _files_of(spec: ModuleSpec | None) -> Iterator[tuple[str, FileEntry, bool]]:
    """Each file of a top-level module of the user's, as (import folder, file, whether it is hidden)."""
    for place in _places(spec) if spec else ():
        if spec is None or _installed(place) or not os.access(place, os.R_OK):
            continue
        # Any folder passes for a namespace package, such as one of logs with the name of an optional library.
        is_package = spec.has_location or spec.name in sys.modules
        if not is_package and not any(_is_code(entry.path) for entry in _walk(place, in_package=True)):
            continue
        root, name = os.path.split(place)
        for entry in _walk(place, in_package=True):
            yield root, entry, "/." in entry.path.removeprefix(place)
        for paths in _records(root, os.stat(root).st_mtime_ns):
            if any(path.partition("/")[0] == name for path in paths):
                files = (os.path.join(root, path) for path in paths)
                yield from ((root, _entry(file), False) for file in files if os.path.isfile(file))


def _is_code(path: str) -> bool:
    return path.endswith(tuple(all_suffixes()))


@functools.lru_cache(maxsize=64)
def _records(root: str, mtime_ns: int) -> list[list[str]]:
    """The files of each library that `pip install --target` has put here.

    Such a library needs more than its package: its metadata, and the shared libraries that lie beside it.
    """
    records = []
    for record in glob.glob("*.dist-info/RECORD", root_dir=root):
        with suppress(OSError, ValueError, csv.Error):
            with open(os.path.join(root, record), encoding="utf-8", newline="") as file:
                paths = [os.path.normpath(row[0]) for row in csv.reader(file) if row]
            records.append([p for p in paths if not p.startswith(("/", "../")) and "__pycache__" not in p])
    return records


def _installed(path: str) -> bool:
    folders = {"site-packages", "dist-packages"}
    return (path + os.sep).startswith(_libraries()) or not folders.isdisjoint(path.split(os.sep))


@functools.cache
def _libraries() -> tuple[str, ...]:
    paths = [sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "scripts")]
    return tuple(path + os.sep for path in (*paths, *site.getsitepackages()))


def _codes(tool: Tool[..., Any]) -> Iterator[CodeType]:
    for function in (tool.function, tool.setup, tool.batch and tool.batch.many):
        function = getattr(function, "func", function)
        for part in vars(function).values() if isinstance(function, type) else (function,):
            if isinstance(code := getattr(part, "__code__", None), CodeType):
                yield code


@functools.lru_cache(maxsize=MAX_FILES)
def _imports_of(entry: FileEntry) -> frozenset[str]:
    if entry.path.endswith(".py") and stat.S_ISREG(entry.mode):
        with suppress(OSError, SyntaxError, ValueError), warnings.catch_warnings(action="ignore"):
            with open(entry.path, "rb") as file:
                code = compile(file.read(), entry.path, "exec", dont_inherit=True)
            return frozenset(_imported_by(code))
    return frozenset()


def _imported_by(code: CodeType) -> Iterator[str]:
    """Relative imports are left out: `from .data import x` has nothing to do with a top-level `data`."""
    instructions = [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]
    for index, instruction in enumerate(instructions):
        if instruction.opname == "IMPORT_NAME":
            if not instructions[index - 2].argval:  # The level, which comes before the names.
                yield instruction.argval.partition(".")[0]
        elif isinstance(instruction.argval, CodeType):
            yield from _imported_by(instruction.argval)

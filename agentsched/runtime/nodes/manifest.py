"""The files that a worker needs on another machine: the user's own modules, and what its tools declare.

Installed packages are the node's own affair. A module is the user's if it lives anywhere else.
"""

import dis
import functools
import importlib.util
import inspect
import os
import site
import stat
import sys
import sysconfig
import warnings
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from importlib.machinery import ModuleSpec, all_suffixes
from types import CodeType
from typing import Any, NamedTuple

from agentsched.core.errors import InputError
from agentsched.runtime.tools import Tool

MAX_FILES = 100_000
PACKAGE_DATA_BYTES = 8 << 20
"""A larger file inside a package travels only if a tool declares it."""


class Entry(NamedTuple):
    """A file, or an empty folder, as the driver sees it."""

    path: str
    size: int
    mtime_ns: int
    mode: int


@dataclass(frozen=True)
class Manifest:
    entries: tuple[Entry, ...]
    import_path: tuple[str, ...]
    cwd: str


def manifest(tools: Collection[Tool[..., Any]]) -> Manifest:
    entries = {entry.path: entry for tool in tools for entry in declared_files(tool)}
    roots = [os.path.abspath(root) for root in sys.path if not _installed(os.path.abspath(root))]
    loaded = dict(sys.modules)
    specs = {name: _spec(module) for name, module in loaded.items()}
    names = {name.partition(".")[0] for name, spec in specs.items() if spec and _is_users(spec)}
    # What a function imports when it is called has not been loaded yet.
    names.update(name for tool in tools for code in _codes(tool) for name in _imported_by(code))
    if script := getattr(loaded.get("__main__"), "__file__", None):
        names.update(_imports_of(_entry(script)) if os.path.isfile(script) and not _installed(script) else ())
    seen = {"__main__", "agentsched"}
    while todo := names - seen:
        seen |= todo
        for name in todo:
            for root, entry in _files_of(specs.get(name) or _find(name)):
                roots.append(root)
                entries[entry.path] = entry
                names.update(_imports_of(entry))
                _check_count(len(entries), f"the module {name}")
    return Manifest(tuple(entries.values()), tuple(dict.fromkeys(roots)), os.getcwd())


def declared_files(tool: Tool[..., Any]) -> list[Entry]:
    entries = []
    for path in tool.files:
        try:
            for entry in _walk(path, hidden=True):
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


def _entry(path: str) -> Entry:
    status = os.stat(path)
    return Entry(path, status.st_size, status.st_mtime_ns, status.st_mode)


def _walk(path: str, *, hidden: bool, above: tuple[str, ...] = ()) -> Iterator[Entry]:
    """Links are followed, since a model in a cache is made of them, but not round a loop."""
    entry = _entry(path)
    if stat.S_ISREG(entry.mode):
        yield entry
    elif stat.S_ISDIR(entry.mode) and (real := os.path.realpath(path)) not in above:
        names = [name for name in os.listdir(path) if name != "__pycache__" and (hidden or name[0] != ".")]
        if not names:
            yield entry._replace(size=0)
        for child in (os.path.join(path, name) for name in sorted(names)):
            if os.path.exists(child) and (hidden or os.access(child, os.R_OK)):
                yield from _walk(child, hidden=hidden, above=(*above, real))


def _spec(module: object) -> ModuleSpec | None:
    """Without `getattr`, which would make a lazy module load."""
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


def _files_of(spec: ModuleSpec | None) -> Iterator[tuple[str, Entry]]:
    """Those of a top-level module of the user's, each with the folder from which that is imported."""
    for place in _places(spec) if spec else ():
        if spec is None or _installed(place) or not os.path.exists(place):
            continue
        for entry in _walk(place, hidden=False):
            # Any folder passes for a namespace package, so only its code is taken.
            data = spec.has_location and entry.size <= PACKAGE_DATA_BYTES
            if data or entry.path.endswith(tuple(all_suffixes())):
                yield os.path.dirname(place), entry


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


@functools.lru_cache(maxsize=4096)
def _imports_of(entry: Entry) -> frozenset[str]:
    if entry.path.endswith(".py"):
        with suppress(OSError, SyntaxError, ValueError), warnings.catch_warnings(action="ignore"):
            with open(entry.path, "rb") as file:
                code = compile(file.read(), entry.path, "exec", dont_inherit=True)
            return frozenset(_imported_by(code))
    return frozenset()


def _imported_by(code: CodeType) -> Iterator[str]:
    for instruction in dis.get_instructions(code):
        if instruction.opname == "IMPORT_NAME" and instruction.argval:
            yield instruction.argval.partition(".")[0]
        elif isinstance(instruction.argval, CodeType):
            yield from _imported_by(instruction.argval)

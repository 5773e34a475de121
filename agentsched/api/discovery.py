"""Finds what an agent uses by reading it, not by running it, so that workers are warm before it starts."""

import functools
import os
import sys
import sysconfig
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from types import CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

from agentsched.api import llm
from agentsched.core.errors import InputError, unknown
from agentsched.core.work import KINDS, Kind
from agentsched.runtime import context
from agentsched.runtime.tools import Tool

_MAX_OBJECTS = 20_000
_MAX_ITEMS = 200
"""A longer container holds data, not tools."""
_OUR_FOLDERS = (os.path.dirname(llm.__file__), os.path.dirname(context.__file__))
_PLAIN = (str, bytes, int, float, type(None))
_TRANSPORT = "agentsched.transport"
"""By name, because it is a layer above this one and takes long to import."""


@dataclass(frozen=True)
class Needs:
    """A tool that is missed here still runs; its first calls wait for a worker to start."""

    name: str
    tools: Sequence[Tool[..., Any]]
    uses_llm: bool

    def kind(self, declared: Kind | None) -> Kind:
        """An agent that calls the LLM and no tool is GPU-heavy, unless it is declared otherwise."""
        if declared is not None and declared not in KINDS:
            raise unknown("kind", str(declared), KINDS)
        return declared or ("gpu" if self.uses_llm and not self.tools else "cpu")


def discover(agent: Any) -> Needs:
    if not callable(agent):
        raise InputError(f"an agent must be an async function of one input, not {agent!r}")
    tools, uses_llm = [], False
    seen: dict[int, Any] = {}
    queue = deque([agent])
    while queue and len(seen) < _MAX_OBJECTS:
        value = queue.popleft()
        if type(value) in _PLAIN or id(value) in seen:
            continue
        seen[id(value)] = value
        if type(value) is Tool:
            tools.append(value)
        elif _reaches_llm(value):
            uses_llm = True
        elif not str(type(value).__module__).startswith(("agentsched.runtime", "agentsched.api")):
            queue.extend(_referents(value))
    function = getattr(agent, "func", agent)
    return Needs(getattr(function, "__name__", type(function).__name__), tools, uses_llm)


def _reaches_llm(value: Any) -> bool:
    """Whether it is an LLM call, or a class or function of the HTTP transport."""
    if type(value) is FunctionType or type(value) is type:
        return (
            value is llm.chat
            or value is llm.generate
            or str(getattr(value, "__module__", "")).startswith(_TRANSPORT)
        )
    return False


def _referents(value: Any) -> Iterator[Any]:
    # By type, not isinstance, and through __dict__, so that no lazy module or proxy is woken.
    kind = type(value)
    if kind is FunctionType:
        yield from _used_by(value)
    elif kind is MethodType:
        yield from (value.__func__, value.__self__)
    elif kind is functools.partial:
        yield from (value.func, *value.args, *value.keywords.values())
    elif issubclass(kind, dict | list | tuple | set | frozenset):
        if len(value) <= _MAX_ITEMS:
            yield from value.values() if issubclass(kind, dict) else value
    elif issubclass(kind, type):
        yield from (member for base in value.__mro__ for member in _own_methods(base))
    elif not issubclass(kind, ModuleType):
        yield kind
        yield from _attributes(value)


def _attributes(value: Any) -> Iterator[Any]:
    """Slots count too: they are where pydantic, and so most frameworks, keep private attributes."""
    with suppress(AttributeError):
        yield object.__getattribute__(value, "__dict__")
    for base in type(value).__mro__:
        if "__slots__" in vars(base):
            for member in vars(base).values():
                if type(member) is MemberDescriptorType:
                    with suppress(AttributeError, TypeError):
                        yield member.__get__(value)


def _own_methods(cls: type) -> Iterator[Any]:
    for member in vars(cls).values():
        member = member.__func__ if type(member) in (staticmethod, classmethod) else member
        if type(member) is Tool or (type(member) is FunctionType and not _in_library(member)):
            yield member


def _used_by(function: FunctionType) -> Iterator[Any]:
    for cell in function.__closure__ or ():
        try:
            content = cell.cell_contents
        except ValueError:
            continue
        yield from _through_modules(content, _names(function.__code__), set())
    yield from (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values())
    if not _in_library(function):
        names = _names(function.__code__)
        for name in names:
            yield from _through_modules(function.__globals__.get(name), names, set())


def _through_modules(value: Any, names: Sequence[str], opened: set[int]) -> Iterator[Any]:
    """The value, or for a module, those of its attributes that the code names."""
    if not issubclass(type(value), ModuleType):
        yield value
    elif id(value) not in opened:
        opened.add(id(value))
        for name in names:
            # agentsched loads its names on first use. Other modules are read without waking them.
            ours = value is sys.modules["agentsched"]
            member = getattr(value, name, None) if ours else vars(value).get(name)
            yield from _through_modules(member, names, opened)


def _names(code: CodeType) -> list[str]:
    inner = (name for constant in code.co_consts if type(constant) is CodeType for name in _names(constant))
    return list(dict.fromkeys((*code.co_names, *inner)))


def _in_library(function: FunctionType) -> bool:
    """Whether the function's globals would only lead into a library, such as asyncio or a framework."""
    path = function.__code__.co_filename
    if path.startswith(_OUR_FOLDERS):
        return True
    # An agent may be installed too. Its module then holds a tool, or something imported from here.
    ours = {id(sys.modules[name]) for name in ("agentsched", _TRANSPORT) if name in sys.modules}
    return path.startswith(_library_folders()) and not any(
        type(value) is Tool or id(value) in ours or _reaches_llm(value)
        for value in function.__globals__.values()
    )


@functools.cache
def _library_folders() -> tuple[str, ...]:
    return tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))

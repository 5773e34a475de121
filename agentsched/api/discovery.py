"""Find the tools and LLM calls that an agent refers to, without running it, so that workers start early."""

import functools
import gc
import sys
import sysconfig
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from types import CodeType, CoroutineType, FrameType, FunctionType, ModuleType
from typing import Any

from agentsched.api import llm
from agentsched.core.errors import InputError, unknown
from agentsched.core.work import KINDS, Kind
from agentsched.runtime.tools import Tool

_MAX_OBJECTS = 20_000
_MAX_ITEMS = 200
"""A longer container is assumed to hold data, and is not searched."""
_NOT_SEARCHED = (str, bytes, int, float, type(None), CodeType, CoroutineType, FrameType, ModuleType)
_INTERNAL = ("agentsched.api", "agentsched.runtime")
_TRANSPORT = "agentsched.transport"


@dataclass(frozen=True)
class AgentNeeds:
    """What an agent uses. A tool that is missed still runs, but its first calls wait for a worker."""

    name: str
    tools: Sequence[Tool[..., Any]]
    uses_llm: bool

    def kind(self, declared: Kind | None) -> Kind:
        """An agent that calls the LLM and no tool is GPU-heavy, unless it is declared otherwise."""
        if declared is not None and declared not in KINDS:
            raise unknown("kind", str(declared), KINDS)
        return declared or ("gpu" if self.uses_llm and not self.tools else "cpu")


def discover(agent: Any) -> AgentNeeds:
    """Search breadth-first from the agent. `type()` is used because `isinstance` would load a lazy proxy."""
    if not callable(agent):
        raise InputError(f"an agent must be an async function of one input, not {agent!r}")
    seen: dict[int, Any] = {}
    queue = deque([agent])
    while queue and len(seen) < _MAX_OBJECTS:
        value = queue.popleft()
        if id(value) not in seen and not issubclass(type(value), _NOT_SEARCHED):
            seen[id(value)] = value
            queue.extend(_referents(value))
    function = getattr(agent, "func", agent)
    tools = [value for value in seen.values() if type(value) is Tool]
    uses_llm = any(map(_is_llm_call, seen.values()))
    return AgentNeeds(getattr(function, "__name__", type(function).__name__), tools, uses_llm)


def _is_llm_call(value: Any) -> bool:
    if type(value) is not FunctionType and type(value) is not type:
        return False
    return value in (llm.chat, llm.generate) or str(getattr(value, "__module__", "")).startswith(_TRANSPORT)


def _referents(value: Any) -> list[Any]:
    kind = type(value)
    if kind is FunctionType:
        names = list(dict.fromkeys(_names(value.__code__)))
        used = gc.get_referents(*value.__closure__ or ())
        used += map(value.__globals__.get, () if _is_library(value.__globals__) else names)
        return [value.__defaults__, value.__kwdefaults__, *_with_module_attributes(used, names)]
    if issubclass(kind, type):
        module = sys.modules.get(str(getattr(value, "__module__", "")))
        return [] if _is_library(getattr(module, "__dict__", {})) else gc.get_referents(value)
    is_data = issubclass(kind, dict | list | tuple | set | frozenset | deque) and len(value) > _MAX_ITEMS
    return [] if is_data or str(kind.__module__).startswith(_INTERNAL) else gc.get_referents(value)


def _names(code: CodeType) -> Iterator[str]:
    """Global and attribute names, with those of nested functions, which `inspect.getclosurevars` omits."""
    yield from code.co_names
    for constant in code.co_consts:
        if type(constant) is CodeType:
            yield from _names(constant)


def _with_module_attributes(values: list[Any], names: Sequence[str]) -> list[Any]:
    """Add the attributes in `names` of each module among `values`, and of its submodules."""
    opened = set()
    for value in values:  # The list grows during the loop.
        if issubclass(type(value), ModuleType) and id(value) not in opened:
            opened.add(id(value))
            # The package binds `chat` and `generate` only on first use.
            lazy = {"chat": llm.chat, "generate": llm.generate} if value is sys.modules["agentsched"] else {}
            values += [vars(value).get(name, lazy.get(name)) for name in names]
    return values


def _is_library(namespace: dict[str, Any]) -> bool:
    """Whether a module is ours, or is installed and uses nothing of ours. An agent may be installed too."""
    if str(namespace.get("__name__")).startswith(_INTERNAL):
        return True
    ours = {id(sys.modules[name]) for name in ("agentsched", _TRANSPORT) if name in sys.modules}
    return str(namespace.get("__file__")).startswith(_library_folders()) and not any(
        type(value) is Tool or id(value) in ours or _is_llm_call(value) for value in namespace.values()
    )


@functools.cache
def _library_folders() -> tuple[str, ...]:
    return sysconfig.get_path("stdlib"), *(folder for folder in sys.path if folder.endswith("-packages"))

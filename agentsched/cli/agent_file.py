"""`file.py:agent` as a workload."""

import dataclasses
import importlib.util
import inspect
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Annotated, Any, Literal

from agentsched.authoring import Workload
from agentsched.core.errors import InputError, unknown
from agentsched.runtime.tools import Tool


def loader(path: Path, name: str) -> Callable[..., Workload]:
    """The file is imported only when the workload is loaded, so that bad flags fail before it runs."""
    if not path.is_file():
        raise InputError(f"cannot read {path}: there is no such file")

    def load(
        *, kind: Annotated[Literal["cpu", "gpu"] | None, "CPU-heavy or GPU-heavy (default: learned)"] = None
    ) -> Workload:
        members = vars(imported(path.resolve()))
        if name not in members:
            agents = [key for key, value in members.items() if inspect.iscoroutinefunction(value)]
            raise InputError(f"{path}: {unknown('agent', name, agents or ['(it has no async function)'])}")
        agent = members[name]
        if isinstance(agent, Workload):
            unused = [f"--kind has no effect on {name}, a Workload that declares its own."] if kind else []
            return dataclasses.replace(agent, notes=[*agent.notes, *unused])
        if not _is_async(agent):
            raise InputError(f"{path}: {name} must be an async function of one input")
        return Workload(agent=agent, inputs=(), kind=kind, settings={"file": str(path)})

    return load


def _is_async(agent: Any) -> bool:
    if isinstance(agent, Tool) or not callable(agent):
        return isinstance(agent, Tool)
    return any(map(inspect.iscoroutinefunction, (agent, inspect.unwrap(agent), type(agent).__call__)))


def imported(path: Path) -> ModuleType:
    # As for a script, its neighbours can be imported, here and in the workers.
    if str(path.parent) not in sys.path:
        sys.path.insert(0, str(path.parent))
    name = path.stem
    while name in sys.modules:
        if getattr(sys.modules[name], "__file__", None) == str(path):
            return sys.modules[name]
        name += "_"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None and spec.loader is not None
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except (Exception, SystemExit) as error:
        del sys.modules[name]
        lines = [
            frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)
        ]
        where = f"{path}, line {lines[-1]}" if lines else path
        raise InputError(f"{where}: {type(error).__name__}: {error}") from error
    return module

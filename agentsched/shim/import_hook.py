"""Patches `subprocess` and `asyncio` when a program imports them, so that other programs pay nothing.

This runs at every start of Python. It imports nothing else, not even `__future__`.
"""

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

# A module that we patch, and the module of ours whose `patch` does it.
PATCHERS = {"subprocess": "popen_patch", "asyncio.unix_events": "asyncio_patch"}


def install() -> None:
    sys.meta_path.insert(0, _PatchingFinder())
    for name in PATCHERS:
        if name in sys.modules:  # A .pth file has imported it.
            _call(PATCHERS[name], "patch", sys.modules[name])


def _call(module: str, function: str, *arguments: object) -> None:
    try:
        getattr(__import__(module, globals(), level=1), function)(*arguments)
    except (ImportError, AttributeError):
        pass  # A Python that is not CPython, or a program's own module of the same name.


class _PatchingFinder:
    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> "Any":
        if name not in PATCHERS:
            return None
        later = [
            each for each in sys.meta_path[sys.meta_path.index(self) + 1 :] if hasattr(each, "find_spec")
        ]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in later)), None)
        if spec and hasattr(spec.loader, "exec_module"):
            spec.loader = _PatchingLoader(spec.loader)  # type: ignore[assignment]
        return spec


class _PatchingLoader:
    def __init__(self, loader: "Any") -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> "Any":
        return getattr(self._loader, name)

    def exec_module(self, module: "Any") -> None:
        name = module.__spec__.name
        module.__loader__ = module.__spec__.loader = self._loader
        # First, because `subprocess` keeps its own references to `os.waitpid`.
        _call("popen_patch", "patch_waitpid")
        self._loader.exec_module(module)
        _call(PATCHERS[name], "patch", module)

"""Register our attention with transformers when that is imported. Importing it here would take seconds."""

import importlib
import sys
from collections.abc import Sequence
from importlib.abc import Loader
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType
from typing import Any

NAME = "agentsched"
_MODELS = "transformers.modeling_utils"  # no model can be made without it


def register_with_transformers() -> None:
    if _MODELS in sys.modules:
        _register(importlib.import_module(_MODELS))  # waits, should another thread be importing it
    else:
        sys.meta_path.insert(0, _Watcher())


def _register(models: ModuleType) -> None:
    from transformers.masking_utils import AttentionMaskInterface

    from agentsched.attention._transformers import attention_forward, make_mask

    models.AttentionInterface.register(NAME, attention_forward)
    # Without this, transformers would pass no mask at all, and padding would silently count.
    AttentionMaskInterface.register(NAME, make_mask)


class _Watcher:
    """An import hook that lets the other finders locate modules, and wraps the loader of one module."""

    def __init__(self) -> None:
        self._asking = False

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != _MODELS or self._asking:
            return None
        self._asking = True
        try:
            spec = find_spec(name)
        finally:
            self._asking = False
        if spec is not None and spec.loader is not None:
            spec.loader = _ThenRegister(spec.loader)
        return spec


class _ThenRegister(Loader):
    def __init__(self, loader: Loader) -> None:
        self._loader = loader

    def exec_module(self, module: ModuleType) -> None:
        self._loader.exec_module(module)
        _register(module)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

"""One file or folder a policy. A frozen dataclass here with a `name` and a `build` is found by that name.

Each of its fields that is marked with `Option` becomes a flag and a key of a scenario's [policy].
"""

import dataclasses
import functools
import importlib
import pkgutil
from typing import Any

from agentsched.core.declarations import Option, annotations_of
from agentsched.core.errors import InputError, unknown
from agentsched.core.policy import Policy

DEFAULT = "auto"


@functools.cache
def known() -> dict[str, Any]:
    """Each policy's class by its name."""
    modules = [importlib.import_module(f"{__name__}.{file.name}") for file in pkgutil.iter_modules(__path__)]
    classes = (value for module in modules for value in vars(module).values() if isinstance(value, type))
    return {cls.name: cls for cls in classes if hasattr(cls, "name") and hasattr(cls, "build")}


def options_of(cls: type) -> dict[str, Any]:
    """The type hint of each field that is marked with `Option`."""
    return {
        name: hint
        for name, hint in annotations_of(cls).items()
        if any(isinstance(mark, Option) for mark in getattr(hint, "__metadata__", ()))
    }


def taking(option: str) -> list[str]:
    """The names of the policies that have this option."""
    return [name for name, cls in known().items() if option in options_of(cls)]


def resolve(policy: Policy | str, /, **options: object) -> Policy:
    """A policy object as it is, or the named policy with those of `options` that it has."""
    if not isinstance(policy, str):
        if isinstance(policy, type) or not hasattr(policy, "build"):
            raise InputError(f"policy must be a name or a policy object such as Comb(), not {policy!r}")
        return policy
    if policy not in known():
        raise unknown("policy", policy, known())
    cls = known()[policy]
    fields = {field.name for field in dataclasses.fields(cls)}
    made: Policy = cls(**{name: value for name, value in options.items() if name in fields})
    return made

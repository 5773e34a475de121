"""Pickles a tool's exception so that the agent gets the same type, message and attributes.

Plain pickle calls the class with `args`, which fails or garbles the message for most exceptions that have an
`__init__` of their own, and gives up on the whole exception if one attribute holds a socket or a lock.
"""

import io
import pickle
import traceback
from collections.abc import Callable, Mapping
from contextlib import suppress
from types import MemberDescriptorType
from typing import Any
from urllib.error import HTTPError

import cloudpickle

from agentsched.core.errors import ToolError, describe

_MAX_BODY_BYTES = 16 << 20


def pickle_error(error: BaseException) -> bytes:
    """The exception, with the worker's traceback as a note."""
    note = "In the tool's worker:\n" + "".join(traceback.format_exception(error)).rstrip()
    # Raised in the driver, these would end the program or an enclosing iteration, not the request.
    if isinstance(error, Exception) and not isinstance(error, StopIteration):
        with suppress(Exception):
            pickle.loads(data := cloudpickle.dumps(_Reduced(_with_note, _portable(error), note)))
            return bytes(data)
    return pickle.dumps(_with_note(ToolError(describe(error)), note))


class _Reduced:
    """Unpickles as `function(*args)`."""

    def __init__(self, function: Callable[..., Any], *args: Any) -> None:
        self._reduction = function, args

    def __reduce__(self) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        return self._reduction


class _Text(str):
    """Stands for a value that cannot be pickled, and prints as it did."""

    __repr__ = str.__str__


def _portable(value: Any, parents: tuple[int, ...] = ()) -> Any:
    """What to pickle in the value's place."""
    if id(value) in parents:
        return _Text("...")
    parents = (*parents, id(value))
    if isinstance(value, BaseException):
        return _portable_error(value, parents)
    if type(value) in (list, tuple) and any(isinstance(item, BaseException) for item in value):
        return type(value)(_portable(item, parents) for item in value)
    if _survives(value):
        return value
    if isinstance(value, Mapping):
        copy = getattr(value, "copy", lambda: value)()  # A read-only view of headers copies to a plain one.
        return copy if _survives(copy) else {key: _portable(item, parents) for key, item in value.items()}
    if isinstance(value, list | tuple):
        items = [_portable(item, parents) for item in value]
        make: Any = getattr(value, "_make", list)  # A named tuple keeps its fields.
        return make(items)
    return _Text(repr(value))


def _portable_error(error: BaseException, parents: tuple[int, ...]) -> Any:
    kind = type(error)
    builtin = next(base for base in kind.__mro__ if base.__module__ == "builtins")
    pickles_itself = any("__reduce__" in vars(base) for base in kind.__mro__[: kind.__mro__.index(builtin)])
    if pickles_itself and _survives(error):
        return error
    members = {
        name: getattr(error, name, None)
        for base in kind.__mro__
        for name, member in vars(base).items()
        # An AttributeError's `obj` is whatever lacked the attribute, which may be a whole model.
        if type(member) is MemberDescriptorType and (base, name) != (AttributeError, "obj")
    }
    attributes = {name: value for name, value in members.items() if value is not None} | vars(error)
    if isinstance(error, HTTPError):  # It is also the open response, whose body an agent may read.
        body = io.BytesIO(error.read(_MAX_BODY_BYTES) if error.fp and not error.fp.closed else b"")
        attributes |= vars(HTTPError(error.filename, error.code, error.msg, error.headers, body))
    state = {name: _portable(value, parents) for name, value in attributes.items()}
    args = [_portable(arg, parents) for arg in error.args]
    return _Reduced(_rebuild, kind, builtin, args, state)


def _rebuild(
    kind: type[BaseException], builtin: type[BaseException], args: list[Any], state: dict[str, Any]
) -> BaseException:
    error = builtin.__new__(kind, *args)
    for name, value in {**state, "args": tuple(args)}.items():
        with suppress(AttributeError):  # Those of an exception group are read-only, and `args` has set them.
            object.__setattr__(error, name, value)
    return error


def _with_note(error: BaseException, note: str) -> BaseException:
    """Add a note without `add_note`, which a frozen dataclass refuses."""
    vars(error)["__notes__"] = [*vars(error).get("__notes__", ()), note]
    return error


def _survives(value: object) -> bool:
    try:
        pickle.loads(cloudpickle.dumps(value))
    except Exception:
        return False
    return True

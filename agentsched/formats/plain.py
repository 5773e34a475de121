"""Turns whatever an agent took or gave into strict JSON values, with secrets hidden.

A reference to an enclosing object becomes "<cycle: TYPE>". An object that is referred to twice is written out
twice, unless that makes the value blow up. Then each is written once, and is "<repeated: TYPE>" elsewhere.
"""

import dataclasses
import math
import os
import re
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

from agentsched.formats.secrets import Secrets, in_environment

_FIELD_NAME = re.compile(r"[a-z_]{,32}")
_DEEPEST = 120
_TEXT_UNIT = 16
"""In the size of a value, this many characters of text count as one item."""
_SMALL = 16
_MOST_REPEATED = 20_000_000
_MOST_NESTED_REPEATED = 50_000
_ORDINARY_NESTING = 3
"""Repeats within repeats multiply. `[[[0] * n] * n] * n` has two levels, and a graph has many."""


def plain(value: Any, secrets: Secrets | None = None) -> Any:
    secrets = secrets or in_environment()
    try:
        return _Walk(secrets).convert(value)
    except _BlowUp:
        return _Walk(secrets, once=True).convert(value)


def is_tangled(value: Any) -> bool:
    """Whether a value has a cycle or blows up in size, so that `repr` or `model_dump` may fail or hang."""
    walk = _Walk(Secrets(()), by_fields=True)
    try:
        walk.convert(value)
    except _BlowUp:
        return True
    return walk.has_cycle


class _BlowUp(BaseException):
    """A BaseException, because an Exception is blamed on the user's object and suppressed."""


class _Converted(NamedTuple):
    original: Any
    """Kept alive so that its id is not reused by another object."""
    value: Any
    size: int
    nesting: int


class _Walk:
    def __init__(self, secrets: Secrets, *, once: bool = False, by_fields: bool = False) -> None:
        self.has_cycle = False
        self._secrets = secrets
        self._once = once
        self._by_fields = by_fields
        self._open: set[int] = set()
        self._done: dict[int, _Converted] = {}
        self._size = self._repeated = self._nesting = 0

    def convert(self, value: Any) -> Any:
        self._size += 1
        if value is None:
            return None
        if isinstance(value, int):  # Python prints at most 4,300 digits.
            return value if value.bit_length() < 14_000 else hex(value)
        if isinstance(value, float):
            return value if math.isfinite(value) else str(value)
        if isinstance(value, str) and len(value) < _SMALL * _TEXT_UNIT:
            return self._text(value)
        if (key := id(value)) in self._open:
            self.has_cycle = True
            return f"<cycle: {type(value).__name__}>"
        if key in self._done:
            return self._repeat(self._done[key])
        converted = f"<{type(value).__name__}>"
        if len(self._open) < _DEEPEST:
            size, nesting, self._nesting = self._size, self._nesting, 0
            self._open.add(key)
            # A user's object may raise anything, and the record must still be written.
            with suppress(Exception):
                converted = self._contents(value)
            self._open.remove(key)
            self._done[key] = _Converted(value, converted, self._size - size, self._nesting)
            self._nesting = max(nesting, self._nesting)
        return converted

    def _repeat(self, done: _Converted) -> Any:
        self._size += done.size
        if done.size <= _SMALL:
            return done.value
        if self._once:
            return f"<repeated: {type(done.original).__name__}>"
        self._repeated += done.size
        self._nesting = max(self._nesting, done.nesting + 1)
        if self._repeated > (_MOST_NESTED_REPEATED if self._nesting > _ORDINARY_NESTING else _MOST_REPEATED):
            raise _BlowUp
        return done.value

    def _text(self, text: str) -> str:
        self._size += len(text) // _TEXT_UNIT
        return self._secrets.hide(text)

    def _key(self, key: str) -> str:
        """A password such as "service" must not rename a summary's own keys."""
        return self._secrets.hide_long(key) if _FIELD_NAME.fullmatch(key) else self._text(key)

    def _contents(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._text(value)
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        if isinstance(value, Mapping):
            return {self._key(str(key)): self.convert(item) for key, item in value.items()}
        if isinstance(value, list | tuple | deque):
            return [self.convert(item) for item in value]
        if isinstance(value, set | frozenset):  # Sort a set, whose order differs from process to process.
            return sorted(map(self.convert, value), key=repr)
        if (fields := _fields(value)) is not None and (self._by_fields or is_tangled(value)):
            self._by_fields = True
            return self._contents(fields)
        for method in ("tolist", "model_dump"):
            if hasattr(value, method):
                return self.convert(getattr(value, method)())
        return self._text(os.fspath(value) if isinstance(value, Path) else repr(value))


def _fields(value: Any) -> dict[str, Any] | None:
    """The fields of an object whose `repr` or `model_dump` is generated, and follows all of them."""
    if isinstance(value, SimpleNamespace):
        return vars(value)
    if attributes := getattr(type(value), "__attrs_attrs__", None):
        return {each.name: getattr(value, each.name) for each in attributes if each.repr}
    if fields := getattr(type(value), "model_fields", None):
        return {name: getattr(value, name) for name, field in fields.items() if not field.exclude}
    return None

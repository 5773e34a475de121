"""Finding a value inside others, taking it out again, and telling whether two values are the same."""

import dataclasses
import hashlib
import pickle
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import islice
from typing import Any, NamedTuple

Path = tuple[str | int, ...]
"""The way to a part. A step is a field's name, or a position among the items or fields."""

LONGEST_TEXT = 200
"""Of a name or a constant that is remembered."""
DEEPEST = 4
_MOST_PARTS = 128
_MOST_ITEMS = 24
_MOST_BYTES = 4 << 20

_SCALARS = (type(None), bool, int, float, str, bytes)
CONVERSIONS: dict[str, Callable[[Any], Any]] = {
    "int": int,
    "float": float,
    "str": str,
    "strip": str.strip,
    "lower": str.lower,
}
_CONVERSIONS_OF = {str: ("int", "float", "strip", "lower"), int: ("str", "float"), float: ("str",)}


class Place(NamedTuple):
    """A part of a value, and what is done to it."""

    path: Path
    conversion: str | None = None

    def take(self, value: Any) -> Any:
        """Raises whatever comes of a value that has no such part."""
        for step in self.path:
            if isinstance(step, str):
                value = _fields(value)[step]
            elif isinstance(value, list | tuple):
                value = value[step]
            else:
                (value,) = islice(_fields(value).values(), step, step + 1)
        return value if self.conversion is None else CONVERSIONS[self.conversion](value)


class Parts:
    """A value's first few parts, the shallow ones first, indexed by what they hold."""

    def __init__(self, value: Any) -> None:
        self._scalars: defaultdict[tuple[type, Any], list[Place]] = defaultdict(list)
        self._others: list[tuple[Any, list[Place]]] = []
        with suppress(Exception):  # A user's object may raise anything, or change under another thread.
            for part, paths in islice(_walk(value), _MOST_PARTS):
                self._add(part, paths)

    def find(self, value: Any, its_digest: Callable[[], bytes | None]) -> list[Place]:
        if type(value) in _SCALARS:
            return self._scalars.get(_key(value), [])
        return [
            place
            for part, places in self._others
            if part is value or (type(part) is type(value) and its_digest() and digest(part) == its_digest())
            for place in places
        ]

    def _add(self, part: Any, paths: list[Path]) -> None:
        if type(part) not in _SCALARS:
            self._others.append((part, [Place(path) for path in paths]))
            return
        self._scalars[key := _key(part)] += [Place(path) for path in paths]
        for name in _CONVERSIONS_OF.get(type(part), ()) if is_small(part) else ():
            with suppress(ValueError):
                if (converted := _key(CONVERSIONS[name](part))) != key:
                    self._scalars[converted] += [Place(path, name) for path in paths]


def is_small(value: Any) -> bool:
    """Whether it may be remembered as a constant, and JSON can hold it."""
    if type(value) is str:
        return len(value) <= LONGEST_TEXT
    return value is None or (type(value) in (bool, int, float) and abs(value) < 1e30)


def digest(value: Any) -> bytes | None:
    """Equal only for values of the same types and content. None for one too large, or that has no pickle.

    `==` would not do: it takes 1 for True, ignores a dict's order, and means something else for arrays.
    """
    pickler = pickle.Pickler(stream := _Hashed(), pickle.HIGHEST_PROTOCOL)
    pickler.fast = True  # Otherwise the pickle depends on which equal parts are one object.
    try:
        pickler.dump(value)
    except Exception:
        return None
    return stream.hash.digest()


class _Hashed:
    def __init__(self) -> None:
        self.hash = hashlib.sha256()
        self._size = 0

    def write(self, data: Any) -> None:
        view = pickle.PickleBuffer(data).raw()
        self._size += len(view)
        if self._size > _MOST_BYTES:
            raise OverflowError
        self.hash.update(view)


def _key(scalar: Any) -> tuple[type, Any]:
    return type(scalar), scalar.hex() if type(scalar) is float else scalar


def _fields(value: Any) -> dict[Any, Any]:
    """Stored fields alone, so that looking runs none of the user's code."""
    if isinstance(value, dict):
        return value
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    public = {} if callable(value) else getattr(value, "__dict__", {})
    return {name: field for name, field in public.items() if not name.startswith("_")}


def _walk(root: Any) -> Iterator[tuple[Any, list[Path]]]:
    """Each part, with its way by names and, if that differs, by positions alone.

    The second serves a dict whose keys are data, and can be stored where text cannot.
    """
    line: deque[tuple[Any, Path, Path]] = deque([(root, (), ())])
    while line:
        value, named, counted = line.popleft()
        yield value, [named] if named == counted else [named, counted]
        if len(named) < DEEPEST and type(value) not in _SCALARS:
            items = enumerate(value) if isinstance(value, list | tuple) else _fields(value).items()
            for position, (key, item) in enumerate(islice(items, _MOST_ITEMS)):
                step = key if type(key) is str and is_small(key) else position
                line.append((item, (*named, step), (*counted, position)))

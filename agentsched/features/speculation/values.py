"""Finding a value inside others, taking it out again, and telling whether two values are the same."""

import hashlib
import pickle
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import islice
from types import MemberDescriptorType
from typing import Any, NamedTuple

Path = tuple[str | int, ...]
"""The path to a part. A step is a field's name, or a position among the items or fields."""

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
        """May raise any exception if the value has no such part."""
        for step in self.path:
            if not isinstance(step, str):
                ((_, value),) = islice(_items(value), step, step + 1)
            elif dict.__contains__(fields := _fields(value), step):  # A defaultdict would gain the key.
                value = dict.__getitem__(fields, step)
            else:
                raise KeyError(step)
        if self.conversion is not None and type(value) not in _SCALARS:
            raise TypeError("only a number or a text is converted")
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


def digest(value: Any, *, identities: bool = False) -> bytes | None:
    """Equal only for values of the same types and content. None for one too large, or that has no pickle.

    `==` would not do: it takes 1 for True, ignores a dict's order, and means something else for arrays.
    With `identities`, which is slower, it also matters which of the mutable parts are one object.
    """
    pickler = (_Numbering if identities else pickle.Pickler)(stream := _Hashed(), pickle.HIGHEST_PROTOCOL)
    pickler.fast = True  # Otherwise the pickle depends on which equal parts are one object.
    try:
        pickler.dump(value)
    except Exception:
        return None
    return stream.hash.digest()


class _Numbering(pickle.Pickler):
    """Writes a mutable object that it has met before as its number."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._met: dict[int, tuple[int, Any]] = {}  # Keeps each alive, or its id could be reused.

    def persistent_id(self, part: Any) -> int | None:
        if type(part) in _SCALARS or type(part) is tuple:
            return None
        if met := self._met.get(id(part)):
            return met[0]
        self._met[id(part)] = len(self._met), part
        return None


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


def _items(value: Any) -> Iterable[tuple[Any, Any]]:
    """A container's items, read with the built-in type's methods. A subclass's may have side effects."""
    for sequence in (list, tuple):
        if issubclass(type(value), sequence):
            return enumerate(sequence.__iter__(value))
    return dict.items(_fields(value))


def _fields(value: Any) -> Any:
    """A dict of the stored fields alone, so that looking runs none of the user's code."""
    if issubclass(type(value), dict):
        return value
    if callable(value):
        return {}
    fields = {}
    for owner in reversed(type(value).__mro__):
        for name, member in vars(owner).items() if "__slots__" in vars(owner) else ():
            if type(member) is MemberDescriptorType:
                with suppress(AttributeError):
                    fields[name] = member.__get__(value)
    with suppress(AttributeError):
        fields |= object.__getattribute__(value, "__dict__")
    return {name: field for name, field in fields.items() if not name.startswith("_")}


def _walk(root: Any) -> Iterator[tuple[Any, list[Path]]]:
    """Each part, with its path by names and, if that differs, by positions alone.

    The second serves a dict whose keys are data, and can be stored where text cannot.
    """
    line: deque[tuple[Any, Path, Path]] = deque([(root, (), ())])
    while line:
        value, named, counted = line.popleft()
        yield value, [named] if named == counted else [named, counted]
        if len(named) < DEEPEST and type(value) not in _SCALARS:
            for position, (key, item) in enumerate(islice(_items(value), _MOST_ITEMS)):
                step = key if type(key) is str and is_small(key) else position
                line.append((item, (*named, step), (*counted, position)))

"""A TOML table whose values are checked as they are read, with errors that say where they are."""

import math
from collections.abc import Iterable, Mapping
from numbers import Integral, Real
from typing import Any

from agentsched.core.errors import InputError, unknown
from agentsched.formats.secrets import hide

LARGEST = 1e12
"""No count or time comes near this, and sums of such values stay exact enough to order events."""


class Fields:
    def __init__(self, table: object, where: str, known: Iterable[str]) -> None:
        if not isinstance(table, Mapping):
            raise InputError(f"{where} must be a table, not {_short(table)}")
        self.where = where
        self._table: Mapping[str, Any] = table
        known = list(known)
        for key in table:
            if key not in known:
                raise InputError(f"{where}: {unknown('key', key, known)}")

    def __contains__(self, key: str) -> bool:
        return key in self._table

    def raw(self, key: str) -> Any:
        if key not in self._table:
            raise InputError(f"{self.where} needs {key}")
        return self._table[key]

    def error(self, key: str, expected: str) -> InputError:
        return InputError(f"{self.where}: {key} must be {expected}, not {_short(self._table[key])}")

    def number(
        self, key: str, *, above: float | None = None, least: float = 0, most: float = LARGEST
    ) -> float:
        value = self.raw(key)
        if not is_number(value) or not least <= value <= most or (above is not None and value <= above):
            low = f"at least {least:g}" if above is None else f"above {above:g}"
            raise self.error(key, f"a number {low} and at most {most:g}")
        return float(value)

    def whole(self, key: str, *, least: int = 1, most: float = LARGEST) -> int:
        value = self.raw(key)
        if not is_number(value) or value != int(value) or not least <= value <= most:
            raise self.error(key, f"a whole number from {least} to {most:,.0f}")
        return int(value)

    def text(self, key: str) -> str:
        value = self.raw(key)
        if not isinstance(value, str) or not value.strip():
            raise self.error(key, "a name in quotes")
        return value

    def flag(self, key: str) -> bool:
        value = self._table.get(key, False)
        if not isinstance(value, bool):
            raise self.error(key, "true or false")
        return value

    def items(self, key: str) -> list[Any]:
        value = self.raw(key)
        if not isinstance(value, list) or not value:
            raise self.error(key, "a list with at least one entry")
        return value


def is_number(value: object) -> bool:
    """NumPy's numbers count, since sweeps are made with them."""
    if isinstance(value, bool):
        return False
    return isinstance(value, Integral) or (isinstance(value, Real) and math.isfinite(value))


def _short(value: object) -> str:
    text = hide(repr(value))
    return text if len(text) <= 60 else text[:57] + "..."

"""A series of times that may never end, in memory that does not grow with it."""

import math
from array import array
from collections import Counter
from collections.abc import Iterator

EXACT = 4096
_STEP = math.log(1.02)
"""Times beyond the first `EXACT` are rounded to a power of this, which is within 1%."""
_LEAST_S = 1e-6


class Digest:
    def __init__(self) -> None:
        self.sum = 0.0
        self._first = array("d")
        self._rounded: Counter[int | None] = Counter()

    def append(self, value: float) -> None:
        self.sum += value
        if len(self._first) < EXACT:
            self._first.append(value)
        else:
            self._rounded[round(math.log(value) / _STEP) if value >= _LEAST_S else None] += 1

    def counted(self) -> Iterator[tuple[float, int]]:
        """Each value, and how often it came."""
        yield from ((value, 1) for value in self._first)
        for power, count in self._rounded.items():
            yield 0.0 if power is None else math.exp(power * _STEP), count

"""The KV cache: one pool of token slots, in which each sequence owns a contiguous run."""

import warnings
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, NamedTuple

import torch

from agentsched.host.memory import available_bytes

_CPU_BUDGET_BYTES = 4 << 30


@dataclass(frozen=True)
class LayerShape:
    heads: int
    kv_heads: int
    key_dim: int
    value_dim: int
    dtype: torch.dtype

    @property
    def token_bytes(self) -> int:
        return int(self.kv_heads * (self.key_dim + self.value_dim) * self.dtype.itemsize)


@dataclass(eq=False)
class Extent:
    """A sequence's slots, of which the first `filled` hold keys and values. The pool may move `start`."""

    start: int
    size: int
    filled: int = 0


class _Window(NamedTuple):
    """The gaps from `first` to `last`, which become one when the extents between them are moved."""

    moves: int
    first: int
    last: int


@dataclass(frozen=True)
class PromptCache:
    """The keys and values of all of `tokens` but the last, for each layer.

    They are NumPy arrays of bytes: Ray shares those without a copy, and NumPy has no bfloat16.
    """

    tokens: Sequence[int]
    layers: Sequence[Sequence[Any]]
    dtype: str

    @classmethod
    def of(cls, tokens: Sequence[int], pool: "KvPool", dtype: str) -> "PromptCache":
        kind = getattr(torch, dtype)
        layers = [[part.to(kind).view(torch.uint8).numpy() for part in layer] for layer in pool.layers]
        return cls(tokens, layers, dtype)

    def tensors(self) -> list[list[torch.Tensor]]:
        kind = getattr(torch, self.dtype)
        # torch warns about read-only arrays, but these are never written.
        with warnings.catch_warnings(action="ignore"):
            return [[torch.from_numpy(part).view(kind) for part in layer] for layer in self.layers]


def affordable_tokens(shapes: Sequence[LayerShape], device: torch.device) -> int:
    """How many slots to give a pool by default, once the weights are loaded."""
    if device.type == "cuda":
        torch.cuda.empty_cache()
        budget_bytes = torch.cuda.mem_get_info(device)[0] * 3 // 4  # The rest is for activations.
    else:
        budget_bytes = min(available_bytes() // 4, _CPU_BUDGET_BYTES)  # Tool workers use this memory too.
    return int(budget_bytes // sum(shape.token_bytes for shape in shapes))


class KvPool:
    """Attention reads a sequence's cache as a view, and a step writes a whole batch with one scatter.

    The lowest free slots are always taken, so on the CPU the pages above the peak are never touched.
    """

    def __init__(self, shapes: Sequence[LayerShape], tokens: int, device: torch.device) -> None:
        def empty(shape: LayerShape, dim: int) -> torch.Tensor:
            return torch.empty(1, shape.kv_heads, tokens, dim, dtype=shape.dtype, device=device)

        self.tokens = tokens
        self.used = 0
        self.layers = [(empty(shape, shape.key_dim), empty(shape, shape.value_dim)) for shape in shapes]
        self._extents: list[Extent] = []  # in slot order

    def reserve(self, size: int) -> Extent:
        """Reserve an extent. Enough slots must be free. Never call this or `grow` during a forward pass."""
        window = self._window(size)
        extent = Extent(self._compact(window, window.last), size)
        self._extents.insert(window.last, extent)
        self.used += size
        return extent

    def grow(self, extent: Extent, size: int) -> Extent:
        """Enlarge an extent and keep its contents, in place or elsewhere, whichever moves fewer slots."""
        window = self._window(size - extent.size, extent)
        if window.moves > self._window(size).moves + extent.filled:
            self.copy(extent, larger := self.reserve(size), extent.filled)
            self.release(extent)
            return larger
        self._compact(window, self._extents.index(extent) + 1)
        self.used += size - extent.size
        extent.size = size
        return extent

    def moves(self, size: int, grown: Extent | None = None) -> int:
        """The filled slots that `reserve`, or `grow`, would have to move."""
        if grown is None:
            return self._window(size).moves
        return min(self._window(size - grown.size, grown).moves, self._window(size).moves + grown.filled)

    def shrink(self, extent: Extent, size: int) -> None:
        self.used -= extent.size - size
        extent.size, extent.filled = size, min(extent.filled, size)

    def copy(self, source: Extent, target: Extent, count: int) -> None:
        self._copy(source.start, target.start, count)
        target.filled = count

    def takes(self, cache: PromptCache) -> bool:
        """Whether a prompt cache comes from a model with this pool's shape."""
        count, size = len(cache.tokens) - 1, getattr(torch, cache.dtype).itemsize
        ours = [[(1, part.shape[1], count, part.shape[3] * size) for part in layer] for layer in self.layers]
        return ours == [[part.shape for part in layer] for layer in cache.layers]

    def fill(self, extent: Extent, cache: PromptCache) -> None:
        extent.filled = len(cache.tokens) - 1
        if extent.filled:
            for ours, theirs in zip(self.layers, cache.tensors(), strict=True):
                for target, source in zip(ours, theirs, strict=True):
                    target.narrow(2, extent.start, extent.filled).copy_(source)

    def release(self, extent: Extent) -> None:
        self._extents.remove(extent)
        self.used -= extent.size

    def _gaps(self) -> list[int]:
        """The free slots before each extent, and after the last."""
        ends = [0, *(extent.start + extent.size for extent in self._extents)]
        starts = [*(extent.start for extent in self._extents), self.tokens]
        return [start - end for start, end in zip(starts, ends, strict=True)]

    def _window(self, slots: int, after: Extent | None = None) -> _Window:
        """The run of gaps with this many free slots that is cheapest to merge, then lowest.

        It must touch `after`.
        """
        free = [0, *accumulate(self._gaps())]
        filled = [0, *accumulate(extent.filled for extent in self._extents)]
        at = None if after is None else self._extents.index(after) + 1
        best = _Window(self.tokens + 1, 0, 0)
        for first in range(len(filled) if at is None else at + 1):
            last = max(bisect_left(free, free[first] + slots) - 1, first if at is None else at)
            if last < len(filled) and filled[last] - filled[first] < best.moves:
                best = _Window(filled[last] - filled[first], first, last)
        return best

    def _compact(self, window: _Window, at: int) -> int:
        """Join a window's gaps into the one before extent `at`, and return where that begins."""
        extents, (_, first, last) = self._extents, window
        start = extents[first - 1].start + extents[first - 1].size if first else 0
        for extent in extents[first:at]:
            self._move(extent, start)
            start += extent.size
        end = extents[last].start if last < len(extents) else self.tokens
        for extent in reversed(extents[at:last]):
            end -= extent.size
            self._move(extent, end)
        return start

    def _move(self, extent: Extent, start: int) -> None:
        if extent.start != start:
            self._copy(extent.start, start, extent.filled)
            extent.start = start

    def _copy(self, source: int, target: int, count: int) -> None:
        for layer in self.layers:
            for cache in layer:
                part = cache.narrow(2, source, count)
                cache.narrow(2, target, count).copy_(part.clone() if abs(source - target) < count else part)

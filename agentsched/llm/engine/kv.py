"""The KV cache: one pool of token slots, in which each sequence owns a contiguous run."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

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
        with warnings.catch_warnings(action="ignore"):  # Of read-only arrays, which are only read.
            return [[torch.from_numpy(part).view(kind) for part in layer] for layer in self.layers]


def affordable_tokens(shapes: Sequence[LayerShape], device: torch.device) -> int:
    """How many slots to give a pool by default, once the weights are loaded."""
    if device.type == "cuda":
        torch.cuda.empty_cache()
        budget_bytes = torch.cuda.mem_get_info(device)[0] * 3 // 4  # The rest is for activations.
    else:
        budget_bytes = min(available_bytes() // 4, _CPU_BUDGET_BYTES)  # Tools live here too.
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

    def reserve(self, size: int) -> Extent | None:
        """An extent, whenever that many slots are free. Not to be called during a forward pass."""
        if self.used + size > self.tokens:
            return None
        index, start = self._first_gap(size)
        if start + size > self.tokens:
            self._compact()
            start = self.used
        extent = Extent(start, size)
        self._extents.insert(index, extent)
        self.used += size
        return extent

    def takes(self, cache: PromptCache) -> bool:
        """Whether it was made by a model of this shape."""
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

    def _first_gap(self, size: int) -> tuple[int, int]:
        """The list index and slot of the first gap that fits, or else of the end of the last extent."""
        start = 0
        for index, extent in enumerate(self._extents):
            if extent.start - start >= size:
                return index, start
            start = extent.start + extent.size
        return len(self._extents), start

    def _compact(self) -> None:
        start = 0
        for extent in self._extents:
            if extent.start != start:
                for layer in self.layers:
                    for cache in layer:
                        moved = cache.narrow(2, extent.start, extent.filled).clone()  # The two may overlap.
                        cache.narrow(2, start, extent.filled).copy_(moved)
                extent.start = start
            start += extent.size

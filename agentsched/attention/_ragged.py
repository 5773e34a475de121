"""Locate the sequences of a variable-length batch."""

from __future__ import annotations

import numbers
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import TYPE_CHECKING, Any

from agentsched.attention._checks import check_mask
from agentsched.core.errors import InputError

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class Piece:
    """One sequence: a member of the batch, and its positions there."""

    member: int
    queries: slice
    keys: slice


def find_pieces(
    q: Tensor, k: Tensor, lengths: object, key_lengths: object, causal: bool, window: int | None
) -> list[Piece]:
    """The sequences that have a query."""
    if lengths is None:
        raise InputError("key_lengths needs lengths")
    if key_lengths is None and q.shape[2] != k.shape[2]:
        raise InputError(f"q has {q.shape[2]} positions and k {k.shape[2]}, so lengths needs key_lengths")
    queries = _places("lengths", lengths, q)
    keys = queries if key_lengths is None else _places("key_lengths", key_lengths, k)
    if len(queries) != len(keys):
        raise InputError(f"lengths has {len(queries)} sequences but key_lengths has {len(keys)}")
    pieces = []
    for index, (asking, seen) in enumerate(zip(queries, keys, strict=True)):
        if asking.stop > asking.start:
            if seen.stop == seen.start:
                raise InputError(f"sequence {index} has no keys, so there is nothing to attend to")
            check_mask(asking.stop - asking.start, seen.stop - seen.start, causal, window)
            pieces.append(Piece(index if q.shape[0] > 1 else 0, asking, seen))
    return pieces


def piece_bounds(q: Tensor, pieces: Sequence[Piece], causal: bool, window: int | None) -> Any:
    """(batch, queries, 2): the first key that each query sees, and one past the last. Padding sees none."""
    import numpy as np

    bounds = np.zeros((q.shape[0], q.shape[2], 2), dtype=np.int64)
    for piece in pieces:
        rows, first, stop = bounds[piece.member, piece.queries], piece.keys.start, piece.keys.stop
        own = np.arange(stop - len(rows), stop)
        rows[:, 0] = first if window is None else np.maximum(own - window + 1, first)
        rows[:, 1] = own + 1 if causal else stop if window is None else np.minimum(own + window, stop)
    return bounds


def _places(name: str, given: object, tensor: Tensor) -> list[slice]:
    counts = given.tolist() if hasattr(given, "tolist") else given
    if not isinstance(counts, list | tuple | range) or not all(map(_is_length, counts)):
        raise InputError(f"{name} must be a list of whole numbers, none of them negative")
    counts = [int(count) for count in counts]
    batch, _, room, _ = tensor.shape
    if batch == 1:
        places = [slice(end - count, end) for count, end in zip(counts, accumulate(counts), strict=True)]
    elif batch == len(counts):
        places = [slice(0, count) for count in counts]
    else:
        raise InputError(f"{name} has {len(counts)} sequences, so the batch must be that or 1, not {batch}")
    if (needed := max((place.stop for place in places), default=0)) > room:
        raise InputError(f"{name} needs {needed} positions, but there are {room}")
    return places


def _is_length(value: object) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool) and int(value) >= 0

"""Masks as bounds: for each (batch member, query), the first key that it sees and one past the last."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_map_only


def bounds_of(mask: torch.Tensor) -> torch.Tensor | None:
    """The bounds of a boolean (batch, 1, queries, keys) mask.

    None if it has holes or another type or shape.
    """
    if mask.dtype != torch.bool or mask.shape[1] != 1:
        return None
    seen = mask[:, 0].numpy()
    sees_any = seen.any(axis=-1)
    runs = np.count_nonzero(seen[..., 0]) + np.count_nonzero(seen[..., 1:] > seen[..., :-1])
    if runs != np.count_nonzero(sees_any):
        return None
    ends = seen.shape[-1] - seen[..., ::-1].argmax(axis=-1)
    return torch.from_numpy(np.stack([seen.argmax(axis=-1), ends * sees_any], axis=-1))


class BoundedMask(torch.Tensor):
    """A boolean (batch, 1, queries, keys) mask, stored as bounds and made dense only if a model uses it."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, bounds: torch.Tensor, keys: int) -> "BoundedMask":
        shape = (bounds.shape[0], 1, bounds.shape[1], keys)
        mask: BoundedMask = torch.Tensor._make_wrapper_subclass(cls, shape, dtype=torch.bool, device="cpu")
        return mask

    def __init__(self, bounds: torch.Tensor, keys: int) -> None:
        self.bounds = bounds
        self._dense: torch.Tensor | None = None

    def describes(self, q: torch.Tensor, k: torch.Tensor) -> bool:
        """Whether the bounds still hold.

        False once the dense mask has been handed out, since it may have changed.
        """
        return self._dense is None and self.shape == (q.shape[0], 1, q.shape[2], k.shape[2])

    def dense(self) -> torch.Tensor:
        if self._dense is None:
            keys = torch.arange(self.shape[3])
            self._dense = ((self.bounds[..., :1] <= keys) & (keys < self.bounds[..., 1:]))[:, None]
        return self._dense

    @classmethod
    def __torch_dispatch__(
        cls, operation: Callable[..., Any], types: object, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        args, kwargs = tree_map_only(cls, cls.dense, (args, kwargs or {}))
        return operation(*args, **kwargs)

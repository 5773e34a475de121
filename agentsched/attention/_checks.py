"""What `attention` accepts. The rules are the same whichever backend runs."""

from __future__ import annotations

import numbers
from typing import TYPE_CHECKING

from agentsched.core.errors import InputError

if TYPE_CHECKING:
    from torch import Tensor

# OpenMP ends the process when it cannot create a thread, so an absurd count must not reach it.
MAX_THREADS = 1024
_MAX_SCALE = 1e38  # The scale is multiplied by log2(e), and the product must fit a float32.


def check_tensors(q: Tensor, k: Tensor, v: Tensor) -> None:
    import torch

    for name, tensor in (("q", q), ("k", k), ("v", v)):
        if not isinstance(tensor, torch.Tensor):
            raise InputError(f"{name} must be a torch tensor, not {type(tensor).__name__}")
        if tensor.layout != torch.strided or tensor.is_nested:
            raise InputError(f"{name} must be a dense tensor, not a sparse or nested one")
        if tensor.ndim != 4:
            raise InputError(f"{name} must be (batch, heads, length, dim), not {tuple(tensor.shape)}")
    if q.dtype not in (torch.float32, torch.bfloat16, torch.float16):
        raise InputError(f"q must be float32, bfloat16 or float16, not {q.dtype}")
    if not q.dtype == k.dtype == v.dtype:
        raise InputError(f"q, k and v must have one type, not {q.dtype}, {k.dtype} and {v.dtype}")
    if not q.device == k.device == v.device:
        raise InputError(f"q, k and v must be on one device, not {q.device}, {k.device} and {v.device}")

    batch, heads, queries, dim = q.shape
    kv_batch, kv_heads, keys, key_dim = k.shape
    if k.shape[:3] != v.shape[:3]:
        raise InputError(f"k {tuple(k.shape)} and v {tuple(v.shape)} must agree in batch, heads and length")
    if batch != kv_batch:
        raise InputError(f"q has a batch of {batch} but k has {kv_batch}")
    if dim != key_dim or dim == 0:
        raise InputError(f"q and k must have one head size above 0, not {dim} and {key_dim}")
    if kv_heads == 0 or heads % kv_heads:
        raise InputError(f"q's {heads} heads must be a multiple of k's {kv_heads}")
    if queries and not keys:
        raise InputError("k is empty, so there is nothing to attend to")


def check_mask(queries: int, keys: int, causal: bool, window: int | None) -> None:
    if not isinstance(causal, bool):
        raise InputError(f"causal must be True or False, not {_shown(causal)}")
    if window is not None and not _is_count(window):
        raise InputError(f"window must be a whole number of at least 1, not {_shown(window)}")
    if queries > keys and (causal or window is not None):
        raise InputError(f"{queries} queries cannot be aligned to the last of {keys} keys")


def check_scale(scale: float | None) -> None:
    if scale is not None and not (isinstance(scale, numbers.Real) and abs(scale) <= _MAX_SCALE):
        raise InputError(f"scale must be a number of at most {_MAX_SCALE:g} either way, not {_shown(scale)}")


def check_threads(threads: int | None) -> None:
    if threads is not None and not (_is_count(threads) and threads <= MAX_THREADS):
        raise InputError(f"threads must be a whole number from 1 to {MAX_THREADS}, not {_shown(threads)}")


def _is_count(value: object) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool) and int(value) >= 1


def _shown(value: object) -> str:
    # A mask passed where SDPA takes one would otherwise fill the screen.
    if isinstance(value, numbers.Number | str | None):
        return f"{value!r:.40}"
    return "a " + f"{type(value).__module__}.{type(value).__name__}".removeprefix("builtins.")

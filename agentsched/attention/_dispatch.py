"""Checks a call, and hands it to the kernel or to SDPA."""

from __future__ import annotations

from typing import TYPE_CHECKING

from agentsched.attention._backend import backend
from agentsched.attention._checks import check_mask, check_scale, check_tensors, check_threads
from agentsched.attention._sdpa import sdpa

if TYPE_CHECKING:
    from torch import Tensor


def kernel_name() -> str:
    """What computes attention on the CPU: "agentsched-avx512", say, or "sdpa (the reason)"."""
    return backend().name


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    causal: bool = True,
    scale: float | None = None,
    window: int | None = None,
    *,
    threads: int | None = None,
) -> Tensor:
    """softmax(scale * q k^T) v, on (batch, heads, length, dim) tensors with any strides.

    `k` and `v` may have fewer heads than `q`; each then serves a group of neighbouring query heads.
    With fewer queries than keys, the last query stands at the last key. A query sees only keys less
    than `window` positions away, and with `causal` none after its own. `scale` defaults to
    1 / sqrt(dim) and `threads` to `torch.get_num_threads()`.

    Tensors that are not on the CPU, or that need a gradient, go through torch's SDPA.
    Raises `InputError` for a wrong shape, type or option.
    """
    import torch

    check_tensors(q, k, v)
    queries, keys = q.shape[2], k.shape[2]
    check_mask(queries, keys, causal, window)
    check_scale(scale)
    check_threads(threads)
    scale = q.shape[3] ** -0.5 if scale is None else float(scale)
    window = None if window is None or window >= keys else int(window)
    threads = torch.get_num_threads() if threads is None else int(threads)

    shape = (*q.shape[:3], v.shape[3])
    if 0 in shape:
        return q.new_empty(shape)
    chosen = backend()
    needs_gradient = torch.is_grad_enabled() and (q.requires_grad or k.requires_grad or v.requires_grad)
    if chosen.extension is None or not q.is_cpu or needs_gradient:
        return sdpa(q, k, v, causal, scale, window, threads)

    operands = [tensor.float().resolve_neg() for tensor in (q, k, v)]
    # Like SDPA, keep q's memory order: a model's transpose back to (batch, length, heads, dim) is then free.
    out = torch.empty_like(operands[0]) if shape == q.shape else operands[0].new_empty(shape)
    chosen.extension.attend(
        *map(torch.utils.dlpack.to_dlpack, (*operands, out)),
        causal=causal,
        scale=scale,
        window=window or 0,
        threads=threads,
        isa=chosen.isa,
    )
    return out.to(q.dtype)

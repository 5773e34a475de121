"""The same attention through torch's SDPA, for what the kernel does not take."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor


def sdpa(
    q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float, window: int | None, threads: int | None
) -> Tensor:
    import torch

    queries, keys = q.shape[2], k.shape[2]
    causal = causal and queries > 1  # a lone query is the last, and sees every key
    mask = None
    # SDPA's own causal mask is aligned to the first key, and ours to the last.
    if window is not None or (causal and queries != keys):
        mask = torch.ones(queries, keys, dtype=torch.bool, device=q.device)
        past = keys - queries
        if window is not None:
            mask.triu_(past - window + 1).tril_(past + window - 1)
        if causal:
            mask.tril_(past)
    if scale <= 0:  # SDPA scales after masking, which would turn the mask's -inf into NaN or +inf
        q, scale = q * scale, 1.0

    threads_before = threads and torch.get_num_threads()  # Querying this would break a compiled graph.
    if threads != threads_before:
        torch.set_num_threads(threads)
    try:
        return torch.nn.functional.scaled_dot_product_attention(
            q,
            k,
            v,
            attn_mask=mask,
            is_causal=causal and mask is None,
            scale=scale,
            enable_gqa=q.shape[1] != k.shape[1],
        )
    finally:
        if threads != threads_before:
            torch.set_num_threads(threads_before)

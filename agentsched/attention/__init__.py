"""Attention for CPU prefill: our kernel where it is built, torch's SDPA elsewhere."""

from agentsched.attention._dispatch import attention, kernel_name

__all__ = ["attention", "kernel_name"]

"""Retrieval-augmented question answering with Haystack: embed, search, prompt, generate.

Every search worker imports this package, so it must not import torch, transformers or haystack.
"""

from .workload import load

__all__ = ["load"]

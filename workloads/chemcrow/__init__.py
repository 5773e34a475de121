"""A chemistry agent in the manner of ChemCrow: an LLM and RDKit tools in a loop.

Every worker imports this package, so it must stay light.
"""

from .workload import load

__all__ = ["load"]

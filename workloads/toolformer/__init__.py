"""Word problems in the manner of Toolformer: generate, call a calculator, go on generating."""

from .workload import load

__all__ = ["load"]

"""A coding agent that edits and tests small programs through bash."""

from .workload import load

__all__ = ["load"]

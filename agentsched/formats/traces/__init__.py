"""Recorded traffic as programs for the simulator. Each format has a file; `reading` tells them apart."""

from agentsched.formats.traces.reading import FORMATS, read_trace

__all__ = ["FORMATS", "read_trace"]

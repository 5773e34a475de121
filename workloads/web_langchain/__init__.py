"""A web agent in LangGraph: fetch pages, extract their text, summarise with LexRank, answer.

Every worker imports this package, so it must not import langgraph.
"""

from .workload import load

__all__ = ["load"]

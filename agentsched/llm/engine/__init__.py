"""The embedded engine: a Hugging Face model under continuous batching. Importing it imports torch."""

from agentsched.llm.engine.continuous_batching import Engine

__all__ = ["Engine"]

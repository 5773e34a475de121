"""LLM back ends: the embedded engine, OpenAI-compatible servers and the emulated GPU."""

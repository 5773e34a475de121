"""OpenAI-compatible servers as a back end, and falling back from one back end to another."""

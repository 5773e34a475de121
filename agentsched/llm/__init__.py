"""What answers an LLM call."""

"""The built-in agents, written against the public API only."""

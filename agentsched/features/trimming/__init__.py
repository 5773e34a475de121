"""Dropping stale tool output from a conversation."""

"""The KV cache rules in a real run."""

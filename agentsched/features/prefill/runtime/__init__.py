"""CPU prefill in a real run."""

"""CPU prefill attention."""

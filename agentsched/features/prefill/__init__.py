"""Prefilling a prompt on the CPU, as a scheduled job, and handing its KV cache to the engine."""

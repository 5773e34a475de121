"""A CPU-GPU co-scheduler for agentic LLM workloads."""

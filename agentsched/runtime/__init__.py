"""Real execution: the Ray cluster, its worker pools and the asyncio driver."""

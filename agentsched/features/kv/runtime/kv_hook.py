"""Lets a back end whose KV cache is ours to manage observe a run's scheduler."""

from agentsched.core.events import Observer
from agentsched.llm.backend import Backend, KvManaged
from agentsched.runtime.hooks import RunHook


class KvHook(RunHook):
    def __init__(self, backend: Backend) -> None:
        self._backend = backend

    async def open(self) -> Observer | None:
        return self._backend.kv_observer() if isinstance(self._backend, KvManaged) else None

"""Work that goes on beside its caller. The event loop alone would not keep its task from being collected."""

import asyncio
from collections.abc import Coroutine
from typing import Any


class Background(set[asyncio.Task[None]]):
    """The tasks that have not ended."""

    def start(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        self.add(task := asyncio.create_task(work))
        task.add_done_callback(self.discard)
        return task

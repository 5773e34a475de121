"""Background tasks. The event loop holds tasks weakly, so they are kept here until they end."""

import asyncio
from collections.abc import Coroutine
from typing import Any


class Background(set[asyncio.Task[None]]):
    """The tasks that have not ended."""

    def start(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        self.add(task := asyncio.create_task(work))
        task.add_done_callback(self.discard)
        return task

"""Works out which spans a call waited for, from the tasks that made the calls."""

import asyncio
import weakref
from contextvars import ContextVar
from typing import Any

# A new task inherits this from the task that made it, which covers forks.
_seen: ContextVar[tuple[int, ...]] = ContextVar("agentsched_seen", default=())


class Lineage:
    """One request's latest spans: those that no finished span has waited for."""

    def __init__(self) -> None:
        self._tips: dict[int, weakref.ref[asyncio.Task[Any]]] = {}
        """The references are weak, because a finished task holds its result."""

    @staticmethod
    def begin() -> None:
        """Forget the spans of whatever request this context was copied from."""
        _seen.set(())

    def before(self) -> tuple[int, ...]:
        """What a call made now follows: its own task's last span, and those of branches that have ended."""
        seen = _seen.get()
        joined = [span for span, held in self._tips.items() if (task := held()) is None or task.done()]
        if joined:
            seen = tuple(sorted({*joined, *(span for span in seen if span in self._tips)}))
        return seen

    def after(self, span: int, before: tuple[int, ...]) -> None:
        """The current task has got the result of a call that ended in this span."""
        for earlier in before:
            self._tips.pop(earlier, None)
        task = asyncio.current_task()
        assert task is not None
        self._tips[span] = weakref.ref(task)
        _seen.set((span,))

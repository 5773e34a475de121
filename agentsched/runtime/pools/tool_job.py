"""One attempt at a tool call, in a worker of its pool."""

import asyncio
import pickle
from collections.abc import Mapping, Sequence
from typing import Any

from agentsched.core.errors import ToolError
from agentsched.runtime.jobs import Finished, Outcome, Stretch
from agentsched.runtime.pools.worker import KEPT_TOOLS
from agentsched.runtime.pools.worker_pool import Pool, PoolWorker, unpickle
from agentsched.runtime.tools import Tool

_GRACE_S = 1.0
"""A call that nobody wants may run on for this long, which is about what replacing its worker costs."""


class WorkerLost(ToolError):
    """The worker ended under a call, through no known fault of that call."""

    def __init__(self, message: str, *, began: bool = True, suspect: bool = False) -> None:
        super().__init__(message)
        self.began = began
        self.suspect = suspect


class ToolJob:
    """One attempt at a tool call, or at several as one. `arguments` has a pickle for each."""

    def __init__(
        self, pool: Pool, tool: Tool[..., Any], arguments: Sequence[bytes], timed: bool = True
    ) -> None:
        self.pool = pool
        self.tool = tool
        self.arguments = arguments
        self.node: str | None = None
        """The node that the scheduler chose, if there are nodes."""
        self._timeout_s = tool.timeout_s if timed else None
        self._key, self._code = pool.code(tool)
        self._timers: list[asyncio.TimerHandle] = []
        self._member: PoolWorker | None = None

    def start(self, finished: Finished) -> None:
        self._loop = loop = asyncio.get_running_loop()
        pool = self.pool
        member = pool.free_member(self.node)  # The scheduler hears of a loss a moment after us.
        if member is None or member.actor.vanished:
            if member is not None:
                pool.retire(member, None, "died")
            lost = WorkerLost(f"the worker for {self.tool.name} had died", began=False)
            loop.call_soon(finished, Outcome((), error=lost))
            return
        self._member, self._finished = member, finished
        member.jobs.add(self)
        code = None if self._key in member.known else self._code
        # Ray passes one bytes argument through untouched, and serialises anything else slowly.
        self._reference = member.actor.handle.call.remote(pickle.dumps((self._key, code, self.arguments)))
        # What `await` and `future()` are built on. Each of those adds a future and a turn of the loop.
        self._reference._on_completed(self._answered)
        if (timeout_s := self._timeout_s) is not None:
            self._kill_after(timeout_s, f"timed out after {timeout_s:g} s")

    def stop(self) -> None:
        # Killing a thread's worker would throw away its neighbours' work, so that call runs to its end.
        if not self.pool.threaded:
            self._kill_after(_GRACE_S, "was cancelled")

    def lose(self, culprit: "ToolJob | None", reason: str) -> None:
        name = self.tool.name
        if culprit is self:
            error = ToolError(f"{name} {reason}; its worker was killed")
        elif culprit is None:
            error = WorkerLost(f"the worker running {name} {reason}", suspect=True)
        else:
            error = WorkerLost(f"the worker running {name} was killed to stop another call")
        self._finish(None, error, {})

    def _kill_after(self, delay_s: float, reason: str) -> None:
        if self._member is not None:
            self._timers.append(self._loop.call_later(delay_s, self.pool.retire, self._member, self, reason))

    def _answered(self, answer: bytes | Exception) -> None:
        """Runs on one of Ray's threads."""
        if not self._loop.is_closed():
            self._loop.call_soon_threadsafe(self._receive, answer)

    def _receive(self, answer: bytes | Exception) -> None:
        member = self._member
        if member is None or member.retired:
            return
        if not isinstance(answer, bytes):
            where = "" if member.site.name is None else f" on the node {member.site}"
            self.pool.retire(member, None, f"died{where} (a crash, a signal, or too little memory)")
            return
        returned, data, cpu_s, runqueue_s, worked_s = pickle.loads(answer)
        figures = {"cpu_s": cpu_s, "runqueue_s": runqueue_s}
        try:
            value = unpickle(data, self.tool.name)
        except ToolError as error:
            returned, value = False, error
        if returned and self._key < KEPT_TOOLS:
            member.known.add(self._key)
        self._finish(value if returned else None, None if returned else value, figures, worked_s)

    def _finish(
        self,
        value: Any,
        error: BaseException | None,
        figures: Mapping[str, Any],
        worked_s: float | None = None,
    ) -> None:
        member, self._member = self._member, None
        assert member is not None
        member.jobs.discard(self)
        for timer in self._timers:
            timer.cancel()
        stretch = Stretch(
            "tool", figures={"threads": self.tool.threads, "node": member.actor.node, **figures}
        )
        # The callback refers to this job, and Ray holds the answer for as long as we hold its reference.
        finished = self._finished
        del self._finished, self._reference
        finished(Outcome((stretch,), value, error, worked_s=worked_s))

"""The warm workers of the tools that have the same set-up and thread count."""

import asyncio
import itertools
import math
import pickle
import sys
import weakref
from collections.abc import Coroutine, Mapping, Sequence
from typing import Any, Protocol

import ray
from ray import cloudpickle

from agentsched.core.errors import InputError, ToolError
from agentsched.core.policy import N_MAX
from agentsched.runtime.actors import Actor, Surroundings
from agentsched.runtime.jobs import Finished, Outcome, Stretch
from agentsched.runtime.tools import Tool, importable
from agentsched.runtime.worker import KEPT_TOOLS, Worker

_SETUP_TIMEOUT_S = 600.0
_GRACE_S = 1.0
"""A call that nobody wants may run on for this long, which is about what replacing its worker costs."""

_RemoteWorker = ray.remote(Worker)


class WorkerLost(ToolError):
    """The worker ended under a call, through no known fault of that call."""

    def __init__(self, message: str, *, began: bool = True, suspect: bool = False) -> None:
        super().__init__(message)
        self.began = began
        self.suspect = suspect


class Owner(Protocol):
    def resized(self, pool: "Pool") -> None:
        """The pool's `slots` have changed."""

    def broken(self, pool: "Pool", error: BaseException) -> None:
        """The pool has no worker, and could not start one."""


class _Member(Actor):
    def __init__(self, slots: int, placement: Mapping[str, object]) -> None:
        super().__init__(_RemoteWorker, max_concurrency=slots, **placement)
        self.jobs: set[ToolJob] = set()
        self.known: set[int] = set()
        self.retired = False


class Pool:
    def __init__(
        self, name: str, tool: Tool[..., Any], threaded: bool, surroundings: Surroundings, owner: Owner
    ) -> None:
        self.name = name
        self.threads = tool.threads
        self.threaded = threaded
        self.slots_each = N_MAX if threaded else 1
        self.worker_bytes: int | None = None
        self.members: list[_Member] = []
        self.starting = 0
        self.callers = 0
        self.placement: Mapping[str, object] = {}

        self._first_tool = tool
        self._surroundings = surroundings
        self._owner = owner
        self._codes: weakref.WeakKeyDictionary[Tool[..., Any], tuple[int, bytes]] = (
            weakref.WeakKeyDictionary()
        )
        self._keys = itertools.count()
        self._spawns: set[asyncio.Task[None]] = set()
        self._burials: set[asyncio.Task[None]] = set()
        self._closed = False

    @property
    def slots(self) -> int:
        return len(self.members) * self.slots_each

    @property
    def size(self) -> int:
        return len(self.members) + self.starting

    @property
    def in_use(self) -> bool:
        return bool(self.callers) or any(member.jobs for member in self.members)

    def workers_for(self, calls: int) -> int:
        return math.ceil(calls / self.slots_each)

    def code(self, tool: Tool[..., Any]) -> tuple[int, bytes]:
        """The tool's key in this pool, and its pickle."""
        if tool not in self._codes:
            for function in (tool.function, tool.setup, tool.batch and tool.batch.many):
                module = sys.modules.get(getattr(getattr(function, "func", function), "__module__", ""))
                if module is not None and module.__name__ != "__main__" and not importable(module.__name__):
                    cloudpickle.register_pickle_by_value(module)
            try:
                self._codes[tool] = next(self._keys), cloudpickle.dumps(tool)
            except Exception as error:
                raise InputError(
                    f"the tool {tool.name} cannot be sent to a worker: {error}. "
                    "Make what it needs in a setup= function"
                ) from None
        return self._codes[tool]

    def spawn(self) -> asyncio.Task[None]:
        """Start one more worker. The task raises `InputError` if the tools cannot be loaded."""
        self.starting += 1
        task = asyncio.create_task(self._spawn())
        self._spawns.add(task)
        task.add_done_callback(self._spawned)
        return task

    def retire(self, member: _Member, culprit: "ToolJob | None", reason: str) -> None:
        """Kill a worker and replace it. Its calls end when it has stopped, and only then free their slots."""
        if member.retired:
            return
        member.retired = True
        self.members.remove(member)
        self._in_background(self._bury(member, culprit, reason))
        if not self._closed:
            self.spawn()

    async def close(self) -> None:
        self._closed = True
        for task in self._spawns:
            task.cancel()
        for member in list(self.members):
            self.retire(member, None, "was stopped at the end of the run")
        await asyncio.gather(*self._spawns, return_exceptions=True)
        await asyncio.gather(*self._burials)

    async def _spawn(self) -> None:
        member = _Member(self.slots_each, self.placement)
        tools = {self._first_tool, *(tool for tool, (key, _) in self._codes.items() if key < KEPT_TOOLS)}
        try:
            codes = dict(map(self.code, tools))
            await self._load(member, codes)
        except BaseException:
            self._in_background(member.kill())
            raise
        member.known.update(codes)
        self.worker_bytes = member.private_bytes()
        self.members.append(member)

    async def _load(self, member: _Member, codes: Mapping[int, bytes]) -> None:
        failure = f"a worker for {self._first_tool.name} could not start"
        try:
            async with asyncio.timeout(_SETUP_TIMEOUT_S):
                await member.settle(self._surroundings, self.threads)
                report = await member.handle.load.remote(codes, self.threaded)
        except TimeoutError:
            raise InputError(f"{failure}: its set-up took over {_SETUP_TIMEOUT_S:g} s") from None
        except ray.exceptions.RayError as error:
            raise InputError(f"{failure}: its process died") from error
        if report is not None:
            cause = unpickle(report, self._first_tool.name)
            raise InputError(f"{failure}: {type(cause).__name__}: {cause}") from cause

    def _spawned(self, task: asyncio.Task[None]) -> None:
        self._spawns.discard(task)
        self.starting -= 1
        if task.cancelled():
            return
        if (error := task.exception()) is None:
            self._owner.resized(self)
        elif not self.size:
            self._owner.broken(self, error)

    async def _bury(self, member: _Member, culprit: "ToolJob | None", reason: str) -> None:
        self._owner.resized(self)
        await member.kill()
        for job in list(member.jobs):
            job.lose(culprit, reason)

    def _in_background(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work)
        self._burials.add(task)
        task.add_done_callback(self._burials.discard)


class ToolJob:
    """One attempt at a tool call, or at several as one. `arguments` has a pickle for each."""

    def __init__(
        self, pool: Pool, tool: Tool[..., Any], arguments: Sequence[bytes], timed: bool = True
    ) -> None:
        self.pool = pool
        self.tool = tool
        self.arguments = arguments
        self._timeout_s = tool.timeout_s if timed else None
        self._key, self._code = pool.code(tool)
        self._timers: list[asyncio.TimerHandle] = []
        self._member: _Member | None = None

    def start(self, finished: Finished) -> None:
        self._finished = finished
        self._loop = loop = asyncio.get_running_loop()
        pool = self.pool
        # The first free worker, so that a few stay hot. The scheduler hears of a loss a moment after us.
        member = next((member for member in pool.members if len(member.jobs) < pool.slots_each), None)
        if member is None or member.vanished:
            if member is not None:
                pool.retire(member, None, "died")
            lost = WorkerLost(f"the worker for {self.tool.name} had died", began=False)
            loop.call_soon(finished, Outcome((), error=lost))
            return
        self._member = member
        member.jobs.add(self)
        code = None if self._key in member.known else self._code
        # Ray passes one bytes argument through untouched, and serialises anything else slowly.
        self._reference = member.handle.call.remote(pickle.dumps((self._key, code, self.arguments)))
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
            self.pool.retire(member, None, "died (a crash, a signal, or too little memory)")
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
        stretch = Stretch("tool", figures={"threads": self.tool.threads, "node": member.node, **figures})
        self._finished(Outcome((stretch,), value, error, worked_s=worked_s))


def unpickle(data: bytes, tool: str) -> Any:
    try:
        return pickle.loads(data)
    except Exception as error:
        raise ToolError(f"what {tool} sent back cannot be unpickled: {error}") from error

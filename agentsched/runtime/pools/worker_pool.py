"""The warm workers of the tools that have the same set-up and thread count."""

import asyncio
import itertools
import logging
import math
import pickle
import sys
import time
import weakref
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol

import ray
from ray import cloudpickle

from agentsched.core.errors import InputError, ToolError, describe
from agentsched.core.policy import N_MAX
from agentsched.runtime.background import Background
from agentsched.runtime.pools.worker import KEPT_TOOLS, Worker
from agentsched.runtime.ray.actors import Actor, Surroundings
from agentsched.runtime.sites import Site
from agentsched.runtime.tools import Tool, importable

if TYPE_CHECKING:
    from agentsched.runtime.pools.tool_job import ToolJob

_SETUP_TIMEOUT_S = 600.0
_BARRED_S = 60.0
"""A node on which no worker would start is left alone for this long, if others can take the calls."""

_RemoteWorker = ray.remote(Worker)
_log = logging.getLogger("agentsched")


class Owner(Protocol):
    def resized(self, pool: "Pool") -> None:
        """The pool's `slots` have changed."""

    def broken(self, pool: "Pool", error: BaseException) -> None:
        """The pool has no worker, and could not start one."""


@dataclass(eq=False)
class PoolWorker:
    site: Site
    actor: Actor
    jobs: set["ToolJob"] = field(default_factory=set)
    known: set[int] = field(default_factory=set)
    retired: bool = False
    used_s: float = field(default_factory=time.monotonic)


class Pool:
    def __init__(
        self, name: str, tool: Tool[..., Any], threaded: bool, sites: Sequence[Site], owner: Owner
    ) -> None:
        self.name = name
        self.tool = tool
        self.threaded = threaded
        self.slots_each = N_MAX if threaded else 1
        self.worker_bytes: int | None = None
        self.members: list[PoolWorker] = []
        self.sizes: Counter[Site] = Counter()
        """Its workers on each machine, those that are starting included."""
        self.refusals: dict[Site, str] = {}
        self.callers = 0

        self._all_sites = sites
        self._barred_until_s: dict[Site, float] = {}
        self._failed: set[Site] = set()
        """Where no worker would start, since the last one did or the calls were told that none can."""
        self._owner = owner
        self._codes: weakref.WeakKeyDictionary[Tool[..., Any], tuple[int, bytes]] = (
            weakref.WeakKeyDictionary()
        )
        self._keys = itertools.count()
        self._spawns: dict[asyncio.Task[None], Site] = {}
        self._burials = Background()
        self._closed = False

    @property
    def sites(self) -> list[Site]:
        """The machines on which it may have workers now."""
        now_s = time.monotonic()
        return [
            site
            for site in self._all_sites
            if (site.home or not self.tool.on_driver) and self._barred_until_s.get(site, now_s) <= now_s
        ]

    @property
    def slots(self) -> int:
        return len(self.members) * self.slots_each

    def slots_by_node(self) -> dict[str, int]:
        members = Counter(member.site for member in self.members)
        return {str(site.name): members[site] * self.slots_each for site in self.sites}

    @property
    def starting(self) -> int:
        return len(self._spawns)

    @property
    def size(self) -> int:
        return self.sizes.total()

    @property
    def in_use(self) -> bool:
        return bool(self.callers) or any(member.jobs for member in self.members)

    def starting_on(self, site: Site) -> int:
        return sum(other is site for other in self._spawns.values())

    def has_members(self, site: Site) -> bool:
        return self.sizes[site] > self.starting_on(site)

    def workers_for(self, calls: int) -> int:
        return math.ceil(calls / self.slots_each)

    def free_member(self, node: str | None) -> PoolWorker | None:
        """The first, so that a few stay hot."""
        free = (member for member in self.members if len(member.jobs) < self.slots_each)
        if member := next((member for member in free if member.site.name == node), None):
            member.used_s = time.monotonic()
        return member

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

    def spawn(
        self, site: Site, replaced: tuple[Actor, asyncio.Task[None]] | None = None
    ) -> asyncio.Task[None]:
        """Start one more worker. The task raises `InputError` if the tools cannot be loaded.

        `replaced` is an actor to use again, and the task that is killing its old process.
        """
        self.sizes[site] += 1
        task = asyncio.create_task(self._spawn(site, replaced))
        self._spawns[task] = site
        if replaced is not None:
            task.add_done_callback(lambda _: self._end_unless_member(*replaced))
        task.add_done_callback(self._spawned)
        return task

    def retire(self, member: PoolWorker, culprit: "ToolJob | None", reason: str) -> None:
        """Kill a worker and replace it. Its calls end when it has stopped, and only then free their slots."""
        if member.retired:
            return
        replace = not (self._closed or member.site.gone)
        restart = replace and member.actor.restartable
        burial = self._remove(member, culprit, reason, restart)
        if replace:
            self.spawn(member.site, (member.actor, burial) if restart else None)

    def trim(self, site: Site, workers: int, idle_s: float) -> None:
        """End those beyond so many on this machine that have begun no call for `idle_s`."""
        before_s = time.monotonic() - idle_s
        for member in [member for member in self.members if member.site is site][workers:]:
            if not member.jobs and member.used_s < before_s:
                self._remove(member, None, "was no longer needed")

    def leave(self, site: Site) -> None:
        """The machine is gone."""
        self._barred_until_s.pop(site, None)
        self._failed.discard(site)
        self.refusals.pop(site, None)
        for task, other in self._spawns.items():
            if other is site:
                task.cancel()
        for member in [member for member in self.members if member.site is site]:
            self.retire(member, None, "was lost")

    async def close(self) -> None:
        self._closed = True
        for task in self._spawns:
            task.cancel()
        for member in list(self.members):
            self.retire(member, None, "was stopped at the end of the run")
        await asyncio.gather(*self._spawns, return_exceptions=True)
        await asyncio.gather(*self._burials)

    def _remove(
        self, member: PoolWorker, culprit: "ToolJob | None", reason: str, restart: bool = False
    ) -> asyncio.Task[None]:
        member.retired = True
        self.members.remove(member)
        self.sizes -= Counter([member.site])
        return self._burials.start(self._bury(member, culprit, reason, restart))

    def _end_unless_member(self, actor: Actor, burial: asyncio.Task[None]) -> None:
        async def end() -> None:
            await burial
            await actor.kill()

        if not any(member.actor is actor for member in self.members):
            self._burials.start(end())

    async def _spawn(self, site: Site, replaced: tuple[Actor, asyncio.Task[None]] | None) -> None:
        tools = {self.tool, *(tool for tool, (key, _) in self._codes.items() if key < KEPT_TOOLS)}
        codes = dict(map(self.code, tools))
        surroundings = await site.prepare(tools)
        if replaced is None:
            actor = site.actor(_RemoteWorker, max_concurrency=self.slots_each, max_restarts=-1)
        else:
            actor, burial = replaced
            await asyncio.shield(burial)
        try:
            await self._load(actor, surroundings, codes)
        except BaseException as error:
            self._burials.start(actor.kill())
            if isinstance(error, InputError):  # The tool is not to blame if the worker died with its node.
                await site.probe()
            raise
        self.members.append(PoolWorker(site, actor, known=set(codes)))

    async def _load(self, actor: Actor, surroundings: Surroundings, codes: Mapping[int, bytes]) -> None:
        failure = f"a worker for {self.tool.name} could not start"
        try:
            async with asyncio.timeout(_SETUP_TIMEOUT_S):
                await actor.settle(surroundings, self.tool.threads)
                if (report := await actor.handle.load.remote(codes, self.threaded)) is None:
                    self.worker_bytes = await actor.loaded()
        except TimeoutError:
            raise InputError(f"{failure}: its set-up took over {_SETUP_TIMEOUT_S:g} s") from None
        except ray.exceptions.RayError as error:
            raise InputError(f"{failure}: its process died") from error
        if report is not None:
            cause = unpickle(report, self.tool.name)
            raise InputError(f"{failure}: {describe(cause)}") from cause

    def _spawned(self, task: asyncio.Task[None]) -> None:
        site = self._spawns.pop(task)
        if not task.cancelled() and task.exception() is None:
            self.refusals.pop(site, None)
            self._failed.clear()
            self._owner.resized(self)
            return
        self.sizes -= Counter([site])
        if not (task.cancelled() or self.sizes[site] or site.gone):
            error = task.exception()
            assert error is not None
            self._bar(site, error)

    def _bar(self, site: Site, error: BaseException) -> None:
        self._barred_until_s[site] = time.monotonic() + _BARRED_S
        self._failed.add(site)
        # Slow failures outlast each other's bars, and the calls would go round the nodes for ever.
        if not self.size and self._failed.issuperset(self.sites):
            self._barred_until_s.clear()  # The next call tries again.
            self._failed.clear()
            self._owner.broken(self, error)
            return
        if site not in self.refusals:
            _log.warning("agentsched: on the node %s, %s", site, error)
        self.refusals[site] = f"The node {site} could not run {self.tool.name}: {error}."
        self._owner.resized(self)

    async def _bury(self, member: PoolWorker, culprit: "ToolJob | None", reason: str, restart: bool) -> None:
        self._owner.resized(self)
        await member.actor.kill(idle=not (member.jobs or restart), restart=restart)
        if culprit is None and (grown := member.actor.outgrew_bytes):
            reason = f"was killed when memory ran out, having grown by {grown >> 20:,} MiB"
        if culprit is None and member.site.gone:
            reason = f"was lost with its node, {member.site}"
        for job in list(member.jobs):
            job.lose(culprit, reason)


def unpickle(data: bytes, tool: str) -> Any:
    try:
        return pickle.loads(data)
    except Exception as error:
        raise ToolError(f"what {tool} sent back cannot be unpickled: {error}") from error

"""`Runtime`: the scheduler inside a long-lived service."""

import asyncio
import dataclasses
import inspect
import itertools
import os
from collections.abc import AsyncGenerator, Awaitable, Callable, Hashable, Sequence
from contextlib import AsyncExitStack, ExitStack, closing
from typing import TYPE_CHECKING, Any, Self, TypeVar

from agentsched import policies
from agentsched.api.discovery import Needs, discover
from agentsched.config.option_group import warn
from agentsched.config.options import ServiceOptions
from agentsched.core.errors import check_amount
from agentsched.core.policy import Policy, Setting
from agentsched.core.scheduler import Scheduler
from agentsched.core.work import STATUSES, Kind
from agentsched.formats.results import ResultFolder
from agentsched.metrics.live import Live
from agentsched.metrics.records import RequestRecord, Sink
from agentsched.metrics.summary import Tally
from agentsched.runtime import context
from agentsched.runtime.launch import open_session
from agentsched.runtime.orders import Agent, Order
from agentsched.runtime.preflight import checked_options
from agentsched.runtime.sharing import Sharing
from agentsched.runtime.tools import Tool

if TYPE_CHECKING:
    from agentsched.runtime.driver import Driver, Flight
    from agentsched.runtime.nodes.sharing import NodeSharing

T = TypeVar("T")
R = TypeVar("R")

_KEPT_AGENTS = 256


class Runtime:
    """Use it as `async with Runtime(...) as runtime`, and `submit` requests from the same event loop.

    `agents` and `tools` have their workers, and the model, warm on entry; the first requests of any
    other agent wait for theirs. With more than `max_queue` requests waiting, new ones are rejected.
    Leaving the block cancels what is still running. Nothing is stored unless `out` names a folder.
    Runtimes on one host divide its cores by their demand, unless `share_cores` is false.
    docs/options.md lists the `options`.
    """

    def __init__(
        self,
        policy: Policy | str = policies.DEFAULT,
        *,
        agents: Sequence[Agent] = (),
        tools: Sequence[Tool[..., Any]] = (),
        out: str | os.PathLike[str] | None = None,
        store_text: bool = True,
        **options: Any,
    ) -> None:
        self._policy = policies.resolve(policy)
        self._options = checked_options(ServiceOptions, options)
        warn(self._options.notes([self._policy]))
        self._max_queue = self._options.max_queue
        self._share_cores = self._options.share_cores
        self._sharing: Sharing | NodeSharing | None = None
        self._needs: dict[Hashable, Needs] = {}
        needs = [discover(agent) for agent in agents]
        self._tools = [*tools, *(tool for need in needs for tool in need.tools)]
        self._uses_llm = any(need.uses_llm for need in needs)
        self._ids = itertools.count()
        self._driver: Driver | None = None
        self._scheduler: Scheduler | None = None
        self._live = Live()
        self._out = out
        self._store_text = store_text

    async def __aenter__(self) -> Self:
        if self._driver is not None:
            raise RuntimeError("this Runtime is already open")
        self._live, tally = Live(), Tally(endless=True)
        async with AsyncExitStack() as stack:
            folder = (
                None if self._out is None else stack.enter_context(ResultFolder(self._out, self._store_text))
            )
            sinks: list[Sink] = [self._live, tally, folder.log(self._policy.name)] if folder else [self._live]
            alone = stack.enter_context(closing(Sharing(self._options))) if self._share_cores else None
            session = await stack.enter_async_context(open_session(self._options))
            setting = Setting(session.machine.cores, max_queue=self._max_queue)
            rules = self._policy.build(setting)
            # Entered before the driver, so that it runs after it and counts the requests that it cancels.
            last_words = stack.enter_context(ExitStack())
            driver = await stack.enter_async_context(session.driver(rules, sinks, self._max_queue))
            warmed = rules
            sharing = await alone.begin(driver, session.machine) if alone else None
            if sharing is not None:
                stack.callback(sharing.close)  # Before the driver closes, too.
                if session.machine.cores < setting.cores:
                    setting = dataclasses.replace(setting, cores=session.machine.cores)
                    warmed = self._policy.build(setting)
            await session.warm(driver, warmed, self._tools, self._uses_llm, requests=setting.b_cap)
            if folder:
                await driver.power.start_meters()
                last_words.callback(
                    lambda: folder.add(
                        session.summary(driver, self._policy, rules, tally), session.environment()
                    )
                )
            self._stack = stack.pop_all()
        self._scheduler = driver.scheduler
        driver.clock.restart()
        if sharing is not None:
            sharing.follow()
        self._sharing = sharing
        self._driver, self._loop = driver, asyncio.get_running_loop()
        return self

    async def __aexit__(self, *exception: object) -> None:
        self._driver = None
        await self._stack.aclose()

    async def submit(
        self,
        agent: Callable[[T], Awaitable[R]],
        input: T,
        *,
        kind: Kind | None = None,
        name: str | None = None,
        deadline_s: float | None = None,
        on_end: Callable[[RequestRecord], object] | None = None,
    ) -> R:
        """Run `agent(input)` once it is admitted, and return or raise what it does.

        `kind` is "cpu" or "gpu", and `name` the class in reports. Raises `Rejected` if the queue is full
        or `deadline_s` seconds pass before admission, and `TimeoutError` if they pass afterwards.
        `on_end` gets the request's record, whose `marks` say if the fallback answered or a reply was cut.
        Called from inside an agent, it runs at once under that agent's admission.
        """
        check_amount("deadline_s", deadline_s)
        if (parent := context.caller.get()) is not None and not parent.ended:
            async with asyncio.timeout(deadline_s):
                return await agent(input)
        driver, flight = self._launch(agent, input, kind, name, deadline_s)
        try:
            await asyncio.shield(flight.landed)
        except asyncio.CancelledError:
            driver.cancel(flight)
            raise
        _end(flight, on_end)
        output: R = flight.output
        return output

    async def stream(
        self,
        agent: Callable[[T], Awaitable[object]],
        input: T,
        *,
        kind: Kind | None = None,
        name: str | None = None,
        deadline_s: float | None = None,
        on_end: Callable[[RequestRecord], object] | None = None,
    ) -> AsyncGenerator[Any, None]:
        """As `submit`, but yields what the agent passes to `emit`. Closing it cancels the request."""
        check_amount("deadline_s", deadline_s)
        if (parent := context.caller.get()) is not None and not parent.ended:
            raise RuntimeError("inside an agent use submit: what a sub-agent emits goes to the outer caller")
        driver, flight = self._launch(agent, input, kind, name, deadline_s)
        pieces: asyncio.Queue[Any] = asyncio.Queue()
        flight.caller.listener = pieces.put_nowait
        flight.landed.add_done_callback(pieces.put_nowait)
        try:
            while (piece := await pieces.get()) is not flight.landed:
                yield piece
        finally:
            driver.cancel(flight)
        _end(flight, on_end)

    def stats(self) -> dict[str, Any]:
        """The state now, totals since the start, and the latency of each class's last 1,000 requests.

        It is plain JSON, and any thread may ask for it.
        """
        driver, scheduler = self._driver, self._scheduler
        return {
            "policy": self._policy.name,
            "waiting": scheduler.waiting if scheduler else 0,
            "in_service": scheduler.in_service if scheduler else 0,
            "cores": scheduler.usage.cores if scheduler else self._options.budget,
            "tenants": self._sharing.tenants if self._sharing else 1,
            "tool_threads": scheduler.usage.threads if scheduler else 0,
            "workers": driver.calls.pools.workers if driver else 0,
            "cpu_clock": driver.power.clock if driver else 1.0,
            "counts": dict(scheduler.counts) if scheduler else dict.fromkeys(("offered", *STATUSES), 0),
            "speculation": driver.speculator.ledger.figures() if driver and driver.speculator else None,
            **self._live.snapshot(),
        }

    def _launch(
        self, agent: Agent, input: Any, kind: Kind | None, name: str | None, deadline_s: float | None
    ) -> tuple["Driver", "Flight"]:
        driver = self._driver
        if driver is None:
            raise RuntimeError("this Runtime is not open: submit inside `async with Runtime() as runtime`")
        if asyncio.get_running_loop() is not self._loop:
            raise RuntimeError("submit from the event loop that opened this Runtime")
        needs, now_s = self._needs_of(agent), driver.clock.now_s()
        order = Order(agent, input, name or needs.name, needs.kind(kind), kind is not None)
        flight = driver.arrive(
            next(self._ids), order, now_s, None if deadline_s is None else now_s + deadline_s
        )
        driver.act()
        return driver, flight

    def _needs_of(self, agent: Agent) -> Needs:
        if isinstance(agent, Tool):
            return discover(agent)
        # By its code, since a service may make a new closure or partial for every request.
        # Decorated agents share their wrapper's code, so it is the innermost function that counts.
        function = inspect.unwrap(getattr(agent, "func", agent))
        key: Any = getattr(function, "__code__", type(function))
        if key not in self._needs:
            if len(self._needs) >= _KEPT_AGENTS:
                del self._needs[next(iter(self._needs))]
            self._needs[key] = discover(agent)
        return self._needs[key]


def _end(flight: "Flight", on_end: Callable[[RequestRecord], object] | None) -> None:
    """Hand over the record, and raise the request's error if it has one."""
    if on_end is not None and flight.record is not None:
        on_end(flight.record)
    if isinstance(flight.error, asyncio.CancelledError):
        # Nobody cancelled the caller, whose `except Exception` would miss a CancelledError.
        raise RuntimeError("the request was cancelled, by its agent or because the Runtime closed")
    if flight.error is not None:
        try:
            raise flight.error
        finally:
            flight.error = None  # Its traceback holds the flight.

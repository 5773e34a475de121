"""The real runs that a profile is made from."""

import dataclasses
import itertools
import time
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, ClassVar, Protocol

import psutil

from agentsched.core.errors import InputError
from agentsched.core.lines import Capped
from agentsched.core.policy import N_MAX, Policy, Rules, Setting, Usage
from agentsched.core.work import Call
from agentsched.metrics.records import RequestRecord, Sink, Span
from agentsched.metrics.run_data import RunData
from agentsched.policies.microbatch import Microbatch
from agentsched.policies.per_core import OnePerCore
from agentsched.profiling.call_recording import CallRecording
from agentsched.runtime.orders import Order, RunPlan
from agentsched.scenario.arrivals import Load

if TYPE_CHECKING:
    from agentsched.runtime.session import Session

_FEWEST_REQUESTS = 8
"""Small batches are repeated up to this many requests, so that one odd input does not decide r(BS)."""
_IDLE_S = 2.0


class ProgressSink(Sink, Protocol):
    def begin(self) -> None: ...


@dataclass(frozen=True)
class Measurements:
    """`alone` ran one tool call at a time, before and after the `batches`, which are keyed by their size.

    `idle_cores` is what all our processes used while doing nothing, by the number of warm workers.
    `driver_cpu_s` is what the agents' own code and the scheduler used in one `alone` run.
    `together` is like `alone`, but with the batch forms of the tools in `max_batches`.
    If the agent called `unrepeatable` tools, there is only the first run.
    """

    alone: Sequence[RunData]
    batches: Mapping[int, RunData]
    idle_cores: Mapping[int, float]
    threaded: frozenset[str]
    driver_cpu_s: float = 0.0
    together: RunData | None = None
    max_batches: Mapping[str, int] = field(default_factory=dict)
    idempotent: frozenset[str] = frozenset()
    unrepeatable: Sequence[str] = ()


class _DriverTime:
    """A sink that reads this process's CPU time as each request ends."""

    def begin(self) -> None:
        self._start_s, self.used_s = time.process_time(), 0.0

    def add_request(self, record: RequestRecord) -> None:
        self.used_s = time.process_time() - self._start_s

    def add_span(self, span: Span) -> None:
        pass


class _OneAtATime(OnePerCore):
    def take(self, now_s: float, usage: Usage) -> Call | None:
        return super().take(now_s, Usage(1, usage.threads))


@dataclass(frozen=True)
class _Alone:
    name: ClassVar[str] = "alone"

    def build(self, setting: Setting) -> Rules:
        return Rules(Capped(N_MAX), _OneAtATime(), requests=N_MAX, tool_threads=1)


class _OneBatchAtATime(_OneAtATime):
    def __init__(self) -> None:
        super().__init__()
        self._alike: defaultdict[Hashable, OrderedDict[int, Call]] = defaultdict(OrderedDict)

    def add(self, call: Call) -> None:
        super().add(call)
        self._alike[call.batch_key][call.id] = call

    def take(self, now_s: float, usage: Usage) -> Call | None:
        if call := super().take(now_s, usage):
            del self._alike[call.batch_key][call.id]
        return call

    def remove(self, call: Call) -> None:
        super().remove(call)
        del self._alike[call.batch_key][call.id]

    def batched_calls(self, call: Call) -> Sequence[Call]:
        batched_calls = list(itertools.islice(self._alike[call.batch_key].values(), call.most_together - 1))
        for batched_call in batched_calls:
            self.remove(batched_call)
        return batched_calls


@dataclass(frozen=True)
class Together:
    """A policy that runs one coalesced batch at a time, each as large as possible."""

    name: ClassVar[str] = "together"

    def build(self, setting: Setting) -> Rules:
        return Rules(Capped(N_MAX), _OneBatchAtATime(), requests=N_MAX, tool_threads=1)


async def measure(
    session: "Session",
    plan: RunPlan,
    max_batch: int,
    progress: Callable[[str, int], AbstractContextManager[ProgressSink]],
    repeat: bool,
) -> Measurements:
    """Without `repeat` the agent runs once on each input, and the later passes replay its calls.

    There are no later passes unless every tool that it called is declared safe to run again.
    """
    sizes = [1 << power for power in range(max_batch.bit_length())]
    idle_cores, driver = {}, _DriverTime()

    async def run(label: str, policy: Policy, orders: Sequence[Order], workers: int | None = None) -> RunData:
        with progress(label, len(orders)) as bar:

            def warmed() -> None:
                if workers is not None:
                    idle_cores[workers] = _idle_cores()
                bar.begin()
                driver.begin()

            return await session.run(
                policy, dataclasses.replace(plan, orders=orders, load=Load()), [bar, driver], warmed
            )

    recordings = [] if repeat else [CallRecording(order.agent) for order in plan.orders]
    once = again = plan.orders
    if recordings:
        pairs = list(zip(plan.orders, recordings, strict=True))
        once = [dataclasses.replace(order, agent=recording.record) for order, recording in pairs]
        again = [dataclasses.replace(order, agent=recording.replay) for order, recording in pairs]
    first = await run("alone", _Alone(), once, 1)
    if not first.summary["counts"]["completed"]:
        raise InputError(f"no request completed, so there is nothing to measure: {first.requests[0].error}")
    called = {tool for recording in recordings for tool in recording.tools}
    tools = {*plan.tools, *called}
    measured = Measurements(
        [first],
        {},
        idle_cores,
        threaded=frozenset(tool.name for tool in tools if tool.releases_gil),
        driver_cpu_s=driver.used_s,
        idempotent=frozenset(tool.name for tool in tools if tool.idempotent),
        unrepeatable=sorted({tool.name for tool in called if not tool.idempotent and tool.effects == "any"}),
    )
    if measured.unrepeatable:
        return measured

    # Later passes use only the inputs that completed, so that request n is the same in every pass.
    good = [again[request.id] for request in first.requests if request.status == "completed"]
    batches = {}
    for size in sizes:
        orders = list(itertools.islice(itertools.cycle(good), max(size, _FEWEST_REQUESTS)))
        workers = size if size == sizes[-1] else None
        batches[size] = await run(f"BS {size}", Microbatch(b_cap=size), orders, workers)
    max_batches = {tool.name: tool.batch.max_size for tool in plan.tools if tool.batch}
    together = await run("together", Together(), good) if max_batches else None
    # Measuring again at the end keeps a slow drift of the machine from being taken for contention.
    last = await run("alone", _Alone(), good)
    return dataclasses.replace(
        measured,
        alone=[first, last],
        batches=batches,
        together=together,
        max_batches=max_batches,
        driver_cpu_s=driver.used_s if repeat else measured.driver_cpu_s,
    )


def _idle_cores() -> float:
    family = [psutil.Process(), *psutil.Process().children(recursive=True)]

    def used_s() -> dict[int, float]:
        found = {}
        for process in family:
            with suppress(psutil.Error):
                found[process.pid] = sum(process.cpu_times()[:2])
        return found

    time.sleep(0.3)  # Wait for the start-up activity of the last worker to end.
    before, start_s = used_s(), time.monotonic()
    time.sleep(_IDLE_S)
    return sum(cpu_s - before.get(pid, cpu_s) for pid, cpu_s in used_s().items()) / (
        time.monotonic() - start_s
    )

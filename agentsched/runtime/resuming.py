"""One policy's run into a result folder: all of it, or what an interrupted run has left to do."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from agentsched.core.policy import Policy
from agentsched.core.records import Memory, RequestRecord, Sink, Span
from agentsched.core.result import Result
from agentsched.core.summary import Tally
from agentsched.formats.interrupted import ReopenedFolder
from agentsched.formats.results import ResultFolder
from agentsched.runtime.plan import Plan

if TYPE_CHECKING:
    from agentsched.runtime.session import Session


class _Continuing:
    """A sink that gives new records their ids in the whole run, and times that follow the kept ones."""

    def __init__(self, kept: Memory, ids: Sequence[int], sinks: Sequence[Sink]) -> None:
        self._ids = ids
        self._sinks = sinks
        self._after_s = max((record.finished_s for record in kept.requests), default=0.0)
        self._first_span = max((span.id + 1 for span in kept.spans), default=0)

    def add_request(self, record: RequestRecord) -> None:
        record = record._replace(
            id=self._ids[record.id], **self._later(record, "arrival_s", "admitted_s", "finished_s")
        )
        for sink in self._sinks:
            sink.add_request(record)

    def add_span(self, span: Span) -> None:
        span = span._replace(
            id=span.id + self._first_span,
            request=self._ids[span.request],
            after=tuple(id + self._first_span for id in span.after),
            **self._later(span, "ready_s", "start_s", "end_s", "first_token_s", "asked_s"),
        )
        for sink in self._sinks:
            sink.add_span(span)

    def _later(self, record: RequestRecord | Span, *keys: str) -> dict[str, Any]:
        return {key: at_s + self._after_s for key in keys if (at_s := getattr(record, key)) is not None}


def job(plan: Plan) -> dict[str, Any]:
    """What a resumed run must have in common with the one that it goes on with."""
    return {"requests": len(plan.orders), **dataclasses.asdict(plan.load)}


async def run_into(
    folder: ResultFolder,
    session: "Session",
    policy: Policy,
    plan: Plan,
    sinks: Sequence[Sink] = (),
    warmed: Callable[[], None] | None = None,
) -> Result:
    if not isinstance(folder, ReopenedFolder):
        return await session.run(policy, plan, [folder.log(policy.name), *sinks], warmed)
    whole = folder.kept(policy.name, [(order.name, order.input) for order in plan.orders])
    if finished := folder.stored.runs.get(policy.name):
        return Result(dict(finished), dict(folder.stored.environment), whole.requests, whole.spans)
    log = folder.go_on(policy.name, whole)
    if not whole.requests:
        return await session.run(policy, plan, [log, *sinks], warmed)

    rest = sorted(set(range(len(plan.orders))).difference(record.id for record in whole.requests))
    continuing = _Continuing(whole, rest, [whole, log])
    part = dataclasses.replace(plan, orders=[plan.orders[id] for id in rest])
    result = await session.run(policy, part, [continuing, *sinks], warmed)
    tally = Tally()
    for record in whole.requests:
        tally.add_request(record)
    for span in whole.spans:
        tally.add_span(span)
    summary = result.summary | tally.summary(
        policy.name, result.summary["basis"], session.machine.cores, None
    )
    summary["energy"] = None
    summary["notes"].append(
        f"{policy.name} was resumed: {len(rest)} of its {len(plan.orders)} requests arrived anew after an "
        "interruption, so its timings are not those of one run."
    )
    requests = sorted(whole.requests, key=lambda record: record.id)
    return Result(summary, {**result.environment, **job(plan)}, requests, whole.spans)

"""A simulation on several nodes, which may join and die. It extends the driver so as not to slow it."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

from agentsched.config.node_lists import NodeSpec
from agentsched.core.policy import Rules
from agentsched.core.work import Status
from agentsched.features.power import sim as power
from agentsched.gpu.server import Server
from agentsched.metrics.records import RequestRecord, Sink, Span
from agentsched.scenario.definition import Scenario
from agentsched.scenario.demand import ToolDemand
from agentsched.sim.driver import Simulation
from agentsched.sim.nodes import NodeCpus
from agentsched.sim.offering import Offering
from agentsched.sim.progress import SimRequest, Work

_NOTED = 10
"""So many joins and deaths get a note each."""


class _Stamping:
    """A sink that gives the next tool span its node, and its threads however few of them had cores."""

    def __init__(self, sinks: Sequence[Sink]) -> None:
        self._sinks = sinks
        self.work: Work | None = None

    def add_request(self, record: RequestRecord) -> None:
        for sink in self._sinks:
            sink.add_request(record)

    def add_span(self, span: Span) -> None:
        if self.work is not None and span.kind == "tool":
            span = span._replace(node=self.work.call.node, threads=self.work.demand.threads)
        for sink in self._sinks:
            sink.add_span(span)


class ClusterSimulation(Simulation):
    def __init__(
        self,
        scenario: Scenario,
        offering: Offering,
        rules: Rules,
        server: Server | None,
        sinks: Sequence[Sink],
    ) -> None:
        self._stamping = _Stamping(sinks)
        super().__init__(scenario, offering, rules, server, [self._stamping])
        replicas, host_cores = (server.replicas, server.profile.host_cores) if server else (0, 0.0)
        self.cpu = self._cpus = NodeCpus(scenario.system, replicas, host_cores, self._workers)
        self._members = scenario.system.members
        self._changes: defaultdict[float, list[NodeSpec]] = defaultdict(list)
        for node in self._members:
            for at_s in (node.joined_s, node.left_s):
                if at_s is not None:
                    self._changes[at_s].append(node)
        self._due_s = sorted(self._changes, reverse=True)
        self._running: dict[int, Work] = {}
        """By the id of its call. The batched_calls of a batch are found through its first call."""
        self._rerun: set[tuple[int, int]] = set()
        self._lost = Counter[NodeSpec]()
        self._changed_s = self._ended_s = 0.0
        self._deserted = False
        self._stranded = 0
        self._change()

    def figures(self) -> list[dict[str, Any]]:
        """The nodes for a summary. What would have happened after the run did not."""
        return [
            {"name": node.name, "cores": node.cores, "joined_s": node.joined_s, "left_s": self._left_s(node)}
            for node in sorted(self._members, key=lambda node: node.joined_s)
            if node.joined_s <= self._changed_s
        ]

    def notes(self) -> list[str]:
        changes = [
            f"The node {node.name} joined at {at_s:g} s."
            if at_s == node.joined_s
            else f"The node {node.name} was lost at {at_s:g} s, with {self._lost[node]:,} running call"
            f"{'s' * (self._lost[node] != 1)}."
            for at_s in sorted(self._changes)
            if 0 < at_s <= self._changed_s
            for node in self._changes[at_s]
        ]
        notes = changes[:_NOTED]
        if more := len(changes[_NOTED:]):
            notes.append(f"The summary's nodes have the other joins and deaths, {more:,} in all.")
        if self._stranded:
            notes.append(f"No node was left, so {self._stranded:,} of the requests failed.")
        if self.fleet is not None and not self._cpus.held and not self._scenario.system.remote_llm:
            notes.append("No node stays throughout, so the LLM server is taken to run on another machine.")
        if full := [node for node, held in self._cpus.held.items() if held >= node.cores]:
            names = ", ".join(node.name for node in full[:_NOTED])
            notes.append(f"The LLM servers hold all the cores of {names}, and tools share them.")
        return notes

    def mean_cores(self) -> float:
        """Over the time that the summary covers."""
        return max(1e-9, sum(node.cores * self._share(node) for node in self._members))

    def lasting_rate(self) -> float:
        """The work a second of the nodes that the last arrival finds, or of those that remain, if more."""
        moments_s = self._offering.times_s[-1], math.inf
        return max(self._cpus.peak_rate(n for n in self._members if n.is_there(at_s)) for at_s in moments_s)

    def energy(self, server: Server | None, summary: dict[str, Any]) -> dict[str, Any]:
        size = self.mean_cores(), sum(map(self._share, self._members))
        return power.figures(self._scenario, server, self._scheduler, summary, size)

    def _left_s(self, node: NodeSpec) -> float | None:
        return None if node.is_there(self._changed_s) else node.left_s

    def _share(self, node: NodeSpec) -> float:
        from_s, until_s = self._window_s, self._ended_s
        if until_s <= from_s:
            return float(node.is_there(until_s))
        there_s = min(until_s, node.left_s or math.inf) - max(from_s, node.joined_s)
        return max(0.0, there_s) / (until_s - from_s)

    def _change(self) -> None:
        self._changed_s = at_s = self._due_s.pop()
        lost = [each for node in self._changes[at_s] if node.left_s == at_s for each in self._lose(node)]
        for node in self._changes[at_s]:
            if node.joined_s == at_s:
                self._cpus.join(node)
                self._scheduler.resources.set_node(node.name, node.cores)
                self._scheduler.resources.reserve(math.floor(self._cpus.held.get(node, 0.0) + 0.5), node.name)
        self._deserted = all(node.left_s is not None and node.left_s <= at_s for node in self._members)
        for work, span in lost:
            self._recover(work, span)
        for work in list(self._queued.values()) if self._deserted else ():
            if work.call.kind == "tool" and work.call.state != "gone":
                self._strand(work.flight, work.call.name)
        if self._arrived < len(self._offering.times_s):
            self.backlog.clear()  # How it grew on other nodes says nothing of these.
        if self._due_s:
            self._clock.at(self._due_s[-1], self._changed)

    def _changed(self, _: object) -> None:
        if self._left < self._scenario.requests:
            self._change()
            self._act()

    def _lose(self, node: NodeSpec) -> list[tuple[Work, int]]:
        self._scheduler.resources.set_node(node.name, 0)
        there = [work for work in self._running.values() if work.call.node == node.name]
        lost = [each for work in there for each in self._cut_tool(work, "failed")]
        self._cpus.leave(node)
        self._lost[node] = len(lost)
        return lost

    def _recover(self, work: Work, span: int) -> None:
        flight, call, repeatable = work.flight, work.call, self._scenario.idempotent
        if call.request.state != "admitted":
            return
        if repeatable is not None and call.name not in repeatable:
            self._fail(flight, f"the node {call.node} was lost under {call.name}, which is not idempotent")
        elif (call.request.id, work.index) in self._rerun:
            self._fail(flight, f"the node {call.node} was lost under {call.name}, on its second attempt")
        else:
            self._rerun.add((call.request.id, work.index))
            self._ready(flight, work.index, (span,))

    def _strand(self, flight: SimRequest, tool: str) -> None:
        self._stranded += flight.measured
        self._fail(flight, f"no node is left to run {tool}")

    def _fail(self, flight: SimRequest, cause: str) -> None:
        """Its other calls stop too, except in a batch, which others may want."""
        for call in list(flight.request.calls.values()):
            if call.state != "running":
                del self._queued[call.id]
            elif call.kind == "llm":
                self._cut_llm(self._running.pop(call.id))
            elif not call.batched and not self._running[call.id].batched_calls:
                self._cut_tool(self._running[call.id], "cancelled")
        self._leave(flight, "failed", f"ToolError: {cause}")

    def _cut_tool(self, work: Work, status: Status) -> list[tuple[Work, int]]:
        """Returns each call of its batch, with its span."""
        del self._running[work.call.id]
        batch, work.batched_calls = [work, *work.batched_calls], ()
        cpu_s, runqueue_s = self._cpus.remove(self._clock.now_s, work)
        costs = {"cpu_s": cpu_s / len(batch), "runqueue_s": runqueue_s, "together": len(batch)}
        return [(each, self._cut(each, status, kind="tool", **costs)) for each in batch]

    def _cut_llm(self, work: Work) -> None:
        assert self.fleet is not None
        now_s, (cpu_s, _) = self._clock.now_s, self._cpus.remove(self._clock.now_s, work)
        figures: dict[str, Any] = {"kind": "prefill", "cpu_s": cpu_s}
        if (generation := getattr(work, "generation", None)) is not None:
            del work.generation
            tokens = self.fleet.tokens(now_s, generation)
            self.fleet.abort(now_s, generation)
            self._gpu_alarm.set(self.fleet.next_s())
            figures["cpu_s"] += work.cpu_s
            if (first_s := generation.first_token_s) is not None:
                read = self._span(work, "completed", end_s=first_s, **figures)
                times_s = {"ready_s": first_s, "start_s": first_s}
                figures = {"kind": "decode", "after": (read,), **times_s, "output_tokens": tokens}
        self._cut(work, "cancelled", **figures)

    def _cut(self, work: Work, status: Status, **figures: Any) -> int:
        self._scheduler.done(self._clock.now_s, work.call)
        return self._span(work, status, **figures)

    def _span(self, work: Work, status: Status, **figures: Any) -> int:
        call, self._stamping.work = work.call, work
        self._spans += 1
        if work.flight.measured:
            usual = {
                "after": work.after,
                "ready_s": call.ready_s,
                "start_s": call.start_s,
                "end_s": self._clock.now_s,
                "input_tokens": call.tokens or None,
            }
            own: dict[str, Any] = usual | figures
            self._stamping.add_span(Span(self._spans, call.request.id, name=call.name, status=status, **own))
        return self._spans

    def _ready(self, flight: SimRequest, index: int, after: tuple[int, ...]) -> None:
        if flight.request.state != "admitted":
            return
        if self._deserted and type(step := flight.steps[index]) is ToolDemand:
            self._strand(flight, step.name)
        else:
            super()._ready(flight, index, after)

    def _start(self, work: Work) -> None:
        self._running[work.call.id] = work
        super()._start(work)

    def _waited(self, work: Work) -> None:
        if work.call.state == "running":
            super()._waited(work)

    def _tool_done(self, work: Work, cpu_s: float, runqueue_s: float, together: int = 1) -> None:
        self._running.pop(work.call.id, None)
        self._stamping.work = work
        super()._tool_done(work, cpu_s, runqueue_s, together)

    def _part_done(self, work: Any, cpu_s: float, runqueue_s: float) -> None:
        if work.call.state == "running":
            if work.parts == 1:
                del self._running[work.call.id]
            super()._part_done(work, cpu_s, runqueue_s)

    def _follow(self, work: Work, spans: tuple[int, ...]) -> None:
        if work.flight.request.state == "admitted":
            super()._follow(work, spans)

    def _leave(self, flight: SimRequest, status: Status, error: str | None = None) -> None:
        if flight.measured:
            self._ended_s = self._clock.now_s
        super()._leave(flight, status, error)

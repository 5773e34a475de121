"""The dispatch of `auto`: a line for the cores, a line for the LLM, and the feedback that steers both."""

from collections.abc import Collection, Hashable, Sequence
from itertools import islice

from agentsched.core.events import Cost, Learner, LlmLoad
from agentsched.core.policy import Dispatch, Setting, Usage
from agentsched.core.work import Call, Request, Status
from agentsched.policies.auto.account import Account
from agentsched.policies.auto.core_limits import CoreLimits
from agentsched.policies.auto.forecast import PROMPT_TOKEN, WorkForecast
from agentsched.policies.auto.intake import Intake
from agentsched.policies.auto.ranking import Ranking
from agentsched.policies.auto.residency import Residency
from agentsched.policies.auto.window import Window

_TOKEN_S = 0.02
"""Only the speed of ageing depends on this."""
_ASK_SERVERS_S = 0.25
_LAST_WAVES = 4
"""With this few requests a core left in a batch, holding long ones back would delay the batch's end."""


class Stages(Dispatch, Learner):
    def __init__(self, setting: Setting, on: Collection[str], forecast: WorkForecast, intake: Intake) -> None:
        cores = setting.cores
        self._last_requests = _LAST_WAVES * cores if setting.batch else 0
        self._forecast = forecast
        self._intake = intake
        self._coalescing = "coalescing" in on
        self._cores = CoreLimits(
            cores,
            forecast,
            learned="limits" in on,
            overtaking="overtaking" in on,
            coalescing=self._coalescing,
        )
        intake.resized = self._cores.resize
        self._window = Window(learned="limits" in on)
        self._tools = Ranking(forecast, 1.0, by_work="order" in on, in_turn=setting.in_turn)
        self._llm = Ranking(forecast, _TOKEN_S, by_work="order" in on)
        self._residency = Residency(Ranking(forecast, _TOKEN_S, by_work="order" in on))
        self._minds_kv = "kv" in on
        self._account = Account()
        self._places: dict[Request, dict[Call, Hashable]] = {}
        self._overtaker: Call | None = None
        self._obstacle = "cores"
        self._now_s = self._heard_s = self._sampled_s = 0.0

    def add(self, call: Call) -> None:
        places = self._places.setdefault(call.request, {})
        if call not in places:
            places[call] = self._forecast.place(call)
        self._intake.waits(call, 1)
        if call.kind == "llm":
            if not (self._minds_kv and self._residency.holds(call, places[call])):
                self._llm.add(call, places[call])
            return
        self._tools.add(call, places[call], self._residency.is_favoured(call.request))
        tool = self._cores.tools[call.name]
        tool.waiting += 1
        if call.state == "recalled":
            tool.parked.discard(call)
            tool.recalled.add(call)
        if call.most_together > 1:
            tool.batchable.setdefault(call.batch_key, {})[call] = None

    def take(self, now_s: float, usage: Usage) -> Call | None:
        self._now_s, self._cores.usage = now_s, usage
        if self._tools and (call := self._next_tool(now_s)):
            self.remove(call)
            self._cores.tools[call.name].parked.add(call)  # Until `call_started`.
            return call
        for call in self._residency.take_reserved(now_s):
            self._llm.add(call, self._places[call.request][call])
        if self._llm and self._window.open:
            self.remove(call := self._llm.candidates(now_s)[0])
            return call
        self._note()
        return None

    def remove(self, call: Call) -> None:
        self._intake.waits(call, -1)
        if call.kind == "llm":
            (self._llm if call in self._llm else self._residency.line).remove(call)
            return
        self._tools.remove(call)
        tool = self._cores.tools[call.name]
        tool.waiting -= 1
        if call.most_together > 1:
            del tool.batchable[call.batch_key][call]
            if not tool.batchable[call.batch_key]:
                del tool.batchable[call.batch_key]
        tool.recalled.discard(call)

    def batched_calls(self, call: Call) -> Sequence[Call]:
        tool = self._cores.tools[call.name]
        if not (self._coalescing and (batchable := tool.batchable.get(call.batch_key))):
            return ()
        size = self._cores.batch_size(call, 1 + len(batchable))
        batched_calls = list(islice(batchable, size - 1))
        tool.batching.batched_calls += len(batched_calls)
        for batched_call in batched_calls:
            self.remove(batched_call)
            del self._places[batched_call.request][batched_call]
        return batched_calls

    def weight(self, call: Call) -> float:
        return self._cores.weight(call)

    def wake_s(self) -> float | None:
        look_s = self._cores.look_s() if self._tools else None
        ask_s = self._heard_s + _ASK_SERVERS_S if self._llm or self._residency.line else None
        return min((at_s for at_s in (look_s, ask_s) if at_s is not None), default=None)

    def call_started(self, now_s: float, call: Call) -> None:
        del self._places[call.request][call]
        self._intake.runs(call, 1)
        if call.kind == "llm":
            self._llm.charge(call)
            self._window.running += 1
            self._account.limit(now_s, None, self._window.limit)
        else:
            self._tools.charge(call)
            tool = self._cores.tools[call.name]
            tool.parked.discard(call)
            self._cores.began(now_s, call, overtook=call is self._overtaker)
            self._account.limit(now_s, call.name, self._cores.limit(tool))
        self._note()

    def call_ended(self, now_s: float, call: Call, cost: Cost | None) -> None:
        assert call.start_s is not None
        self._now_s, ran_s, spent_s = now_s, now_s - call.start_s, self._account.spent_s
        if not call.batched:
            self._intake.runs(call, -1)
        if call.kind == "llm":
            self._window.running -= 1
            spent_s["llm"] += ran_s
            if cost is not None and cost.output_tokens is not None:
                self._forecast.spent(call, cost.output_tokens + PROMPT_TOKEN * (cost.input_tokens or 0))
        else:
            if call.batched:
                self._cores.tools[call.name].batching.batched_calls -= 1
            else:
                self._cores.ended(now_s, call, cost)
            share = self._cores.tools[call.name].share
            spent_s["cores"] += ran_s * share
            spent_s["waiting"] += ran_s * (1 - share)
            if cost is not None and cost.cpu_s is not None:
                self._forecast.spent(call, cost.cpu_s)
        self._note()

    def call_resized(self, now_s: float, call: Call, threads_before: int) -> None:
        self._cores.tools[call.name].threads += call.threads - threads_before

    def call_adopted(self, now_s: float, call: Call, cost: Cost) -> None:
        """Its CPU time is what the call costs. How long it took says nothing of the tool."""
        if call.state == "new":
            self._forecast.place(call)
        if cost.cpu_s is not None:
            self._forecast.spent(call, cost.cpu_s)

    def request_left(self, now_s: float, request: Request, status: Status) -> None:
        self._places.pop(request, None)
        self._forecast.ended(request, status == "completed")
        self._residency.left(request, status == "completed")
        if status == "completed":
            self._intake.completed(now_s, request)

    def server_reported(self, now_s: float, load: LlmLoad) -> None:
        self._heard_s = self._sampled_s = now_s
        self._window.reported(load, held=bool(self._llm))
        self._residency.reported(now_s, load, self._window.running)

    def host_reported(self, now_s: float, busy_cores: float | None) -> None:
        self._heard_s = now_s
        if self._sampled_s < now_s and not self._window.running:  # An idle server is not polled.
            self._residency.reported(now_s, LlmLoad(), 0)
        self._cores.looked(now_s, busy_cores)

    def explain(self) -> dict[str, object]:
        tools = {
            name: {
                "cpu_s": tool.cpu_s.value * tool.width if tool.cpu_s.count else None,
                "wait_s": tool.wait_s.value if tool.wait_s.count else None,
                "knee": tool.knee.limit,
            }
            for name, tool in self._cores.tools.items()
        }
        return self._account.explain(tools)

    def _next_tool(self, now_s: float) -> Call | None:
        """The best call that can start. Once a better one is waiting for cores, only a short one may."""
        cores, obstacles = self._cores, list[str]()
        ending = self._intake.present <= self._last_requests
        last = len(self._tools) + self._intake.waiting if ending else None
        candidates = self._tools.candidates(now_s, evenly=ending)
        for call in candidates:
            if (
                self._coalescing
                and call.most_together > 1
                and any(self._yields(call, other) for other in candidates)
            ):
                continue
            obstacle = cores.obstacle(call)
            if obstacle is None and "cores" not in obstacles:
                self._overtaker = None
                return call
            if obstacle in (None, "cores") and cores.may_overtake(now_s, call, last):
                self._overtaker = call
                return call
            obstacles.append(obstacle or "cores")
        self._obstacle = obstacles[0]
        if self._obstacle == "workers":  # A call is also parked when no node has the cores for it.
            parked = (other for call in candidates for other in cores.tools[call.name].parked)
            self._obstacle = "workers" if any(other.waited_for_worker for other in parked) else "cores"
        # A driver need not report when it wakes us, and the same wake-up must not be asked for twice.
        cores.looked(now_s, None)
        return None

    def _yields(self, call: Call, other: Call) -> bool:
        """A batch that is not full lets a larger one go first, and may grow meanwhile.

        Only calls that were ready before it can pass, so it cannot starve.
        """
        if other.most_together == 1 or other.id >= call.id:
            return False
        ours, theirs = (len(self._cores.tools[each.name].batchable[each.batch_key]) for each in (call, other))
        return ours < min(theirs, call.most_together) and self._cores.obstacle(other) in (None, "cores")

    def _note(self) -> None:
        unseated = bool(self._residency.line)
        if (self._llm or unseated) and self._now_s >= self._heard_s + _ASK_SERVERS_S:
            self._heard_s = self._now_s
        causes = [self._obstacle] if self._tools else []
        if self._llm or unseated:
            causes.append("kv" if unseated else self._window.cause)
        active = bool(causes or self._window.running or self._cores.usage.threads)
        self._account.hold(self._now_s, causes, active)

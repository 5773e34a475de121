"""Two back ends as one: the second takes calls while the first is down or its queue is too long."""

import asyncio
import itertools
import time
from collections.abc import Mapping
from typing import Any

from agentsched.core.errors import InputError, LlmError
from agentsched.core.feedback import LlmLoad
from agentsched.llm.backend import Backend, Cores, Meter, OnText, TryAgain
from agentsched.llm.messages import Prompt, Reply
from agentsched.llm.remote.faults import GaveUp, NoReplica
from agentsched.llm.remote.switch import Route, Switch

AFTER_S = 2.0
CAP = 4

_PROBE_S = 2.0
_MAX_ATTEMPTS = 32
"""Each back end bounds its own tries. This bounds a call that the two keep handing to each other."""


class FallbackLlm:
    """A call's queueing time is its time to the first token, which is all that a client can see."""

    def __init__(
        self,
        first: Backend,
        second: Backend,
        *,
        after_s: float = AFTER_S,
        cap: int = CAP,
        probe_s: float = _PROBE_S,
    ) -> None:
        self.basis = first.basis
        self._first = first
        self._second = second
        self._switch = Switch(after_s, cap, probe_s)
        self._ids = itertools.count()
        self._unanswered: dict[int, Meter] = {}
        self._waiting: dict[int, asyncio.Future[Route]] = {}
        self._timer: asyncio.TimerHandle | None = None
        self._calls = self._taken = 0

    async def open(self) -> None:
        """A fallback that cannot serve is an error now, rather than a surprise when it is needed."""
        first, second = await asyncio.gather(self._first.open(), self._second.open(), return_exceptions=True)
        for error in (first, second):
            if error is not None and not isinstance(error, InputError):
                raise error
        if second is not None:
            raise InputError((f"{first}; and " if first else "") + f"the fallback cannot serve: {second}")
        if first is not None:
            self._switch.first_failed(time.monotonic())

    def begin(self, cores: Cores) -> None:
        self._first.begin(cores)
        self._second.begin(cores)
        self._switch = Switch(self._switch.after_s, self._switch.cap, self._switch.probe_s)
        self._calls = self._taken = 0

    async def complete(self, prompt: Prompt, on_text: OnText, meter: Meter) -> Reply:
        id = next(self._ids)
        self._calls += meter.attempt == 0
        meter.remote = True  # For a call that is cancelled while it waits. The back end decides anew.
        routed = self._waiting[id] = asyncio.get_running_loop().create_future()
        try:
            self._route_waiting()
            route = await routed
            meter.remote = False
            if route == "first":
                return await self._ask_first(id, prompt, on_text, meter)
            return await self._ask_second(prompt, on_text, meter)
        finally:
            self._note_first_tokens()
            self._waiting.pop(id, None)
            self._unanswered.pop(id, None)
            self._switch.left(time.monotonic(), id)
            self._route_waiting()

    def pressure(self) -> LlmLoad:
        """Nothing, so that no policy holds calls back: a queue here is what turns the fallback on."""
        return LlmLoad()

    def gpu_busy_s(self) -> float | None:
        return self._first.gpu_busy_s()

    def settings(self) -> Mapping[str, Any]:
        rule = {"cap": self._switch.cap, "after_s": self._switch.after_s}
        return {**self._first.settings(), "fallback": {**self._second.settings(), **rule}}

    def notes(self) -> list[str]:
        took = f"The fallback took {self._taken} of {self._calls} LLM calls"
        if not self._taken:
            return [*self._first.notes(), f"{took}."]
        second = [f"Fallback: {note}" for note in self._second.notes()]
        return [*self._first.notes(), f'{took}; their requests are marked "fallback".', *second]

    async def close(self) -> None:
        try:
            await self._first.close()
        finally:
            await self._second.close()

    async def _ask_first(self, id: int, prompt: Prompt, on_text: OnText, meter: Meter) -> Reply:
        def relay(text: str) -> None:
            if self._unanswered.pop(id, None) is not None:
                # Some back ends fill in the meter only at the end.
                self._switch.served(meter.first_token_s or time.monotonic(), id)
                self._route_waiting()
            on_text(text)

        self._unanswered[id] = meter
        try:
            return await self._first.complete(prompt, relay, meter)
        except (NoReplica, GaveUp) as error:
            self._note_first_tokens()
            self._switch.first_failed(time.monotonic(), getattr(error, "after_s", 0.0))
            raise _hand_over(error, meter) from None

    async def _ask_second(self, prompt: Prompt, on_text: OnText, meter: Meter) -> Reply:
        meter.marks = ("fallback",)
        try:
            return await self._second.complete(prompt, on_text, meter)
        except (TryAgain, GaveUp) as error:
            meter.marks = ()  # It produced nothing.
            if not isinstance(error, NoReplica | GaveUp):
                raise
            self._switch.second_failed(time.monotonic(), getattr(error, "after_s", 0.0))
            if self._switch.down:
                raise
            raise _hand_over(error, meter) from None
        finally:
            self._taken += bool(meter.marks)

    def _note_first_tokens(self) -> None:
        """Reasoning and tool calls bring no text, so their first tokens show only on the meters."""
        for id, meter in list(self._unanswered.items()):
            if meter.first_token_s is not None:
                del self._unanswered[id]
                self._switch.served(meter.first_token_s, id)

    def _route_waiting(self) -> None:
        """Calls wait here, in order, only while the first back end is down and the second is at its cap."""
        self._note_first_tokens()
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None
        for id, routed in list(self._waiting.items()):
            if not routed.done():
                route = self._switch.route(time.monotonic(), id)
                if route == "wait":
                    # A probe falls due even if nothing else happens.
                    self._timer = routed.get_loop().call_later(self._switch.probe_s, self._route_waiting)
                    return
                routed.set_result(route)
            del self._waiting[id]


def _hand_over(error: LlmError, meter: Meter) -> LlmError:
    return TryAgain(str(error), 0.0) if meter.attempt < _MAX_ATTEMPTS else LlmError(str(error))

"""Passes one try's stream on to the caller with keys hidden, and notes its first token."""

import time

from agentsched.llm.backend import CallMeter, OnText
from agentsched.llm.messages import StreamListener
from agentsched.llm.remote.redaction import Redactor
from agentsched.llm.remote.replicas import ServerReplica


class Relay:
    """`streamed` says that the caller has seen a part of the reply, so the call cannot be tried again."""

    def __init__(
        self,
        on_text: OnText,
        listener: StreamListener | None,
        meter: CallMeter,
        redactor: Redactor,
        replica: ServerReplica,
    ) -> None:
        self.streamed = False
        self._on_text = on_text
        self._listener = listener
        self._meter = meter
        self._redactor = redactor
        self._replica = replica
        self._held: dict[str, str] = {}
        """The held-back tail of each field, which may be the start of a key."""
        self._trial = not replica.healthy
        replica.trials += self._trial

    def model(self, name: str) -> None:
        if self._listener is not None:
            self._listener.model(self._redactor.reply(name))

    def delta(self, field: str, text: str) -> None:
        safe, self._held[field] = self._redactor.split(self._held.get(field, "") + text)
        self._send(field, safe)

    def piece(self, text: str) -> None:
        if self._meter.first_token_s is None:
            self._meter.first_token_s = time.monotonic()
            if self._trial:
                self._replica.resting_until_s = None
                self._replica.failed.clear()
                self.end_trial()
        self.delta("content", text)

    def flush(self) -> None:
        for field, text in self._held.items():
            self._send(field, text)

    def end_trial(self) -> None:
        self._replica.trials -= self._trial
        self._trial = False

    def _send(self, field: str, text: str) -> None:
        if text and field == "content":
            self.streamed = True
            self._on_text(text)
        elif text and self._listener is not None:
            self.streamed = True
            self._listener.delta(field, text)

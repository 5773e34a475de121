"""Replicas of an OpenAI-compatible server, such as vLLM, SGLang or llama.cpp, as one back end."""

import asyncio
import dataclasses
import json
import random
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from agentsched.core.errors import InputError, LlmError
from agentsched.core.feedback import LlmLoad
from agentsched.core.records import Basis
from agentsched.llm.backend import Cores, Meter, OnText, TryAgain
from agentsched.llm.messages import Prompt, Reply, ToolCall
from agentsched.llm.remote.connection import BadStatus, Connection
from agentsched.llm.remote.endpoint import KEY_VARIABLE, Endpoint
from agentsched.llm.remote.faults import Fault, GaveUp, NoReplica, Stalled, backoff_s
from agentsched.llm.remote.gauges import ServerLoad
from agentsched.llm.remote.redaction import Redactor
from agentsched.llm.remote.replicas import REST_S, Replica, choose
from agentsched.llm.remote.stream import Assembly

STALL_S = 300.0
RETRIES = 7

_MAX_RETRY_AFTER_S = 120.0
_DISPENSABLE = ("ignore_eos", "stream_options")
"""Fields that strict servers refuse, and that a call can do without."""
_MODELS_SHOWN = 8


class HttpLlm:
    """`key_variable` and `model_flag` only tell the user, in a message, what to change."""

    basis: Basis = "measured"

    def __init__(
        self,
        endpoints: Sequence[Endpoint],
        model: str | None = None,
        key: str | None = None,
        *,
        stall_s: float = STALL_S,
        retries: int = RETRIES,
        poll_s: float = 1.0,
        key_variable: str = KEY_VARIABLE,
        model_flag: str = "--model",
    ) -> None:
        self._replicas = [Replica(endpoint, Connection(endpoint, key)) for endpoint in endpoints]
        self._redactor = Redactor(secret for each in self._replicas for secret in each.connection.secrets)
        self._model = model
        self._stall_s = stall_s
        self._retries = retries
        self._poll_s = poll_s
        self._key_hint = f"the key in {key_variable}" if key else f"a call with no key: set {key_variable}"
        self._model_flag = model_flag
        self._jitter = random.Random()
        self._poller: asyncio.Task[None] | None = None
        self._left_out: set[str] = set()
        self._counts: Counter[str] = Counter()
        self._failures: dict[str, str] = {}
        self._served_before = False

    async def open(self) -> None:
        """One replica that answers is enough, but none may refuse the key or lack the model."""
        unchecked = [replica for replica in self._replicas if not replica.checked]
        faults = await asyncio.gather(*map(self._check, unchecked), return_exceptions=True)
        for replica, fault in zip(unchecked, faults, strict=True):
            if isinstance(fault, Fault):
                message = self._rest(replica, fault)
                if not fault.transient or not any(each.checked for each in self._replicas):
                    raise InputError(message)
            elif fault is not None:
                raise fault
        # A policy has to know the size of the KV cache before it admits the first batch.
        await asyncio.gather(*(self._poll(each) for each in unchecked if each.checked))

    def begin(self, cores: Cores) -> None:
        self._served_before |= any(replica.calls for replica in self._replicas)
        self._counts.clear()
        self._failures.clear()
        for replica in self._replicas:
            replica.calls, replica.resting_until_s, replica.peak = 0, None, None

    async def complete(self, prompt: Prompt, on_text: OnText, meter: Meter) -> Reply:
        replica = choose(self._replicas, time.monotonic(), meter.trail)
        meter.remote, meter.node = True, replica.endpoint.name
        relay = _Relay(on_text, meter, self._redactor, replica)
        replica.outstanding += 1
        replica.calls += 1
        if self._poller is None and replica.has_gauges:
            self._poller = asyncio.create_task(self._poll_while_busy())
        try:
            if not replica.checked:
                await self._check(replica)
            assembly = await self._exchange(replica, prompt, relay)
            relay.flush()
        except Fault as fault:
            raise self._verdict(replica, fault, relay.streamed, meter.attempt) from None
        finally:
            relay.end_trial()
            replica.outstanding -= 1
        meter.input_tokens, meter.output_tokens = assembly.input_tokens, assembly.output_tokens
        meter.cached_tokens = assembly.cached_tokens
        reply, hide = assembly.reply(), self._redactor.reply
        self._counts["uncounted"] += reply.output_tokens is None
        self._counts["early"] += bool(prompt.params.get("ignore_eos")) and reply.finish_reason == "stop"
        calls = tuple(ToolCall(*map(hide, dataclasses.astuple(call))) for call in reply.tool_calls)
        return dataclasses.replace(reply, text=hide(reply.text), tool_calls=calls)

    def load(self) -> dict[str, ServerLoad]:
        """What each replica with gauges reported last. They are read at first, and while calls are out."""
        return {each.endpoint.name: each.load for each in self._replicas if each.load is not None}

    def pressure(self) -> LlmLoad:
        loads = self.load().values()
        queues = [load.waiting for load in loads if load.waiting is not None]
        usages = [load.kv_usage for load in loads if load.kv_usage is not None]
        waiting = round(sum(queues)) if queues else None
        sized = [(load.kv_usage or 0.0, load.kv_tokens) for load in loads if load.kv_tokens]
        if not sized:
            return LlmLoad(waiting, sum(usages) / len(usages) if usages else None)
        size = sum(tokens for _, tokens in sized)
        usage = sum(share * tokens for share, tokens in sized) / size if usages else None
        # A replica that is up and does not tell is taken to be like the others.
        up = max(len(sized), sum(each.healthy for each in self._replicas))
        return LlmLoad(waiting, usage, size * up // len(sized))

    def gpu_busy_s(self) -> float | None:
        return None

    def settings(self) -> Mapping[str, Any]:
        return {
            "llm": ",".join(replica.endpoint.base for replica in self._replicas),
            "model": self._model and self._redactor.reply(self._model),
            "attention": None,
            "llm_timeout_s": self._stall_s,
            "llm_retries": self._retries,
        }

    def notes(self) -> list[str]:
        counts, notes = self._counts, [f"Last failure: {message}" for message in self._failures.values()]
        if counts["retried"]:
            notes.append(
                f"LLM calls were tried again {counts['retried']} times; latencies include the waits."
            )
        if counts["early"]:
            how = "refuses" if "ignore_eos" in self._left_out else "did not honour"
            notes.append(f"The server {how} ignore_eos: {counts['early']} replies ended before max_tokens.")
        if counts["uncounted"]:
            notes.append(f"The server gave no token counts for {counts['uncounted']} calls.")
        if self._served_before:
            notes.append("The server may still have cached prompts of the policy that ran before this one.")
        peaks = [(each.endpoint.name, each.peak) for each in self._replicas if each.peak is not None]
        return notes + [f"At most, {name} reported {peak.describe()}." for name, peak in peaks]

    async def close(self) -> None:
        if self._poller is not None:
            self._poller.cancel()
            await asyncio.wait([self._poller])
            self._poller = None
        for replica in self._replicas:
            await replica.connection.close()

    async def _check(self, replica: Replica) -> None:
        models = await replica.connection.models() or []
        if self._model is None and len(models) == 1:
            self._model = models[0]
        shown = ", ".join(models[:_MODELS_SHOWN]) + (", ..." if len(models) > _MODELS_SHOWN else "")
        if self._model is None:
            listed = f"has {len(models)} models ({shown})" if models else "lists no model under /models"
            raise Fault(f"{listed}: name one with {self._model_flag}")
        if models and self._model not in models:
            raise Fault(f"has no model {self._model!r}: give {self._model_flag} one of {shown}")
        replica.checked = True

    async def _exchange(self, replica: Replica, prompt: Prompt, relay: "_Relay") -> Assembly:
        while True:
            fields, assembly = self._fields(prompt), Assembly()
            try:
                body = json.dumps(fields, allow_nan=False, default=_as_dict).encode()
            except (TypeError, ValueError) as error:
                raise LlmError(f"the call cannot be sent as JSON: {error}") from None
            try:
                await replica.connection.stream(body, assembly, relay.piece, self._stall_s)
                return assembly
            except BadStatus as fault:
                refused = {name for name in _DISPENSABLE if name in fields and name in str(fault)}
                # A validation error that quotes the whole request says nothing against these fields.
                if fault.status not in (400, 422) or not refused or "include_usage" in str(fault):
                    raise
                self._left_out |= refused

    def _fields(self, prompt: Prompt) -> dict[str, Any]:
        params = {name: value for name, value in prompt.params.items() if value is not None}
        if params.get("n", 1) != 1:
            raise LlmError(f"n must be 1, not {params['n']!r}: make one call for each reply")
        fields = {
            **params,
            **({} if "max_completion_tokens" in params else {"max_tokens": prompt.max_tokens}),
            **({"tools": list(prompt.tools)} if prompt.tools else {}),
            "model": self._model,
            "messages": list(prompt.messages),
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        return {name: value for name, value in fields.items() if name not in self._left_out}

    def _verdict(self, replica: Replica, fault: Fault, streamed: bool, attempt: int) -> LlmError:
        if replica.checked and not fault.transient:
            return LlmError(self._message(replica, fault))
        message = self._rest(replica, fault)
        if streamed:
            return LlmError(message)
        elsewhere = any(other.healthy for other in self._replicas)
        # Each stall costs a whole time-out, so it is worth only one more try.
        retries = min(1, self._retries) if isinstance(fault, Stalled) else self._retries
        if attempt >= retries + len(self._replicas) - 1 or not (fault.transient or elsewhere):
            return GaveUp(message + (f" (tried {attempt + 1} times)" if attempt else ""))
        if not elsewhere and (fault.retry_after_s or 0) > _MAX_RETRY_AFTER_S:
            return GaveUp(f"{message} (it asks for a wait of {fault.retry_after_s:.0f} s)")
        self._counts["retried"] += 1
        if elsewhere:
            return TryAgain(message, 0.0)
        return NoReplica(message, fault.retry_after_s or backoff_s(attempt, self._jitter.random()))

    def _rest(self, replica: Replica, fault: Fault) -> str:
        replica.resting_until_s = time.monotonic() + min(fault.retry_after_s or REST_S, _MAX_RETRY_AFTER_S)
        message = self._failures[replica.endpoint.base] = self._message(replica, fault)
        return message

    def _message(self, replica: Replica, fault: Fault) -> str:
        reason = self._redactor.message(str(fault))
        if isinstance(fault, BadStatus) and fault.status in (401, 403):
            given = "the credentials in its URL" if replica.endpoint.basic_auth else self._key_hint
            reason = f"refused {given} (it {reason})"
        return f"the LLM server at {replica.endpoint.base} {reason}"

    async def _poll_while_busy(self) -> None:
        while any(replica.outstanding and replica.has_gauges for replica in self._replicas):
            await asyncio.sleep(self._poll_s)
            await asyncio.gather(*(self._poll(each) for each in self._replicas if each.has_gauges))
        self._poller = None

    async def _poll(self, replica: Replica) -> None:
        try:
            replica.load = await replica.connection.load()
        except Fault as fault:
            replica.load, replica.has_gauges = None, fault.transient
            return
        replica.has_gauges = replica.load is not None
        if replica.load is not None:
            replica.peak = replica.load.peak(replica.peak or replica.load)


class _Relay:
    """Passes one try's text on to the caller, and notes its first token."""

    def __init__(self, on_text: OnText, meter: Meter, redactor: Redactor, replica: Replica) -> None:
        self.streamed = False
        self._on_text = on_text
        self._meter = meter
        self._redactor = redactor
        self._replica = replica
        self._held = ""
        self._trial = not replica.healthy
        replica.trials += self._trial

    def piece(self, text: str) -> None:
        if self._meter.first_token_s is None:
            self._meter.first_token_s = time.monotonic()
            if self._trial:
                self._replica.resting_until_s = None
                self.end_trial()
        safe, self._held = self._redactor.split(self._held + text)
        if safe:
            self.streamed = True
            self._on_text(safe)

    def flush(self) -> None:
        if self._held:
            self._on_text(self._held)

    def end_trial(self) -> None:
        self._replica.trials -= self._trial
        self._trial = False


def _as_dict(value: object) -> dict[Any, Any]:
    if not isinstance(value, Mapping):
        raise TypeError(f"it holds a {type(value).__name__}")
    return dict(value)

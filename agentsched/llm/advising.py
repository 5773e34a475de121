"""The driver's side of the embedded engine's KV cache. Advice travels to the engine with its next step."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from agentsched.core.feedback import Watcher
from agentsched.core.kv import KvRule
from agentsched.core.kv.keeper import keeper_for
from agentsched.core.kv.shelf import Advice
from agentsched.core.prefill import Pace
from agentsched.llm.backend import Meter
from agentsched.llm.steps import BLOCK_TOKENS, Step


@dataclass(frozen=True)
class Briefing:
    """Times are the driver's, since the engine may be on another machine. `programs` are of new sequences."""

    now_s: float
    new_run: bool
    advice: Sequence[tuple[float, Advice]]
    programs: Mapping[int, int]


class Adviser:
    def __init__(self, rule: KvRule, core_wait: bool) -> None:
        self._rule = rule
        self._core_wait = core_wait
        self._sent_s: dict[int, float] = {}
        self.begin()

    def begin(self) -> None:
        """No run may find a cache that another warmed."""
        self._new_run = True
        self._advice: list[tuple[float, Advice]] = []
        self._pace = Pace(1.0, 0.0)

    def keeper(self) -> Watcher | None:
        return keeper_for(self._rule, self._core_wait, self._advise)

    def settings(self) -> dict[str, Any]:
        return {"kv": self._rule, "kv_core_wait": self._core_wait}

    def briefing(self, now_s: float, added: Mapping[int, Meter]) -> Briefing:
        self._sent_s |= dict.fromkeys(added, now_s)
        programs = {id: meter.trail.id for id, meter in added.items() if meter.trail is not None}
        briefing = Briefing(now_s, self._new_run, self._advice, programs)
        self._new_run, self._advice = False, []
        return briefing

    def stepped(self, step: Step, asked_s: float, took_s: float, meter_of: Callable[[int], Meter]) -> None:
        if step.kind == "prefill":
            self._pace.add(sum(tokens for tokens, _ in step.chunks), took_s)
        for begun in step.begun:
            meter = meter_of(begun.id)
            meter.cached_tokens = begun.cached_tokens
            if (trail := meter.trail) is not None:
                known = min(
                    trail.add(begun.blocks, begun.input_tokens) * BLOCK_TOKENS, begun.input_tokens - 1
                )
                meter.recomputed_tokens = max(0, known - begun.cached_tokens)
                trail.evicted_wait_s = asked_s - self._sent_s[begun.id] if meter.recomputed_tokens else None
        for progress, (computed, before) in zip(step.progress, step.chunks, strict=True):
            if progress.reply is not None and (trail := meter_of(progress.id).trail) is not None:
                trail.rebuild_s = self._pace.of(before + computed)

    def ended(self, id: int) -> None:
        self._sent_s.pop(id, None)

    def _advise(self, advice: Advice) -> None:
        self._advice.append((time.monotonic(), advice))

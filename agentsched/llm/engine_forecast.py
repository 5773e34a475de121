"""Forecast the embedded engine's time for a prompt from its past steps. The driver has no tokenizer."""

from collections.abc import Mapping, Sequence

from agentsched.core.kv_history import KvHistory, shared
from agentsched.features.prefill.routing import PrefillEstimate
from agentsched.gpu.size import TRANSFER_GBS
from agentsched.llm.emulated import BYTES_PER_TOKEN, demand_of, render
from agentsched.llm.engine_steps import RESERVE_TOKENS, EngineStep
from agentsched.llm.handover import Recipe
from agentsched.llm.messages import Prompt
from agentsched.metrics.pace import Pace


class EngineForecast:
    """The first estimate comes from one full prefill step, of `tokens` in `seconds`."""

    def __init__(self, recipe: Recipe, tokens: int, seconds: float) -> None:
        self._size = recipe.size
        self._full_tokens = tokens
        self._pace = Pace(self._size.flops(tokens), seconds)
        self._tokens_by_bytes = Pace(BYTES_PER_TOKEN, 1)
        self._room = recipe.kv_tokens or 0
        self._decode_s = 0.0
        self._prompts: dict[int, tuple[Sequence[int], int]] = {}
        """For each sequence in the engine's cache, the blocks of its prompt's text and its tokens."""
        self._resident: Mapping[int, int] = {}

    def outlook(self, prompt: Prompt, kv_history: KvHistory | None = None) -> PrefillEstimate:
        tokens = max(1, round(self._tokens_by_bytes.of(_bytes(prompt))))
        cached = self._cached(prompt)
        # The step under way has to end, and the decode after it computes the last token.
        handover_s = self._pace.of(self._size.flops(self._full_tokens)) + self._decode_s
        handover_s += tokens * self._size.kv_bytes / (TRANSFER_GBS * 1e9)
        room = tokens + (prompt.max_tokens or RESERVE_TOKENS) <= self._room
        prefill_s = self._pace.of(self._size.flops(max(1, tokens - cached), cached))
        return PrefillEstimate(
            tokens,
            prefill_s,
            handover_s,
            room,
            resident=kv_history is not None and kv_history.resident(cached),
        )

    def began(self, id: int, prompt: Prompt, tokens: int) -> None:
        self.counted(prompt, tokens)
        self._prompts[id] = demand_of(prompt).blocks, tokens

    def kept(self, resident: Mapping[int, int]) -> None:
        """Update the number of tokens of each sequence in the engine's cache."""
        self._resident = resident
        for id in self._prompts.keys() - resident.keys():
            del self._prompts[id]

    def forget(self) -> None:
        self._prompts.clear()

    def _cached(self, prompt: Prompt) -> int:
        blocks, cached = demand_of(prompt).blocks, 0
        for id, (theirs, tokens) in self._prompts.items():
            if count := shared(blocks, theirs):
                cached = max(cached, min(self._resident.get(id, 0), tokens * count // len(theirs)))
        return cached

    def stepped(self, step: EngineStep | None, seconds: float, room: int) -> None:
        """Update the prefill rate from well-filled prefill steps only, including the decode before each."""
        self._room = room
        if step is not None and step.kind == "decode":
            self._decode_s = seconds
            return
        if step is not None and 2 * sum(tokens for tokens, _ in step.chunks) >= self._full_tokens:
            self._pace.add(sum(self._size.flops(*chunk) for chunk in step.chunks), seconds + self._decode_s)
        self._decode_s = 0.0

    def counted(self, prompt: Prompt, tokens: int) -> None:
        self._tokens_by_bytes.add(_bytes(prompt), tokens)


def _bytes(prompt: Prompt) -> int:
    return len(render(prompt).encode(errors="replace"))

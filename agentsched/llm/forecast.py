"""What the embedded engine expects of a prompt, learned from its steps. The driver has no tokenizer."""

from agentsched.core.prefill import Outlook, Pace
from agentsched.gpu.size import TRANSFER_GBS
from agentsched.llm.emulated import BYTES_PER_TOKEN, render
from agentsched.llm.handover import Recipe
from agentsched.llm.messages import Prompt
from agentsched.llm.steps import Step


class EngineForecast:
    """It begins from one full prefill step, of `tokens` in `seconds`."""

    def __init__(self, recipe: Recipe, tokens: int, seconds: float) -> None:
        self._size = recipe.size
        self._full_tokens = tokens
        self._pace = Pace(self._size.flops(tokens), seconds)
        self._tokens_by_bytes = Pace(BYTES_PER_TOKEN, 1)
        self._room = recipe.kv_tokens or 0
        self._decode_s = 0.0

    def outlook(self, prompt: Prompt) -> Outlook:
        tokens = max(1, round(self._tokens_by_bytes.of(_bytes(prompt))))
        # The step under way has to end, and the decode after it computes the last token.
        handover_s = self._pace.of(self._size.flops(self._full_tokens)) + self._decode_s
        handover_s += tokens * self._size.kv_bytes / (TRANSFER_GBS * 1e9)
        room = tokens + prompt.max_tokens <= self._room
        return Outlook(tokens, self._pace.of(self._size.flops(tokens)), handover_s, room)

    def stepped(self, step: Step | None, seconds: float, room: int) -> None:
        """Only a well-filled prefill tells how fast a queue moves. The decode before it counts too."""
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

"""What a modelled fleet expects of a prompt: prefilling it, against being handed its KV cache."""

from collections.abc import Sequence

from agentsched.core.errors import InputError
from agentsched.core.kv_history import KvHistory, shared
from agentsched.features.prefill.routing import PrefillEstimate
from agentsched.gpu.fleet import Fleet
from agentsched.gpu.profile import GpuProfile
from agentsched.gpu.size import KNOWN_SIZES, TRANSFER_GBS, ModelSize
from agentsched.scenario.demand import LlmDemand

_MOST_OPENINGS = 1024


def size_of(profile: GpuProfile) -> ModelSize:
    size = profile.size or KNOWN_SIZES.get(profile.model.removesuffix("-Instruct"))
    if size is None:
        raise InputError(
            f"a prefill on the CPU needs the size of the model, and the GPU profile {profile.name} has none: "
            "copy the [size] table from the output of agentsched roofline for that model"
        )
    return size


class PrefillForecast:
    """It reads a call's prompt, and never how long the answer will be."""

    def __init__(self, fleet: Fleet, transfer_gbs: float = TRANSFER_GBS) -> None:
        self.size = size_of(fleet.profile)
        self._fleet = fleet
        self._transfer_gbs = transfer_gbs
        self._latest: dict[int, Sequence[int]] = {}

    def transfer_s(self, tokens: int) -> float:
        return tokens * self.size.kv_bytes / (self._transfer_gbs * 1e9)

    def outlook(
        self, now_s: float, demand: LlmDemand, kv_history: KvHistory | None = None
    ) -> PrefillEstimate:
        """This brings every call's `first_token_s` up to date, so ask the fleet for `next_s` again."""
        replica, profile = self._fleet.next_replica(now_s, demand, kv_history), self._fleet.profile
        tokens = demand.input_tokens or 1
        blocks = demand.blocks[: tokens // demand.block_tokens] if demand.block_tokens else ()
        cached = replica.cached(blocks, demand.block_tokens)
        resident = kv_history is not None and kv_history.resident(cached)
        if blocks and profile.prefix_cache:
            cached = max(cached, self._shared_with_latest(blocks) * demand.block_tokens)
        cached = min(cached, tokens - 1)
        new, (seqs, context) = tokens - cached, replica.decoding
        # In a queue every step is full, and a prompt costs its share of those.
        chunk = max(1, profile.max_batch_tokens - seqs)
        step_s = profile.step.step_s(seqs, context, chunk, chunk * (cached + new / 2))
        # The step under way has to end, and the next one computes the last token.
        handover_s = self.transfer_s(tokens) + profile.first_token_extra_s + 2 * max(step_s, replica.step_s)
        room, replicas = replica.has_room(tokens), self._fleet.replicas
        return PrefillEstimate(tokens, step_s * new / chunk, handover_s, room, replicas, resident=resident)

    def _shared_with_latest(self, blocks: Sequence[int]) -> int:
        """The last prompt that began alike may still be queueing, and will be cached by this one's turn."""
        other = self._latest.pop(blocks[0], ())
        self._latest[blocks[0]] = blocks
        if len(self._latest) > _MOST_OPENINGS:
            del self._latest[next(iter(self._latest))]
        return shared(blocks, other)

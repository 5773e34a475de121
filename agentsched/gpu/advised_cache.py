"""A prefix cache that evicts in the order that a KV rule gives."""

from collections.abc import Hashable, Sequence

from agentsched.core.kv_history import shared
from agentsched.features.kv.eviction import CachedContext, EvictionOrder
from agentsched.gpu.generation import Generation
from agentsched.gpu.prefix_cache import PrefixCache


class Kept(CachedContext):
    """`keys` are the blocks of `prompt` and then the tail, as far as they are still kept."""

    def __init__(self, generation: Generation, keys: list[Hashable], tokens: int) -> None:
        super().__init__(generation.program, tokens)
        self.prompt = generation.blocks
        self.block_tokens = generation.demand.block_tokens
        self.keys = keys


class AdvisedCache(PrefixCache):
    """A block stays for as long as any resident has it, so a shared prompt outlives each of its programs.

    Its replica says whose memory is about to be held or released, and when, by `turn_to`.
    """

    def __init__(self, eviction_order: EvictionOrder[Kept]) -> None:
        super().__init__()
        self.eviction_order = eviction_order
        self.now_s = 0.0
        self._keepers: dict[Hashable, int] = {}
        self._pinned: set[Kept] = set()
        self._pins: dict[Hashable, int] = {}
        self._pinned_tokens = 0
        """Of those that nobody holds."""

    def turn_to(self, now_s: float, generation: Generation) -> None:
        self.now_s, self._generation = now_s, generation

    def pinned_tokens(self, now_s: float, generation: Generation) -> int:
        """The memory that pins keep from this call. Its program's do not, nor does what it would share."""
        pinned = {kept for kept in self.eviction_order.pinned(now_s) if kept.program != generation.program}
        for kept in self._pinned - pinned:
            self._unpin(kept)
        for kept in pinned - self._pinned:
            self._pin(kept)
        tokens = self._pinned_tokens
        for block in generation.blocks:
            if block not in self._pins:
                break
            tokens -= self._idle.get(block, 0)
        return tokens

    def hold(self, blocks: Sequence[int], tail: Hashable) -> int:
        self._pinned_tokens -= sum(self._idle.get(block, 0) for block in self._pins.keys() & blocks)
        count = super().hold(blocks, tail)
        for kept in list(self.eviction_order.of(self._generation.program)):
            # The call carries this one on. Less in common is another conversation with the same opening.
            if 2 * (common := shared(kept.prompt, blocks)) >= len(kept.prompt):
                self._unpin(kept)
                self._drop(kept.keys[:common])
                del kept.keys[:common]
                kept.tokens = max(0, kept.tokens - common * kept.block_tokens)
                if kept.keys:
                    self.eviction_order.spend(kept)
                else:
                    self.eviction_order.remove(kept)
        return count

    def release(self, blocks: Sequence[int], block_tokens: int, tail: Hashable | None, computed: int) -> int:
        generation, keepers = self._generation, self._keepers
        if tail is generation:
            # Each preemption leaves a tail of this name, and the last has been taken back or evicted.
            self._forget_tail(tail)
        count = super().release(blocks, block_tokens, tail, computed)
        self._pinned_tokens += sum(self._idle.get(block, 0) for block in self._pins.keys() & blocks)
        keys: list[Hashable] = list(blocks[: -(-computed // block_tokens)]) if blocks else []
        if tail in self._idle:
            keys.append(tail)
        for key in keys:
            keepers[key] = keepers.get(key, 0) + 1
        if keys:
            finished = generation.produced == generation.output_tokens and not generation.aborted
            self.eviction_order.add(self.now_s, Kept(generation, keys, computed), finished)
        return count

    def shrink(self, room: int) -> None:
        idle, keepers = self._idle, self._keepers
        while self.idle_tokens > room:
            kept = self.eviction_order.victim(self.now_s)
            self._unpin(kept)
            keys = kept.keys
            while keys and (excess := self.idle_tokens - room) > 0:
                if keepers[key := keys[-1]] == 1 and idle.get(key, 0) > excess:
                    idle[key] -= excess
                    self.idle_tokens = room
                else:
                    self._drop((keys.pop(),))
            if keys:
                kept.tokens = (len(keys) - 1) * kept.block_tokens + idle.get(keys[-1], kept.block_tokens) or 1
            else:
                self.eviction_order.remove(kept)

    def _forget_tail(self, tail: Hashable) -> None:
        if tail in self._keepers:
            kept = next(kept for kept in self.eviction_order if kept.keys[-1] is tail)
            self._drop((kept.keys.pop(),))
            if not kept.keys:
                self.eviction_order.remove(kept)

    def _drop(self, keys: Sequence[Hashable]) -> None:
        keepers = self._keepers
        for key in keys:
            if others := keepers.pop(key) - 1:
                keepers[key] = others
            else:
                self.idle_tokens -= self._idle.pop(key, 0)

    def _pin(self, kept: Kept) -> None:
        self._pinned.add(kept)
        pins = self._pins
        for key in kept.keys:
            pins[key] = count = pins.get(key, 0) + 1
            if count == 1:
                self._pinned_tokens += self._idle.get(key, 0)

    def _unpin(self, kept: Kept) -> None:
        if kept in self._pinned:
            self._pinned.remove(kept)
            pins = self._pins
            for key in kept.keys:
                if others := pins.pop(key) - 1:
                    pins[key] = others
                else:
                    self._pinned_tokens -= self._idle.get(key, 0)

"""One LLM call inside the GPU model."""

from collections.abc import Sequence

from agentsched.core.kv_history import KvHistory
from agentsched.scenario.demand import LlmDemand


class Prefilled(LlmDemand):
    """A call that comes with the KV cache of its prompt, all but the last token."""

    __slots__ = ()


class Generation:
    """A call, and what became of it. `owner` is the caller's own; the model does not look at it.
    `kv_history` is that of its request, if it belongs to one.

    The results are `began_s`, `first_token_s` and `end_s`, each None until it has happened,
    `cached_tokens` (of the prompt, when it was first admitted), `preemptions` and `replica`.
    The remaining attributes are the replica's working state.
    """

    __slots__ = (
        "aborted",
        "began_s",
        "blocks",
        "cached_tokens",
        "demand",
        "end_s",
        "first_token_s",
        "input_tokens",
        "known_tokens",
        "kv_history",
        "last_step",
        "output_tokens",
        "owner",
        "preemptions",
        "prefilled",
        "produced",
        "replica",
        "ticket",
    )

    def __init__(self, demand: LlmDemand, owner: object = None, kv_history: KvHistory | None = None) -> None:
        self.demand = demand
        self.owner = owner
        self.kv_history = kv_history
        self.known_tokens = 0
        """The leading tokens that its request has sent before."""
        self.began_s: float | None = None
        self.first_token_s: float | None = None
        self.end_s: float | None = None
        self.cached_tokens = 0
        self.preemptions = 0
        self.replica = -1

        # An engine reads at least one token and writes at least one.
        self.input_tokens = demand.input_tokens or 1
        self.output_tokens = demand.output_tokens or 1
        self.blocks: Sequence[int] = ()
        """The blocks that can be shared: those that the prompt fills."""
        self.prefilled = type(demand) is Prefilled
        """Whether it brings a cache that the replica has yet to take."""
        self.aborted = False
        self.produced = 0
        """Output so far. While it decodes this is not kept up: `last_step` tells instead."""
        self.last_step = 0
        self.ticket = 0
        """Which entry of the replica's heap stands for it while it decodes, and otherwise 0."""

    @property
    def program(self) -> int | None:
        return None if self.kv_history is None else self.kv_history.id

    @property
    def recomputed_tokens(self) -> int:
        return max(0, self.known_tokens - self.cached_tokens)

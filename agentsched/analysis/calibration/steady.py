"""Closed-form step times of a replica under steady load. The fit uses them; the simulator checks it."""

import math
from typing import NamedTuple

from agentsched.gpu.profile import GpuProfile


class SteadyLoad(NamedTuple):
    """The mean step that a request sees while it decodes. Prompts arrive at `prompts` a step."""

    seqs: float
    context: float
    prompts: float
    input_tokens: float


def tpot_s(profile: GpuProfile, load: SteadyLoad) -> float:
    if not load.prompts:
        return profile.step.step_s(load.seqs, load.context)
    prefilling = min(1.0, load.prompts * _chunks(profile, load, load.input_tokens))
    tokens = load.prompts * load.input_tokens / prefilling
    mixed_s = profile.step.step_s(load.seqs, load.context, tokens, tokens * load.input_tokens / 2)
    return prefilling * mixed_s + (1 - prefilling) * profile.step.step_s(load.seqs, load.context)


def ttft_s(profile: GpuProfile, load: SteadyLoad, input_tokens: float) -> float:
    """The time to the first token of a prompt with no other prompt ahead of it."""
    others = max(0.0, load.seqs - 1)
    context = load.context * others / load.seqs
    chunks = _chunks(profile, load, input_tokens)
    tokens = input_tokens / chunks
    prefill_s = chunks * profile.step.step_s(others, context, tokens, tokens * input_tokens / 2)
    return profile.first_token_extra_s + prefill_s


def _chunks(profile: GpuProfile, load: SteadyLoad, input_tokens: float) -> int:
    return max(1, math.ceil(input_tokens / max(1.0, profile.max_batch_tokens - load.seqs)))

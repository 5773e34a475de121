"""The prompt: as much of the best passages as fits, then the question."""

from collections.abc import Iterable

from .passages import estimate_tokens, truncate

PROMPT_TOKENS = 256
_CHAT_TEMPLATE_TOKENS = 30  # SmolLM2's role markers and default system message
_MIN_CONTEXT_TOKENS = 64
_MIN_EXCERPT_TOKENS = 8
_INSTRUCTION = "Answer the question in one sentence, using these excerpts."


def build_prompt(question: str, passages: Iterable[str]) -> str:
    """About `PROMPT_TOKENS` long in a chat template. The question is never cut, however long."""
    ending = f"Question: {question}"
    fixed = _CHAT_TEMPLATE_TOKENS + estimate_tokens(_INSTRUCTION) + estimate_tokens(ending)
    left = max(PROMPT_TOKENS - fixed, _MIN_CONTEXT_TOKENS)
    excerpts = []
    for passage in dict.fromkeys(passages):
        if left < _MIN_EXCERPT_TOKENS:
            break
        excerpts.append(truncate(passage, left).strip())
        left -= estimate_tokens(excerpts[-1]) + 2  # the blank line after it
    return "\n\n".join([_INSTRUCTION, *excerpts, ending])

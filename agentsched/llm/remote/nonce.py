"""A number put before each prompt, so that a run gets no prefix-cache hits from another run's prompts."""

import dataclasses
import secrets
from collections.abc import Mapping

from agentsched.llm.messages import Prompt

NOTE = (
    "So that no policy or pass gains from the server's prefix cache as another left it, each began its "
    "prompts with a random number of its own. That adds about 12 tokens, and can change the answers."
)


def new_nonce() -> str:
    """Always nine digits, so that every run's prompts are equally long."""
    return f"[{secrets.randbelow(10**9):09d}]\n"


def with_nonce(prompt: Prompt, nonce: str) -> Prompt:
    """A chat template may put either the first message or the tools first, so both get it."""
    first, *messages = prompt.messages
    content = first.get("content") or ""
    if isinstance(content, str):
        first = {**first, "content": nonce + content}
    elif isinstance(content, list | tuple):
        first = {**first, "content": [{"type": "text", "text": nonce}, *content]}
    tools = list(prompt.tools)
    if tools and isinstance(tools[0], Mapping) and isinstance(function := tools[0].get("function"), Mapping):
        description = f"{nonce}{function.get('description') or ''}"
        tools[0] = {**tools[0], "function": {**function, "description": description}}
    return dataclasses.replace(prompt, messages=[first, *messages], tools=tools)

"""What stays in a KV cache between a program's turns. A program is a request. Nothing here reads a clock.

    observers          follow the scheduler's events, and give advice on each program
    ttl                for how long to pin a cache (Continuum)
    reuse_prediction   how likely a cache is to be used soon (PBKV)
    eviction           takes that advice inside a cache: what is pinned, evicted first, and served first

What a request remembers of its own LLM calls is in `core.kv_history`. The embedded engine and the GPU model
differ only in how they store the tokens.
"""

from typing import Literal

from agentsched.core.errors import InputError, unknown

KvRule = Literal["lru", "ttl", "workflow"]

KV_RULES: tuple[KvRule, ...] = ("lru", "ttl", "workflow")


def check_rule(rule: KvRule, prefix_cache: bool) -> None:
    if rule not in KV_RULES:
        raise unknown("kv", str(rule), KV_RULES)
    if rule != "lru" and not prefix_cache:
        raise InputError(f"kv {rule} chooses what the prefix cache keeps, and the prefix cache is off")

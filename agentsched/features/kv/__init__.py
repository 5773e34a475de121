"""What stays in a KV cache between a program's turns. A program is a request. Nothing here reads a clock.

kv_history    what a request remembers of its own LLM calls: their prompts, and their replica
keeper   watches the scheduler, and gives advice on each program
  pins     for how long to pin a cache (Continuum)
  reuse    how likely a cache is to be used soon (PBKV)
eviction_order    takes that advice inside a cache: what is pinned, what goes first, and who is served first

The embedded engine and the GPU model differ only in how they store the tokens.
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

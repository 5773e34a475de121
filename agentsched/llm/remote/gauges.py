"""A server's load, from the text of its /metrics."""

import math
import re
from dataclasses import dataclass

_WAITING = ("vllm:num_requests_waiting", "llamacpp:requests_deferred", "sglang:num_queue_reqs")
_KV_USAGE = ("vllm:kv_cache_usage_perc", "sglang:token_usage")


@dataclass(frozen=True)
class ServerLoad:
    """`kv_usage` runs from 0 to 1. A figure that the server does not give is None."""

    waiting: float | None = None
    kv_usage: float | None = None

    def peak(self, other: "ServerLoad") -> "ServerLoad":
        return ServerLoad(_larger(self.waiting, other.waiting), _larger(self.kv_usage, other.kv_usage))

    def describe(self) -> str:
        parts = [] if self.waiting is None else [f"{self.waiting:g} calls waiting"]
        parts += [] if self.kv_usage is None else [f"{self.kv_usage:.0%} of its KV cache in use"]
        return " and ".join(parts)


def read_load(metrics: str) -> ServerLoad | None:
    """A server with several engines has a sample for each: queues add up, and the fullest cache counts."""
    waiting, kv_usage = _samples(metrics, _WAITING), _samples(metrics, _KV_USAGE)
    if not waiting and not kv_usage:
        return None
    return ServerLoad(sum(waiting) if waiting else None, max(kv_usage, default=None))


def _samples(metrics: str, names: tuple[str, ...]) -> list[float]:
    # A full parser would spend the driver's time on hundreds of lines of histograms.
    name = "|".join(names).replace(":", "[:_]")
    found = re.findall(rf"\n(?:{name})(?:\{{.*\}})? +(\d+\.?\d*(?:[eE][-+]?\d+)?)", f"\n{metrics}")
    return [value for value in map(float, found) if math.isfinite(value)]


def _larger(a: float | None, b: float | None) -> float | None:
    return b if a is None else a if b is None else max(a, b)

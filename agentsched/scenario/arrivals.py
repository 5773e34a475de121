"""When requests arrive, and of which class. The same seed gives every policy the same requests."""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate


@dataclass(frozen=True)
class Load:
    """Poisson arrivals at `rate` a second, a closed loop of `concurrency` clients, or else one batch."""

    rate: float | None = None
    concurrency: int | None = None
    seed: int = 0

    @property
    def batch(self) -> bool:
        return self.rate is None and self.concurrency is None

    def times_s(self, requests: int) -> list[float]:
        """The arrivals that are known in advance. In a closed loop each departure brings the next."""
        if self.rate is None:
            return [0.0] * min(requests, self.concurrency or requests)
        rng = random.Random(f"arrivals {self.seed}")
        gaps_s = (rng.expovariate(self.rate) if index else 0.0 for index in range(requests))
        return list(accumulate(gaps_s))


def mix(shares: Sequence[float], requests: int, seed: int) -> list[int]:
    """The class of each request in a seeded order, with counts as near to the shares as can be."""
    quotas = [requests * share / sum(shares) for share in shares]
    counts = [math.floor(quota) for quota in quotas]
    by_remainder = sorted(range(len(shares)), key=lambda index: counts[index] - quotas[index])
    for index in by_remainder[: requests - sum(counts)]:
        counts[index] += 1
    classes = [index for index, count in enumerate(counts) for _ in range(count)]
    random.Random(f"mix {seed}").shuffle(classes)
    return classes

"""Estimate a P90 from several runs, with confidence bounds."""

import functools
import math
from bisect import bisect_right
from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

from agentsched.metrics.summary import nearest_rank
from agentsched.planning.question import ALL
from agentsched.planning.trial import BLOCKS, TrialResult

CONFIDENCE = 0.95
"""The one-sided confidence level of each bound."""


class Estimate(NamedTuple):
    p90_s: float
    low_s: float
    high_s: float


def groups(outcomes: Sequence[TrialResult], name: str, by_block: bool) -> list[list[float]]:
    """The latencies of a class in each run, or in each block of each run, in order of size."""
    found: list[list[float]] = []
    for outcome in outcomes:
        classes = [blocks for each, blocks in outcome.latencies_s.items() if name in (ALL, each)]
        parts = [list(chain.from_iterable(blocks[index] for blocks in classes)) for index in range(BLOCKS)]
        found += map(sorted, parts if by_block else [list(chain.from_iterable(parts))])
    return found


def estimate(samples: Sequence[Sequence[float]]) -> Estimate | None:
    """The P90 of sorted samples taken together. A single one is taken as exact.

    Neighbouring requests share a queue, so only whole samples count as independent. The bounds are
    Woodruff's: Student's interval for the share of requests within the P90, read back as latencies.
    """
    pooled = sorted(chain.from_iterable(samples))
    if not pooled:
        return None
    p90_s, count = nearest_rank(pooled, 90), len(samples)
    if count == 1:
        return Estimate(p90_s, p90_s, p90_s)
    within = [bisect_right(sample, p90_s) for sample in samples]
    share = sum(within) / len(pooled)
    squares = sum((some - share * len(sample)) ** 2 for some, sample in zip(within, samples, strict=True))
    places = round(_student(count - 1) * math.sqrt(squares * count / (count - 1)))
    rank = -(-len(pooled) * 9 // 10) - 1
    return Estimate(p90_s, pooled[max(0, rank - places)], pooled[min(len(pooled) - 1, rank + places)])


@functools.cache
def _student(freedom: int) -> float:
    from scipy.special import stdtrit

    return float(stdtrit(freedom, CONFIDENCE))

"""Whether an open loop brought more than the machine can do. Its latencies then grow with its length."""

import math
from collections.abc import Sequence
from statistics import fmean

_FEWEST = 40


def sign_of_overload(backlog: Sequence[int], cpu_load: float) -> str | None:
    """The sign of overload, if there is one.

    `backlog` is the number of requests that each arrival found, and `cpu_load` the CPU work that was
    offered over what the cores could do while requests arrived.
    """
    if len(backlog) < _FEWEST:
        return None
    if cpu_load > 1:
        return f"the tools need {cpu_load:.0%} of the cores"
    first, second, third, last = _quarters(backlog)
    # In overload the backlog grows in a line from zero, so the last quarter's is 7/3 of the second's.
    # Near full load it wanders by about the root of the arrivals between the two, which is no proof.
    if (
        first < second < third < last
        and last > 1.5 * second
        and last - second > 1.5 * math.sqrt(len(backlog) / 2)
    ):
        return f"the requests in the system kept rising, to about {last:,.0f}"
    return None


def in_doubt(backlog: Sequence[int]) -> bool:
    """Whether a run with no sign of overload might show one if it went on."""
    if len(backlog) < _FEWEST:
        return len(backlog) > 3 and backlog[-1] > len(backlog) / 2
    _, second, _, last = _quarters(backlog)
    return last - second > 0.5 * math.sqrt(len(backlog) / 2)


def _quarters(backlog: Sequence[int]) -> list[float]:
    size = len(backlog) // 4
    return [fmean(backlog[start * size : (start + 1) * size]) for start in range(4)]

"""What a real run has to work with."""

import time
from collections.abc import Sequence
from dataclasses import dataclass

from agentsched.features.prefill.runtime.prefill_hook import Prefills
from agentsched.llm.backend import Backend
from agentsched.runtime.nodes.membership import Membership
from agentsched.runtime.ray.actors import Surroundings
from agentsched.runtime.sites import Site


class RunClock:
    """Seconds since the run began."""

    def __init__(self) -> None:
        self.restart()

    def restart(self) -> None:
        self.origin_s = time.monotonic()

    def now_s(self) -> float:
        return time.monotonic() - self.origin_s


@dataclass(frozen=True)
class Machine:
    """One machine, or with `cluster` several. `sites` then changes as nodes come and go."""

    sites: Sequence[Site]
    backend: Backend
    surroundings: Surroundings
    max_workers: int | None = None
    prefills: Prefills | None = None
    cluster: Membership | None = None

    @property
    def cores(self) -> int:
        return max(1, sum(site.cores for site in self.sites))

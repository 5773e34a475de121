"""The paper's baseline: admit up to a GPU-sized cap, and start every call at once."""

from dataclasses import dataclass
from typing import ClassVar

from agentsched.core.declarations import check_fields
from agentsched.core.lines import AtOnce, Capped
from agentsched.core.policy import N_MAX, Rules, Setting
from agentsched.policies.common_caps import NMax


@dataclass(frozen=True, kw_only=True)
class Fcfs:
    """First come, first served, with at most `n_max` requests in service."""

    name: ClassVar[str] = "fcfs"
    n_max: NMax = None

    def __post_init__(self) -> None:
        check_fields(self)

    def build(self, setting: Setting) -> Rules:
        n_max = self.n_max or N_MAX
        return Rules(Capped(n_max), AtOnce(), requests=n_max, limits={"n_max": n_max})

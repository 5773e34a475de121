"""Plain micro-batching: B_cap requests at a time, each batch after the last has ended."""

from dataclasses import dataclass
from typing import ClassVar

from agentsched.core.declarations import check_fields
from agentsched.core.lines import AtOnce
from agentsched.core.policy import Rules, Setting, default_b_cap
from agentsched.policies.batch_admission import Batches
from agentsched.policies.common_caps import BCap


@dataclass(frozen=True, kw_only=True)
class Microbatch:
    """Batches of `b_cap` requests (by default twice the cores) that never overlap."""

    name: ClassVar[str] = "microbatch"
    b_cap: BCap = None

    def __post_init__(self) -> None:
        check_fields(self)

    def build(self, setting: Setting) -> Rules:
        b_cap = self.b_cap or setting.b_cap
        cap_for = None if self.b_cap else default_b_cap
        return Rules(Batches(b_cap, "end", cap_for), AtOnce(), requests=b_cap, limits={"b_cap": b_cap})

"""COMB (Raj et al., arXiv 2511.00739): a micro-batch's CPU stage overlaps the previous one's GPU stage."""

from dataclasses import dataclass
from typing import Annotated, ClassVar, Literal

from agentsched.core.declarations import Number, Option, check_fields
from agentsched.core.errors import unknown
from agentsched.core.lines import AtOnce, Capped
from agentsched.core.policy import Rules, Setting, default_b_cap
from agentsched.policies.batch_admission import Batches
from agentsched.policies.common_caps import BCap


@dataclass(frozen=True, kw_only=True)
class Comb:
    """Overlapped micro-batches of `b_cap` requests (by default twice the cores).

    In "batch" mode, batches begin `overlap_s` apart, or by default when the last one has left its CPU
    stage. In "open" mode `b_cap` is the paper's N_cap, a cap on requests in service. The default is
    "batch" when all requests arrive at time 0, and "open" otherwise.
    """

    name: ClassVar[str] = "comb"
    b_cap: BCap = None
    overlap_s: Annotated[
        float | None, Number(), Option("time between batches", unset="until the last has left its CPU stage")
    ] = None
    mode: Literal["batch", "open"] | None = None

    def __post_init__(self) -> None:
        check_fields(self)
        if self.mode not in (None, "batch", "open"):
            raise unknown("COMB mode", str(self.mode), ("batch", "open"))

    def build(self, setting: Setting) -> Rules:
        b_cap = self.b_cap or setting.b_cap
        cap_for = None if self.b_cap else default_b_cap
        if self.mode == "open" or (self.mode is None and not setting.batch):
            notes = (
                [] if self.overlap_s is None else ["The overlap has no effect: here comb forms no batches."]
            )
            return Rules(
                Capped(b_cap, cap_for),
                AtOnce(),
                requests=b_cap,
                limits={"b_cap": b_cap, "mode": "open"},
                notes=notes,
            )
        batches = Batches(b_cap, "cpu-stage" if self.overlap_s is None else self.overlap_s, cap_for)
        limits = {"b_cap": b_cap, "mode": "batch", "overlap_s": self.overlap_s}
        return Rules(batches, AtOnce(), requests=2 * b_cap, limits=limits)

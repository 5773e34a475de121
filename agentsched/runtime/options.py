"""The settings of real execution that do not depend on the policy, checked before anything starts."""

from dataclasses import dataclass
from typing import Literal, TypedDict

from agentsched.core.errors import InputError, check_count, unknown
from agentsched.host.cores import usable_cores


class OptionNames(TypedDict, total=False):
    """The keywords that `run` and `Runtime` pass on to `Options`."""

    llm: str | None
    model: str | None
    cores: int | None
    reserve_cores: int
    max_workers: int | None
    attention: Literal["agentsched", "sdpa"]
    kv_tokens: int | None
    max_seqs: int | None


@dataclass(frozen=True, kw_only=True)
class Options:
    """With `llm` and `model` both None, the embedded engine is loaded only if an agent needs it."""

    llm: str | None = None
    model: str | None = None
    cores: int | None = None
    reserve_cores: int = 0
    max_workers: int | None = None
    attention: Literal["agentsched", "sdpa"] = "agentsched"
    kv_tokens: int | None = None
    max_seqs: int | None = None

    def __post_init__(self) -> None:
        for option in ("cores", "max_workers", "kv_tokens", "max_seqs"):
            check_count(option, getattr(self, option))
        check_count("reserve_cores", self.reserve_cores, minimum=0)
        if self.llm not in (None, "local"):
            raise unknown("llm", str(self.llm), ["local"])
        if self.attention not in ("agentsched", "sdpa"):
            raise unknown("attention", str(self.attention), ["agentsched", "sdpa"])
        if self.cores is not None and self.cores > usable_cores():
            raise InputError(f"cores is {self.cores}, but this process can use only {usable_cores()}")
        if self.budget < 1:
            raise InputError(f"reserve_cores is {self.reserve_cores}, which leaves no core for the tools")

    @property
    def budget(self) -> int:
        """The cores that the scheduler shares out."""
        return (self.cores or usable_cores()) - self.reserve_cores

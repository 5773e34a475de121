"""The settings of real execution that do not depend on the policy, checked before anything starts."""

from dataclasses import dataclass
from typing import Literal, TypedDict

from agentsched.core.errors import InputError, check_count, unknown
from agentsched.gpu.server import Server
from agentsched.host.cores import usable_cores


class OptionNames(TypedDict, total=False):
    """The keywords that `run` and `Runtime` pass on to `Options`."""

    llm: str | None
    model: str | None
    gpu: str | None
    gpus: int | None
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
    gpu: str | None = None
    gpus: int | None = None
    cores: int | None = None
    reserve_cores: int = 0
    max_workers: int | None = None
    attention: Literal["agentsched", "sdpa"] = "agentsched"
    kv_tokens: int | None = None
    max_seqs: int | None = None

    def __post_init__(self) -> None:
        for option in ("cores", "max_workers", "kv_tokens", "max_seqs", "gpus"):
            check_count(option, getattr(self, option))
        check_count("reserve_cores", self.reserve_cores, minimum=0)
        if self.backend == "emulated":
            self.server()
        elif self.llm not in (None, "local"):
            raise unknown("llm", str(self.llm), ["local", "emulated"])
        elif self.gpu is not None or self.gpus is not None:
            raise InputError("gpu and gpus describe a modelled GPU: add --llm emulated")
        if self.attention not in ("agentsched", "sdpa"):
            raise unknown("attention", str(self.attention), ["agentsched", "sdpa"])
        if self.cores is not None and self.cores > usable_cores():
            raise InputError(f"cores is {self.cores}, but this process can use only {usable_cores()}")
        if self.budget < 1:
            raise InputError(f"reserve_cores is {self.reserve_cores}, which leaves no core for the tools")

    @property
    def backend(self) -> str:
        return str(self.llm or "local").partition(":")[0]

    @property
    def profile(self) -> str | None:
        """The emulated GPU, as the user named it."""
        return (self.backend == "emulated" and str(self.llm).partition(":")[2]) or self.gpu

    def server(self) -> Server:
        if self.gpu not in (None, self.profile):
            raise InputError(f"llm names the profile {self.profile}, and gpu names {self.gpu}: give one")
        return Server.of(self.profile, self.gpus, max_seqs=self.max_seqs, kv_tokens=self.kv_tokens)

    @property
    def budget(self) -> int:
        """The cores that the scheduler shares out."""
        return (self.cores or usable_cores()) - self.reserve_cores

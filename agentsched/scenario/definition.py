"""What a simulation is of: a machine, a load, and where its requests come from."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from agentsched.core.work import Kind
from agentsched.features.kv import KvRule
from agentsched.features.power.governors import Governor
from agentsched.features.power.power_model import PowerModel
from agentsched.features.prefill.routing import Mode
from agentsched.scenario.arrivals import Load
from agentsched.scenario.demand import Program


class NodeSpec(NamedTuple):
    """One stay of a machine in a cluster. With 0 `cores` it has the system's."""

    name: str
    cores: int = 0
    speed: float = 1.0
    joined_s: float = 0.0
    left_s: float | None = None

    @staticmethod
    def name_for(number: int) -> str:
        return f"node-{number}"

    @property
    def lasts(self) -> bool:
        return not self.joined_s and self.left_s is None

    def is_there(self, at_s: float) -> bool:
        return self.joined_s <= at_s and (self.left_s is None or at_s < self.left_s)


@dataclass(frozen=True, kw_only=True)
class System:
    """The modelled machine. docs/simulator.md explains each field. None leaves it to the GPU profile.

    With `nodes`, the fields of the CPU describe each of them.
    """

    cores: int
    nodes: int | tuple[NodeSpec, ...] | None = None
    cpu_speed: float = 1.0
    smt: float | None = None
    contention: float = 0.0
    memory_bandwidth: float = 1.0
    background_cores: float = 0.0
    idle_worker_cores: float = 0.0

    gpu: str | None = None
    gpus: int | None = None
    gpu_speed: float = 1.0
    remote_llm: bool = False
    max_seqs: int | None = None
    max_batch_tokens: int | None = None
    kv_tokens: int | None = None
    prefix_cache: bool | None = None
    kv: KvRule = "lru"
    kv_core_wait: bool = True

    prefill: Mode = "gpu"
    prefill_cap: int | None = None
    prefill_threads: int | None = None
    prefill_gflops: float | None = None
    transfer_gbs: float | None = None

    @property
    def members(self) -> list[NodeSpec]:
        """The nodes, each with its cores. One machine has none."""
        if self.nodes is None or self.nodes == 1:
            return []
        if isinstance(self.nodes, int):
            return [NodeSpec(NodeSpec.name_for(number + 1), self.cores) for number in range(self.nodes)]
        return [node._replace(cores=node.cores or self.cores) for node in self.nodes]

    @property
    def total_cores(self) -> int:
        """At the start."""
        return sum(node.cores for node in self.members if node.is_there(0.0)) or self.cores


class RequestClass(Protocol):
    """A supply of requests that share a name."""

    @property
    def name(self) -> str: ...

    @property
    def kind(self) -> Kind: ...

    @property
    def kind_declared(self) -> bool:
        """If not, `kind` is a first guess, and the kind is learned as in a real run."""

    @property
    def deadline_s(self) -> float | None:
        """How long after its arrival a request is rejected if it still waits, or else cancelled."""

    @property
    def share(self) -> float: ...

    @property
    def uses_llm(self) -> bool: ...

    def programs(self, seed: int) -> Iterator[Program]:
        """An endless supply, the same for the same seed."""


@dataclass(frozen=True)
class Phase:
    """A stretch of Poisson arrivals. `shares` has one weight for each class, or is None for their own."""

    duration_s: float
    rate: float
    shares: Sequence[float] | None = None


@dataclass(frozen=True, kw_only=True)
class Scenario:
    """Arrivals come from `arrivals_s`, else from `phases`, else from `load`.

    The class of each request comes from `order`, else from its phase, else from `mixes`, which take turns
    every `mix_every` requests, else from the classes' own shares. `order` repeats if it is too short.
    A call that is lost with its node runs again if its tool is among the `idempotent`, or those are None.
    """

    source: str
    system: System
    classes: Sequence[RequestClass]
    requests: int
    load: Load = field(default_factory=Load)
    arrivals_s: Sequence[float] | None = None
    order: Sequence[int] | None = None
    phases: Sequence[Phase] = ()
    mixes: Sequence[Sequence[float]] = ()
    mix_every: int = 32
    warmup_s: float = 0.0
    warmup_requests: int = 0
    policies: Sequence[str] = ()
    caps: Mapping[str, float] = field(default_factory=dict)
    power: PowerModel = field(default_factory=PowerModel)
    dvfs: str | Governor = "off"
    dvfs_target_s: float | None = None
    idempotent: Collection[str] | None = None
    notes: Sequence[str] = ()

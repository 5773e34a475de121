"""The options of `plan`."""

from typing import Annotated, Self

from pydantic import model_validator

from agentsched.config.option_group import OptionGroup
from agentsched.config.policy_options import PolicyOptions
from agentsched.config.shared_options import LLM_CALLS, MAX_CORES, MAX_GPUS, ClusterOptions
from agentsched.config.sim_options import SourceOptions
from agentsched.core.declarations import Number, Option, Whole
from agentsched.core.errors import InputError

SOUGHT_CORES = 4096
SOUGHT_GPUS = 64
CORES_A_GPU = 50.0
"""What a GPU is assumed to cost in cores, as at $2 and $0.04 an hour."""
_PRICES = (1e-9, 1e12)


class SearchOptions(OptionGroup):
    """Search.

    Cores, GPUs and caps that are given are fixed, and the rest is sought. With cores and neither a rate nor
    a concurrency, the highest rate is sought.
    """

    max_cores: Annotated[
        int | None, Whole(most=MAX_CORES), Option("the most cores to try", unset=f"{SOUGHT_CORES} in all")
    ] = None
    max_gpus: Annotated[
        int | None, Whole(most=MAX_GPUS), Option("the most GPUs to try", unset=str(SOUGHT_GPUS)), LLM_CALLS
    ] = None
    core_price: Annotated[
        float | None,
        Number(above=0),
        Option("price of a core, in any unit", unset=f"that of a GPU / {CORES_A_GPU:g}"),
    ] = None
    gpu_price: Annotated[
        float | None,
        Number(above=0),
        Option("price of a GPU, in the same unit", unset=f"{CORES_A_GPU:g} cores"),
    ] = None
    jobs: Annotated[int | None, Whole(), Option("simulations at once", unset="one for each core")] = None


class PlanOptions(SearchOptions, PolicyOptions, SourceOptions, ClusterOptions):
    """What `plan` takes, apart from the targets and the policies."""

    @model_validator(mode="after")
    def _check_search(self) -> Self:
        for name, price in {"core_price": self.core_price, "gpu_price": self.gpu_price}.items():
            if price is not None and not _PRICES[0] <= price <= _PRICES[1]:
                raise InputError(f"{name} must be from {_PRICES[0]:g} to {_PRICES[1]:g}: choose another unit")
        for name in ("cores", "gpus"):
            if {name, f"max_{name}"} <= self.model_fields_set:
                raise InputError(f"give {name} or max_{name}, not both")
        return self

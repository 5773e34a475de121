"""The options that several policies have."""

from typing import Annotated

from agentsched.core.declarations import Option, Whole
from agentsched.core.policy import N_MAX

BCap = Annotated[int | None, Whole(), Option("size of a micro-batch, the paper's B_cap", unset="2 x cores")]
NMax = Annotated[int | None, Whole(), Option("cap on requests in service", unset=str(N_MAX))]

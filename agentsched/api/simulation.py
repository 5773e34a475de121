"""`simulate`: the same policies on a modelled machine."""

import dataclasses
import os
from collections.abc import Mapping
from typing import Any

from agentsched.api.result import Result
from agentsched.config.option_group import warn
from agentsched.config.policy_options import policy_notes
from agentsched.config.sim_options import SimulateOptions
from agentsched.core.policy import Policy
from agentsched.formats.results import ResultFolder


def simulate(
    source: str | os.PathLike[str] | Mapping[str, Any] | Result,
    *,
    policy: Policy | str | None = None,
    out: str | os.PathLike[str] | None = None,
    **options: Any,
) -> Result:
    """Simulate a scenario (a file, a preset's name or a dict), a trace, a run folder or a `Result`.

    The `options`, such as `requests`, `rate`, `cores` or `gpus`, replace the source's own settings.
    docs/options.md lists them.
    """
    from agentsched.sim import runs, sources

    settings = SimulateOptions.of(options)
    scenario = sources.scenario_for(source, settings)
    chosen = sources.policy_for(scenario, policy)
    warn(unused := sources.unused_notes(scenario, SimulateOptions) + policy_notes([chosen], scenario.given))
    scenario = dataclasses.replace(scenario, notes=[*scenario.notes, *unused])
    if out is None:
        return Result._of(runs.simulate(scenario, chosen, settings.seeds))
    with ResultFolder(out) as folder:
        result = runs.simulate(scenario, chosen, settings.seeds, [folder.log(chosen.name)])
        folder.add(result.summary, result.environment)
    return Result._of(result)

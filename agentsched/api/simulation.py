"""`simulate`: the same policies on a modelled machine."""

import os
from collections.abc import Mapping
from typing import Any

from agentsched.api.result import Result
from agentsched.core.errors import check_count
from agentsched.core.policy import Policy
from agentsched.formats.results import ResultFolder


def simulate(
    source: str | os.PathLike[str] | Mapping[str, Any] | Result,
    *,
    policy: Policy | str | None = None,
    seeds: int = 1,
    max_gap_s: float | None = None,
    cpu_share: float | None = None,
    out: str | os.PathLike[str] | None = None,
    **settings: Any,
) -> Result:
    """Simulate a scenario (a file, a preset's name or a dict), a trace, a run folder or a `Result`.

    `settings` replace the source's own: `requests`, `rate`, `concurrency`, `seed`, `warmup_s`, `dvfs`,
    `dvfs_target_s`, `power`, `trim_share`, `trim_every`, `trim_cost`, and any key of a scenario's [system]
    table, such as `cores`, `nodes` or `gpus`. `seeds` above 1 adds confidence intervals.
    """
    from agentsched.sim import runs, sources

    check_count("seeds", seeds)
    scenario = sources.adjust(
        sources.read_source(source, max_gap_s=max_gap_s, cpu_share=cpu_share), **settings
    )
    chosen = sources.policy_for(scenario, policy)
    if out is None:
        return Result._of(runs.simulate(scenario, chosen, seeds))
    with ResultFolder(out) as folder:
        result = runs.simulate(scenario, chosen, seeds, [folder.log(chosen.name)])
        folder.add(result.summary, result.environment)
    return Result._of(result)

"""The capacity planner: the cheapest system that meets a latency target, or the highest rate that one can.

question   what is asked, checked
traffic    what a request needs, and how long a run must be to show its load
search     which systems to try
  choices    the policies and caps to try on one
  judge      whether one meets the target: on as many seeds as that takes, then on fresh ones
  trial      one simulation, run by the `workers`; `estimate` turns several into a P90
answer     the report, shown by `plan_text` and `chart`
"""

import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from agentsched.config.option_group import warn
from agentsched.config.plan_options import PlanOptions
from agentsched.core.policy import Policy
from agentsched.metrics.run_data import RunData
from agentsched.planning.plan_result import Plan

if TYPE_CHECKING:
    from agentsched.planning.question import Question


def plan(
    source: str | os.PathLike[str] | Mapping[str, Any] | RunData,
    *,
    p90: float | Mapping[str, float],
    policy: Policy | str | Sequence[Policy | str] | None = None,
    progress: bool = False,
    **options: Any,
) -> Plan:
    """Find the cheapest cores, GPUs, policy and caps at which the P90 latency is at most `p90` seconds.

    `source` is what `simulate` takes. `p90` may map classes to targets, with "*" for all requests together.
    `policy`, `gpus` and caps such as `b_cap` fix those choices; a policy object is taken as it is. With
    `cores` and neither `rate` nor `concurrency`, it finds the highest rate for that hardware instead.
    docs/options.md lists the `options`. With `nodes`, a count of cores is that of each node.
    Simulations run in `jobs` processes, or on the Ray cluster at `address`, or on the one that this process
    already uses. The answer is the same wherever they run.
    """
    from agentsched.planning import question

    settings = PlanOptions.of(options)
    asked = question.ask(source, p90, policy, settings)
    warn(asked.unused)
    return find_plan(asked, settings, progress)


def find_plan(asked: "Question", options: PlanOptions, progress: bool) -> Plan:
    from agentsched.planning import answer, workers

    with workers.runner(asked, options.jobs, options.address, progress) as run:
        return Plan(answer.answer(asked, run))

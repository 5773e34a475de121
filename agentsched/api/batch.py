"""`run`: a list of inputs through one agent, under one policy."""

import os
from collections.abc import Iterable, Sequence
from typing import Any

from agentsched import policies
from agentsched.api.discovery import discover
from agentsched.api.result import Result
from agentsched.config.option_group import warn
from agentsched.config.options import Options
from agentsched.config.shared_options import LoadOptions
from agentsched.core.errors import InputError
from agentsched.core.policy import Policy
from agentsched.core.work import Kind
from agentsched.formats.interrupted import open_folder
from agentsched.formats.results import ResultFolder
from agentsched.runtime import resuming
from agentsched.runtime.interruption import Terminated, wait_for
from agentsched.runtime.launch import open_session
from agentsched.runtime.orders import Agent, Order, RunPlan
from agentsched.runtime.preflight import checked_options
from agentsched.runtime.tools import Tool
from agentsched.scenario.arrivals import Load


def run(
    agent: Agent,
    inputs: Iterable[Any],
    *,
    policy: Policy | str = policies.DEFAULT,
    rate: float | None = None,
    concurrency: int | None = None,
    seed: int = 0,
    kind: Kind | None = None,
    tools: Sequence[Tool[..., Any]] = (),
    out: str | os.PathLike[str] | None = None,
    store_text: bool = True,
    resume: bool = False,
    **options: Any,
) -> Result:
    """Run `agent` once for each input, and return when all have ended. One that fails does not stop the rest.

    The inputs arrive as one batch, at a Poisson `rate` a second, or from `concurrency` clients in a
    closed loop. `tools` names those to warm up that reading the agent's code would not find. `out` is a
    folder for the result files, which hold no input or output if `store_text` is false. With `resume`,
    only the requests that an interrupted run in `out` has left are run. docs/options.md lists the `options`.
    """
    if isinstance(inputs, str | bytes) or not isinstance(inputs, Iterable):
        raise InputError("inputs must be a list with one input for each request")
    if resume and out is None:
        raise InputError("resume needs out, the folder of the run that was interrupted")
    needs = discover(agent)
    chosen, settings = policies.resolve(policy), checked_options(Options, options)
    load = LoadOptions.of({"rate": rate, "concurrency": concurrency, "seed": seed})
    warn(settings.notes([chosen]))
    orders = [Order(agent, input, needs.name, needs.kind(kind), kind is not None) for input in inputs]
    plan = RunPlan(
        orders, Load(load.rate, load.concurrency, load.seed), [*tools, *needs.tools], needs.uses_llm
    )

    async def main(folder: ResultFolder | None) -> Result:
        async with open_session(settings) as session:
            if folder is None:
                return Result._of(await session.run(chosen, plan))
            return Result._of(await resuming.run_into(folder, session, chosen, plan))

    try:
        if out is None:
            return wait_for(main(None))
        with open_folder(out, store_text, resume) as folder:
            folder.begin(resuming.job(plan, settings, store_text))
            result = wait_for(main(folder))
            folder.add(result.summary, result.environment)
        return result
    except Terminated as signal:
        signal.take_effect()
        raise

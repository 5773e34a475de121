"""Many real runs of one workload on one cluster. A command for each would mostly time its own start."""

import asyncio
import dataclasses
import re
import shutil
import sys
from collections.abc import Sequence
from contextlib import AsyncExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Self

from agentsched.cli import flags, real, workloads
from agentsched.config.shared_options import LoadOptions
from agentsched.core.errors import InputError
from agentsched.core.policy import Policy
from agentsched.formats.results import ResultFolder
from agentsched.formats.stored import read_folder
from agentsched.host import cores
from agentsched.metrics.summary import Tally
from agentsched.runtime.launch import open_session
from agentsched.runtime.orders import RunPlan
from agentsched.scenario.arrivals import Load

from ._commands import Run
from ._neighbours import Neighbours

if TYPE_CHECKING:
    from agentsched.runtime.session import Session

PLAIN_RAY = "plain-ray"
MOST_NEIGHBOURS = 0.1
_TRIES = 3


class Rig:
    """`words` are those of `agentsched run`. Nothing starts until a run is asked for that `folder` lacks."""

    def __init__(self, folder: Path, words: Sequence[object]) -> None:
        self._words = [str(word) for word in words]
        self._folder = folder / re.sub(r"\W+", "-", " ".join(self._words))
        self._runner = asyncio.Runner()
        self._stack = AsyncExitStack()
        self._cpus = cores.allowed_cpus()
        self._opened: tuple[Session, RunPlan] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        with self._runner:
            self._runner.run(self._stack.aclose())
        cores.pin(self._cpus)

    def run(self, name: str, policy: Policy | None, load: Load) -> Run:
        """The run's summary and its `outputs`. With no policy, it is plain Ray. Each run has new workers.

        A run during which other programs were busy is made again, whatever its latencies were.
        """
        out = self._folder / name
        if not out.exists():
            draft = out.with_name(f"{name}.part")
            for tries in range(1, _TRIES + 1):
                print(*self._words, f"({name})", file=sys.stderr, flush=True)
                if (self._make(draft, policy, load, tries) or 0.0) <= MOST_NEIGHBOURS:
                    break
            draft.rename(out)
        stored = read_folder(out)
        ((label, kept),) = stored.runs.items()
        return {**kept, "outputs": [request.output for request in stored.requests(label)]}

    def _make(self, out: Path, policy: Policy | None, load: Load, tries: int) -> float | None:
        """Returns the share of the cores that other programs took."""
        session, plan = self._opened = self._opened or self._open()
        plan, neighbours = dataclasses.replace(plan, load=load), Neighbours(len(plan.orders))
        shutil.rmtree(out, ignore_errors=True)
        with ResultFolder(out) as folder:
            run = self._runner.run(_run(session, policy, plan, folder, neighbours))
            run |= {"neighbours": neighbours.share, "tries": tries}
            folder.add(run, session.environment() | dataclasses.asdict(load))
        if run["counts"]["completed"] < run["counts"]["offered"]:
            raise InputError(f"requests did not complete: see {out}")
        return neighbours.share

    def _open(self) -> tuple["Session", RunPlan]:
        parser = flags.Parser("run", __doc__)
        flags.add_options(parser, LoadOptions)
        parts, args = real.parse(parser, self._words)
        options = real.options(args, parts)
        plan = workloads.prepare(parts, args, Load(), args.requests).plan
        return self._runner.run(self._stack.enter_async_context(open_session(options))), plan


async def _run(
    session: "Session", policy: Policy | None, plan: RunPlan, folder: ResultFolder, neighbours: Neighbours
) -> Run:
    if policy is not None:
        return (
            await session.run(policy, plan, [folder.log(policy.name), neighbours], neighbours.begin)
        ).summary
    from agentsched.runtime.ray import unscheduled

    machine, tally = session.machine, Tally()
    await unscheduled.run(machine, plan, [tally, folder.log(PLAIN_RAY), neighbours], neighbours.begin)
    return tally.summary(PLAIN_RAY, machine.backend.basis, machine.cores, machine.backend.gpu_busy_s())

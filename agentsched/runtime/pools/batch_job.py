"""Tool calls that run as one: a single job in a worker, and an outcome for each call."""

from collections.abc import Sequence
from dataclasses import replace

from agentsched.core.errors import ToolError, describe
from agentsched.runtime.jobs import Job, Outcome
from agentsched.runtime.pools.tool_job import ToolJob, WorkerLost
from agentsched.runtime.pools.worker_pool import unpickle


class BatchFailed(ToolError):
    """Nobody knows which call is to blame, so each has to run again singly."""

    def __init__(self, cause: BaseException) -> None:
        super().__init__(describe(cause))
        self.suspect = isinstance(cause, WorkerLost) and cause.suspect


def joined(jobs: Sequence[Job]) -> ToolJob:
    """One job for these calls of one tool, none of which has started."""
    calls = [job for job in jobs if isinstance(job, ToolJob)]
    assert len(calls) == len(jobs)
    return ToolJob(calls[0].pool, calls[0].tool, [each for job in calls for each in job.arguments])


def shares(job: ToolJob, outcome: Outcome) -> list[Outcome]:
    """What each call of a joined job gets. Its CPU time cannot be told apart, so they share it equally."""
    count = len(job.arguments)
    if not outcome.stretches:  # It never began.
        return [outcome] * count
    (stretch,) = outcome.stretches
    cpu_s = stretch.figures.get("cpu_s")
    figures = {**stretch.figures, "cpu_s": None if cpu_s is None else cpu_s / count, "together": count}
    stretches = (replace(stretch, figures=figures),)

    def share(index: int) -> Outcome:
        if outcome.error is not None:
            return Outcome(stretches, error=BatchFailed(outcome.error))
        try:
            return Outcome(
                stretches, unpickle(outcome.value[index], job.tool.name), worked_s=outcome.worked_s
            )
        except ToolError as error:
            return Outcome(stretches, error=BatchFailed(error))

    return [share(index) for index in range(count)]

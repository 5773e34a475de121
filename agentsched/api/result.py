"""What `run` and `simulate` return: the core's result, which can also show itself."""

from typing import TYPE_CHECKING, Literal, Self

from agentsched.analysis.comparison import figure
from agentsched.metrics import run_data

if TYPE_CHECKING:
    from pandas import DataFrame


class Result(run_data.RunData):
    """One policy's run: its `summary`, `environment`, `requests` in input order, `spans` and `outputs`."""

    @classmethod
    def _of(cls, plain: run_data.RunData) -> Self:
        return cls(plain.summary, plain.environment, plain.requests, plain.spans)

    def to_frame(self, rows: Literal["requests", "spans", "classes", "summary"] = "requests") -> "DataFrame":
        """A pandas data frame with a row for each request, span or class, or one row for the whole run.

        Each has the columns `policy` and `basis`, so frames of several runs can be concatenated.
        """
        from agentsched.analysis.frames import to_frame

        return to_frame(self, rows)

    def __repr__(self) -> str:
        run = self.summary
        counts, latency_s = run["counts"], run["latency_s"]["total"]
        parts = [run["policy"], run["basis"], f"{counts['completed']:,} of {counts['offered']:,} completed"]
        parts += [
            f"{key.upper()} {figure(latency_s[key])} s" for key in ("p50", "p90") if counts["completed"]
        ]
        return f"<Result: {', '.join(parts)}>"

    def _repr_html_(self) -> str:
        from agentsched.analysis.report.display import card

        return card(self.summary, self.environment)

"""What a run returns."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from agentsched.metrics.records import RequestRecord, Span


@dataclass(frozen=True)
class RunData:
    """One policy's run. `summary` is one entry of `runs` in summary.json; `requests` are in input order."""

    summary: dict[str, Any]
    environment: Mapping[str, Any] = field(repr=False)
    requests: Sequence[RequestRecord] = field(repr=False)
    spans: Sequence[Span] = field(repr=False)

    @property
    def outputs(self) -> list[Any]:
        """What the agent returned for each input, or None where the request did not complete."""
        return [request.output for request in self.requests]

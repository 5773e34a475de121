"""What the planner returns."""

import base64
import html
import io
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from agentsched.planning import chart, plan_text

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True, repr=False)
class Plan:
    """`summary` is what `agentsched plan --json` prints."""

    summary: dict[str, Any]

    @property
    def feasible(self) -> bool:
        return bool(self.summary["feasible"])

    @property
    def best(self) -> dict[str, Any] | None:
        """The candidate that was chosen, or None if none meets the target."""
        best: dict[str, Any] | None = self.summary["best"]
        return best

    @property
    def candidates(self) -> list[dict[str, Any]]:
        """Every system that was simulated, cheapest first."""
        return list(self.summary["candidates"])

    def figure(self) -> "Figure":
        """Latency against cost, or against the rate if that was sought."""
        return chart.draw(self.summary)

    def __repr__(self) -> str:
        return plan_text.render(self.summary)

    def _repr_html_(self) -> str:
        self.figure().savefig(picture := io.BytesIO(), format="png", dpi=100)
        source = "data:image/png;base64," + base64.b64encode(picture.getvalue()).decode()
        return f'<pre>{html.escape(repr(self))}</pre><img alt="Latency of each candidate" src="{source}">'

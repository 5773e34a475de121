"""What the scheduler tells a driver to do."""

from collections.abc import Sequence
from dataclasses import dataclass

from agentsched.core.work import Call, Request


@dataclass(slots=True)
class Admit:
    """Begin the request's agent."""

    request: Request


@dataclass(slots=True)
class Reject:
    """Tell the caller that the request will not run. It has already left the scheduler."""

    request: Request
    reason: str


@dataclass(slots=True)
class Expire:
    """Cancel an admitted request whose deadline has passed, then report that it left."""

    request: Request


@dataclass(slots=True)
class Start:
    """Run the call now. If it needs a worker, one is free.

    Any `batched_calls` run as one with it. Report them all done at once, when that work has stopped.
    """

    call: Call
    batched_calls: Sequence[Call] = ()


@dataclass(slots=True)
class Stop:
    """Nobody wants this running call any more. End it, and report it done once it has stopped."""

    call: Call


@dataclass(slots=True)
class Wake:
    """Ask for decisions again at this time. It replaces any earlier `Wake`."""

    at_s: float


Decision = Admit | Reject | Expire | Start | Stop | Wake

"""Fail over from a first resource to a second one, and back. No clock: callers pass the time.

1. Work is diverted once the first resource fails, or a call has queued there for over `after_s`,
   whether or not it is still queueing.
2. While diverted, calls go to the second resource, at most `cap` at once. The rest go to the first,
   or wait if that is down.
3. Every `probe_s`, one call goes to the first resource, unless the last such probe is still queueing.
4. Work returns once a call queues there for at most half of `after_s`, and no sooner than `probe_s`
   after it was diverted or the resource last failed.
"""

from collections.abc import Hashable
from typing import Literal

Route = Literal["first", "second", "wait"]


class FailoverSwitch:
    def __init__(self, after_s: float, cap: int, probe_s: float) -> None:
        self.after_s = after_s
        self.cap = cap
        self.probe_s = probe_s
        self.diverted = False
        self.down = False
        self.diversions = 0
        self._queueing: dict[Hashable, float] = {}  # When each call began to queue, oldest first.
        self._on_second: set[Hashable] = set()
        self._probe: Hashable | None = None
        self._probe_at_s = 0.0
        self._return_at_s = 0.0
        self._second_rests_until_s = float("-inf")

    def route(self, now_s: float, call: Hashable) -> Route:
        """Choose the resource for `call`.

        Unless it has to wait and ask again, it counts there until `left`.
        """
        if now_s - next(iter(self._queueing.values()), now_s) > self.after_s:
            self._divert(now_s)
        if self.diverted:
            if now_s >= self._probe_at_s and self._probe not in self._queueing:
                self._probe, self._probe_at_s = call, now_s + self.probe_s
            elif len(self._on_second) < self.cap and (self.down or now_s >= self._second_rests_until_s):
                self._on_second.add(call)
                return "second"
            elif self.down:
                return "wait"
        self._queueing[call] = now_s
        return "first"

    def move(self, now_s: float, call: Hashable) -> bool:
        """Move one call that failed on the first resource to the second, if that has room."""
        if len(self._on_second) >= self.cap or now_s < self._second_rests_until_s:
            return False
        self._queueing.pop(call, None)
        self._on_second.add(call)
        return True

    def served(self, now_s: float, call: Hashable) -> None:
        """The first resource has begun to answer `call`."""
        if (since_s := self._queueing.pop(call, None)) is None:
            return
        if since_s >= self._return_at_s - self.probe_s:  # It was sent after the last failure.
            self.down = False
        if now_s - since_s > self.after_s:
            self._divert(now_s)
        elif self.diverted and now_s - since_s <= self.after_s / 2 and now_s >= self._return_at_s:
            self.diverted = self.down = False
            # Forget the calls that this one overtook: they are stuck for other reasons, and would divert work
            # again.
            self._queueing = {other: at_s for other, at_s in self._queueing.items() if at_s >= since_s}

    def left(self, now_s: float, call: Hashable) -> None:
        """`call` has ended, in any way.

        A call that gave up after a long wait also counts as a sign of queueing.
        """
        self._on_second.discard(call)
        if now_s - self._queueing.pop(call, now_s) > self.after_s:
            self._divert(now_s)

    def first_failed(self, now_s: float, retry_after_s: float = 0.0) -> None:
        self._divert(now_s)
        self.down = True
        self._return_at_s = now_s + self.probe_s
        self._probe_at_s = max(self._probe_at_s, now_s + max(self.probe_s, retry_after_s))

    def second_failed(self, now_s: float, retry_after_s: float = 0.0) -> None:
        """The second resource has failed. For a while, prefer the first even if it is slow."""
        self._second_rests_until_s = now_s + max(self.probe_s, retry_after_s)

    def _divert(self, now_s: float) -> None:
        if not self.diverted:
            self.diverted = True
            self.diversions += 1
            self._probe_at_s = self._return_at_s = now_s + self.probe_s

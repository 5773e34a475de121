"""A running estimate of cost for each unit of work."""

_KEEP = 0.8


class Pace:
    """What a unit of work costs, in seconds say. Recent and large jobs count most."""

    def __init__(self, work: float, seconds: float) -> None:
        self._work = work
        self._seconds = seconds

    def add(self, work: float, seconds: float) -> None:
        self._work = _KEEP * self._work + work
        self._seconds = _KEEP * self._seconds + seconds

    def of(self, work: float) -> float:
        return work * self._seconds / self._work

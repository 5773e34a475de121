"""The likely cause of each row that is far from the paper's. These were written after the results."""

_CAUSES: dict[tuple[str, ...], str] = {}


def cause_of(key: str) -> str:
    return next((cause for starts, cause in _CAUSES.items() if key.startswith(starts)), "Not known.")

"""The likely cause of each row that is far from the paper's. These were written after the results."""

_CAUSES: dict[tuple[str, ...], str] = {
    ("energy/",): (
        "One wattage serves all five agents, and a range's middle is scored. "
        "Real power differs by tool, and a GPU draws more for a dense model."
    ),
    ("p90/swe/", "end/swe/"): (
        "The paper disagrees with itself: SWE's r(128), which we fit, makes micro-batching 1.15-1.18x slower, "
        "and its end times 1.39-1.45x. Our micro-batch of 64 is so shorter than the one that they ran."
    ),
}


def cause_of(key: str) -> str:
    return next((cause for starts, cause in _CAUSES.items() if key.startswith(starts)), "Not known.")

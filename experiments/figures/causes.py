"""The likely cause of each row that is far from the paper's. These were written after the results."""

_CAUSES: dict[tuple[str, ...], str] = {
    ("energy/",): (
        "One wattage serves all five agents, and a range's middle is scored. "
        "Real power differs by tool, and by model."
    ),
    ("p90/swe/", "end/swe/"): (
        "The paper disagrees with itself. SWE's r(128), which we fit, makes micro-batching 1.15-1.18x "
        "slower, and its end times make it 1.39-1.45x slower. So our micro-batches are too short."
    ),
    ("cap/",): (
        "The contention that fits r(128) = 1.05 costs fcfs only as much as idle cores cost a cap of 64, "
        "so their throughputs tie. The published 1.7x would take about eight times that contention."
    ),
    ("mix/sys1/0.5/",): (
        "The sign turns on the length of an LLM-only request, which is not given. With short ones the CPU "
        "is the limit and mas wins. With long ones the GPU is, and web agents wait longer under mas."
    ),
    ("mix/sys1/0.25/",): (
        "The rates are not given. The gain is fcfs's wait, which grows with the overload that we assume."
    ),
    ("mix/sys2/0.75/",): (
        "The length of an LLM-only request is not given. Only our longest overloads the GPU enough "
        "at 24 req/s for fcfs to keep web agents waiting long."
    ),
    ("mix/sys2/",): (
        "The rates are not given. GPU-heavy requests gain only once fcfs has all its 224 slots taken, "
        "and at two of our three loads that seldom happens to the measured requests."
    ),
    ("mix/16core/",): (
        "Fig 9's baseline completes 1.24 web agents a second, and these rates offer 2.1 to 2.7, so fcfs "
        "waits for minutes. The paper's mix probably has a lighter agent, or longer LLM-only requests."
    ),
}


def cause_of(key: str) -> str:
    return next((cause for starts, cause in _CAUSES.items() if key.startswith(starts)), "Not known.")

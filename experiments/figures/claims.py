"""The scorecard's rows: every result that we have from Raj et al., arXiv 2511.00739 v3.

All the numbers here are theirs. A gain is the baseline's latency over the policy's, so above 1 is better.
Where the paper gives a range, its middle is scored.
"""

from collections.abc import Iterator
from typing import Literal, NamedTuple

Role = Literal["calibration", "prediction", "direction"]

SYSTEMS = {"sys1": "Sys 1", "sys2": "Sys 2", "16core": "16 cores"}
WORKLOADS = {
    "rag": "RAG",
    "web": "Web agent",
    "chem-heavy": "ChemCrow heavy",
    "chem-medium": "ChemCrow medium",
    "swe": "SWE-Agent",
    "toolformer": "Toolformer",
}
LLM_BATCHES = tuple(2**power for power in range(10))
TABLES = "Tables 3-4"


class Claim(NamedTuple):
    """`key` is the kind of result and then its case, joined by slashes."""

    key: str
    figure: str
    text: str
    role: Role
    published: float
    span: tuple[float, float] | None = None


_Value = float | tuple[float, float]
_TOOL_SHARES: dict[str, tuple[_Value, _Value]] = {
    "rag": ((0.81, 0.83), 0.89),
    "web": ((0.48, 0.55), (0.40, 0.45)),
    "chem-heavy": (0.85, 0.88),
    "swe": ((0.25, 0.38), 0.65),
}
_LLM_SHARES: dict[str, tuple[_Value, _Value]] = {"chem-medium": (0.58, 0.53), "toolformer": (0.88, 0.77)}
_LONE_S = {"rag": (6.9, 8.3), "chem-heavy": (28.8, 33.7)}
_TOOL_GROWTH = {"web": (2.0, 1.9), "swe": (1.53, 1.94)}
_GAIN_RATIOS = {
    ("web", "sys1"): (1.94, 1.0),
    ("web", "sys2"): (1.76, 1.05),
    ("swe", "sys1"): (1.43, 1.18),
    ("swe", "sys2"): (1.45, 1.15),
}
_TOKENS_A_SECOND = {
    "sys1": (1313, 2090, 3950, 6459, 8960, 12500, 15265, 17327, 18780, 19468),
    "sys2": (1566, 2547, 4616, 7052, 9846, 13846, 19664, 23505, 29138, 32860),
}
_ENERGY_SHARES: dict[str, _Value] = {
    "rag": 0.61,
    "web": (0.42, 0.57),
    "chem": (0.35, 0.60),
    "swe": (0.10, 0.33),
    "toolformer": (0.11, 0.18),
}
ENDS_S = {
    ("web", "sys1"): {"fcfs": 20.3, "microbatch": 21.4, "comb": 21.1},
    ("web", "sys2"): {"fcfs": 14.2, "microbatch": 16.5, "comb": 15.6},
    # The paper does not print 51.4 s: it is inferred.
    ("swe", "sys1"): {"fcfs": 51.4, "microbatch": 71.4, "comb": 53.3},
    ("swe", "sys2"): {"fcfs": 38.5, "microbatch": 55.9, "comb": 45.1},
    ("web", "16core"): {"fcfs": 51.5, "microbatch": 51.7, "comb": 54.2},
}
"""When each batch of Figs 5 and 9 ends."""
STAGES_S = {"fcfs": [(35.4, 16.1)], "microbatch": [(17.6, 8.8), (17.6, 8.0)]}
"""Fig 9: the tool stage and the LLM stage of each batch."""
FIRST_ENDS_S = {"microbatch": 26.4, "comb": 40.1}
_BATCH_GAINS = (
    ("web", "sys2", "microbatch", "p50", 1.65),
    ("web", "sys2", "microbatch", "p90", 0.86),
    ("web", "sys2", "further", "p50", 1.03),
    ("web", "sys2", "further", "p90", 1.05),
    ("swe", "sys1", "microbatch", "p90", 0.72),
    ("swe", "sys2", "microbatch", "p90", 0.69),
    ("swe", "sys1", "further", "p90", 1.40),
)
_CAP_GAINS = {"service/p50": 2.9, "service/p90": 3.9, "total/p50": 1.6, "total/p90": 1.8, "throughput": 1.7}
_MIX_GAINS = (
    ("7", "sys1", 0.25, "gpu", "up to, ", 2.37, 2.49),
    ("7", "sys1", 0.5, "all", "", 1.62, 1.30),
    ("8", "sys2", 0.25, "gpu", "", 1.82, 1.78),
    ("8", "sys2", 0.5, "gpu", "", 1.39, 1.18),
    ("8", "sys2", 0.75, "cpu", "24 req/s, ", 2.09, 2.15),
    ("10", "16core", 0.25, "gpu", "up to, ", 10.1, 8.8),
    ("10", "16core", 0.25, "all", "", 1.2, 1.2),
)
GROUPS = {"gpu": "GPU-heavy", "cpu": "CPU-heavy", "all": "all requests"}


def case(workload: str, system: str) -> str:
    return f"{WORKLOADS[workload]}, {SYSTEMS[system]}"


def _measured(key: str, figure: str, text: str, value: _Value) -> Claim:
    if isinstance(value, tuple):
        text = f"{text} (middle of {value[0]:g} to {value[1]:g})"
        return Claim(key, figure, text, "calibration", round(sum(value) / 2, 6), value)
    return Claim(key, figure, text, "calibration", value)


def _calibration() -> Iterator[Claim]:
    for part, table in (("tool", _TOOL_SHARES), ("llm", _LLM_SHARES)):
        for workload, shares in table.items():
            for system, share in zip(SYSTEMS, shares, strict=False):
                text = f"{case(workload, system)}: the {'LLM' if part == 'llm' else part}'s share of latency"
                yield _measured(f"{part}-share/{workload}/{system}", "2", text, share)
    for workload, (tool_s, total_s) in _LONE_S.items():
        yield _measured(f"tool-s/{workload}/sys1", "2", f"{case(workload, 'sys1')}: tool seconds", tool_s)
        yield _measured(f"lone-s/{workload}/sys1", "2", f"{case(workload, 'sys1')}: total seconds", total_s)
    for workload, growths in _TOOL_GROWTH.items():
        for system, growth in zip(SYSTEMS, growths, strict=False):
            text = f"{case(workload, system)}: tool time at BS 128 over BS 64"
            yield _measured(f"growth/{workload}/{system}", "3", text, growth)
    yield _measured("knee/rag/sys1", "3", "RAG, Sys 1: the BS at which retrieval saturates", (16, 32))
    for (workload, system), ratios in _GAIN_RATIOS.items():
        for size, ratio in zip((64, 128), ratios, strict=True):
            text = f"{case(workload, system)}: gain ratio r({size})"
            yield _measured(f"r{size}/{workload}/{system}", TABLES, text, ratio)
    for system, rates in _TOKENS_A_SECOND.items():
        for size, rate in zip(LLM_BATCHES, rates, strict=True):
            text = f"LLM alone, {SYSTEMS[system]}: tokens a second at BS {size}"
            yield _measured(f"tokens{size}/llm/{system}", TABLES, text, rate)
    for (workload, system), ends_s in ENDS_S.items():
        text = f"{case(workload, system)}: the baseline's end, seconds"
        yield _measured(
            f"end-s/{workload}/{system}", "9" if system == "16core" else "5", text, ends_s["fcfs"]
        )
    for stage, seconds in zip(("tool", "LLM"), STAGES_S["fcfs"][0], strict=True):
        text = f"{case('web', '16core')}: the baseline's {stage} stage, seconds"
        yield _measured(f"{stage.lower()}-stage-s/web/16core", "9", text, seconds)
    for workload, share in _ENERGY_SHARES.items():
        text = f"{WORKLOADS.get(workload, 'ChemCrow')}, Sys 2: the CPU's share of dynamic energy"
        yield _measured(f"energy/{workload}/sys2", "11", text, share)
    yield _measured("idle-w/cpu/sys2", "11", "Sys 2: idle CPU, watts", 140)
    yield _measured("idle-w/gpu/sys2", "11", "Sys 2: idle GPU, watts", 142)
    yield _measured("threads/web/sys2", "12", "Web agent, Sys 2: threads over processes at BS 128", 1.8)


def _predictions() -> Iterator[Claim]:
    for workload, system, policy, rank, gain in _BATCH_GAINS:
        what = "gain of comb over microbatch" if policy == "further" else f"gain of {policy}"
        text = f"{case(workload, system)}: {rank.upper()} {what}"
        yield Claim(f"{rank}/{workload}/{system}/{policy}", "5", text, "prediction", gain)
    for (workload, system), ends_s in ENDS_S.items():
        for policy in ("microbatch", "comb"):
            text = f"{case(workload, system)}: end-time gain of {policy}"
            figure, gain = "9" if system == "16core" else "5", ends_s["fcfs"] / ends_s[policy]
            yield Claim(f"end/{workload}/{system}/{policy}", figure, text, "prediction", gain)
    for number, stages_s in enumerate(STAGES_S["microbatch"], 1):
        for stage, whole_s, part_s in zip(("tool", "LLM"), STAGES_S["fcfs"][0], stages_s, strict=True):
            text = f"{case('web', '16core')}: {stage}-stage gain of micro-batch {number}"
            key = f"{stage.lower()}-stage{number}/web/16core/microbatch"
            yield Claim(key, "9", text, "prediction", whole_s / part_s)
    for policy, end_s in FIRST_ENDS_S.items():
        text = f"{case('web', '16core')}: first-batch gain of {policy}"
        gain = ENDS_S["web", "16core"]["fcfs"] / end_s
        yield Claim(f"first-end/web/16core/{policy}", "9", text, "prediction", gain)


def _directions() -> Iterator[Claim]:
    for name, gain in _CAP_GAINS.items():
        what = name.replace("/p", " P")
        text = f"Web agent, Sys 2, 13 req/s: {what} gain of N_cap 64 over 256"
        yield Claim(f"cap/{name}", "6", text, "direction", gain)
    for figure, system, p_llm, group, remark, *gains in _MIX_GAINS:
        for rank, gain in zip(("p50", "p90"), gains, strict=True):
            text = f"{SYSTEMS[system]}, p_LLM {p_llm}, {GROUPS[group]}: {remark}{rank.upper()} gain of mas"
            yield Claim(f"mix/{system}/{p_llm}/{group}/{rank}", figure, text, "direction", gain)


CLAIMS = {claim.key: claim for claim in (*_calibration(), *_predictions(), *_directions())}
LOSSES = tuple(f"p90/{name}/microbatch" for name in ("web/sys2", "swe/sys1", "swe/sys2"))
"""The three cases in which micro-batching loses at P90."""

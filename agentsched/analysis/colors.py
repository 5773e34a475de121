"""One colour for each policy, in every picture. The hues are Okabe and Ito's, for colour-blind readers."""

import zlib

PUBLISHED = "#000000"
_POLICIES = {
    "fcfs": "#8C8C8C",
    "per-core": "#56B4E9",
    "microbatch": "#E69F00",
    "comb": "#D55E00",
    "mas": "#CC79A7",
    "auto": "#009E73",
}
_OTHERS = ("#0072B2", "#7B5EA7", "#8A6D1D", "#44546A")

# What a request does is drawn in browns for tools and indigos for the LLM, which no built-in policy has.
ACTIVITIES = {
    "waiting for admission": "#E4E4E4",
    "tool queued": "#EBD9B4",
    "tool kept off a core": "#C4A060",
    "tool computing": "#7A4B12",
    "tool waiting (I/O, locks)": "#9A9A6A",
    "LLM queued": "#D3CFF0",
    "LLM prefill": "#2B2475",
    "LLM decode": "#7B72CE",
    "between calls": "#404040",
}


def policy_color(name: str) -> str:
    """The colour that this policy has in every picture, as #RRGGBB."""
    return _POLICIES.get(name) or _OTHERS[zlib.crc32(name.encode(errors="replace")) % len(_OTHERS)]

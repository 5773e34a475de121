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


def policy_color(name: str) -> str:
    return _POLICIES.get(name) or _OTHERS[zlib.crc32(name.encode(errors="replace")) % len(_OTHERS)]

"""The notation for a mix: `a:0.75,b:0.25`."""

import math

from agentsched.core.errors import InputError


def parse_mix(spec: str) -> dict[str, float]:
    """Each name with its weight, which is 1 if left out. A name may be `file.py:agent`."""
    shares: dict[str, float] = {}
    for item in spec.split(","):
        name, colon, weight = (piece.strip() for piece in item.rpartition(":"))
        if not colon or (name.endswith(".py") and weight.isidentifier()):
            name, weight = item.strip(), "1"
        try:
            share = float(weight)
        except ValueError:
            share = math.nan
        if not (math.isfinite(share) and share > 0):
            raise InputError(f"the share of {name} must be a number above 0, not {weight!r}")
        if name in shares:
            raise InputError(f"the mix names {name} twice")
        shares[name] = share
    return shares

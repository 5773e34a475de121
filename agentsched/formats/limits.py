"""How large and how deep a user's file may be. docs/simulate.md states these."""

from typing import Any

MAX_BYTES = 1 << 30
MAX_SETTINGS_BYTES = 1 << 24
"""For TOML, which is parsed at about a megabyte a second."""
MAX_EXPANSION = 200
"""Real traces compress by at most 20 times, and a gzip bomb by about 1,000."""
ANY_EXPANSION_BYTES = 1 << 25
MAX_ROWS = 20_000_000
MAX_DEPTH = 100
TOO_DEEP = f"nested deeper than the limit of {MAX_DEPTH} levels"


def too_deep(value: Any) -> bool:
    """Whether parsed lists and tables nest beyond `MAX_DEPTH`."""
    level = [value] if isinstance(value, dict | list) else []
    for _ in range(MAX_DEPTH):
        inner = (outer.values() if type(outer) is dict else outer for outer in level)
        level = [item for items in inner for item in items if type(item) is dict or type(item) is list]
        if not level:
            return False
    return True

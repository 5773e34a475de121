"""Where this machine's `sys` folder is."""

import os
from pathlib import Path

VARIABLE = "AGENTSCHED_HOST_ROOT"


def host_root() -> Path:
    """`/`, unless the variable names another place, as in a container that has the host's `/sys` mounted."""
    return Path(os.environ.get(VARIABLE) or "/").absolute()

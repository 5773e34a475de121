"""Which Ray cluster is meant, as far as that can be told without importing Ray."""

import sys

from agentsched.core.errors import InputError


def ray_is_up() -> bool:
    return "ray" in sys.modules and bool(sys.modules["ray"].is_initialized())


def split_address(address: object) -> tuple[str, int]:
    """Parse HOST:PORT. Other text is refused, since Ray may take it to mean starting or finding a cluster."""
    host, _, port = str(address).rpartition(":")
    if not (host and "/" not in host and port.isdecimal() and 0 < int(port) < 65_536):
        raise InputError(f"the address of a Ray cluster is HOST:PORT, not {address!r:.80}")
    return host.strip("[]"), int(port)

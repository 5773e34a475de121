"""The control groups, of either version, that limit this process."""

from collections.abc import Iterator
from pathlib import Path


def folders(controller: str, root: Path) -> Iterator[Path]:
    """This process's groups for a controller and all their ancestors, since any of them may set a limit.

    In a container the group's own path is often not mounted. Its limits are then in the mount's root,
    which is the last ancestor.
    """
    base = root / "sys/fs/cgroup"
    for line in (read(root / "proc/self/cgroup") or "0::/").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers:
            mounts = {base}
        elif controller in controllers.split(","):
            mounts = {base / controllers, base / controller}
        else:
            continue
        group = Path(path.lstrip("/"))
        for mount in mounts:
            yield from (mount / part for part in (group, *group.parents))


def read(path: Path) -> str | None:
    try:
        return path.read_text().strip()
    except OSError:
        return None


def number(path: Path) -> int | None:
    """A limit or a counter, or None where the file is missing or says "max" or -1."""
    text = read(path)
    return int(text) if text and text.isdigit() else None

"""Files and folders that only their owner may read, since they hold prompts and answers."""

import os
import stat
from contextlib import suppress
from pathlib import Path


def opener(path: str, flags: int) -> int:
    """For `open(..., opener=)`."""
    return os.open(path, flags, 0o600)


def write_text(path: Path, text: str) -> None:
    path.unlink(missing_ok=True)  # A file that exists would keep its mode.
    with open(path, "x", encoding="utf-8", opener=opener) as file:
        file.write(text)


def make_folder(path: Path) -> None:
    """Create a private folder. One that holds other files, or is shared like /tmp, keeps its mode."""
    path.mkdir(0o700, parents=True, exist_ok=True)
    with suppress(OSError):  # It may be another user's, or on a file system with no modes.
        if not path.stat().st_mode & stat.S_ISVTX and not os.listdir(path):
            path.chmod(0o700)

"""Plain-text tables for the terminal."""

from collections.abc import Iterable, Sequence

from agentsched.formats.plain import is_tangled, plain
from agentsched.formats.secrets import hide


def printable(text: object, width: int | None = None) -> str:
    """One line with no secret and no control characters, so that a user's text cannot drive the terminal."""
    try:
        words = hide(str(text if isinstance(text, str) or not is_tangled(text) else plain(text))).split()
    except Exception:
        words = [f"<{type(text).__name__}>"]
    line = "".join(char if char.isprintable() else "?" for char in " ".join(words))
    return line if width is None or len(line) <= width else line[: width - 3] + "..."


def table(header: Sequence[str], rows: Iterable[Sequence[str]], *, labels: int = 1) -> str:
    """Columns under a ruled header. The first `labels` columns align left, the figures right."""
    lines = [[printable(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join(
        "  ".join(
            cell.ljust(width) if column < labels else cell.rjust(width)
            for column, (cell, width) in enumerate(zip(line, widths, strict=True))
        ).rstrip()
        for line in lines
    )

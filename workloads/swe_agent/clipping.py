"""Text of any length, kept in bounded memory."""


class Clipped:
    """Keeps the head and the tail of a stream, `limit_bytes` in all, and counts the rest."""

    def __init__(self, limit_bytes: int) -> None:
        self._head_bytes = limit_bytes // 2
        self._tail_bytes = limit_bytes - self._head_bytes
        self._head = self._tail = b""
        self._seen_bytes = 0

    def add(self, data: bytes) -> None:
        self._seen_bytes += len(data)
        room = self._head_bytes - len(self._head)
        self._head += data[:room]
        self._tail = (self._tail + data[room:])[-self._tail_bytes :]

    def text(self) -> str:
        cut = self._seen_bytes - len(self._head) - len(self._tail)
        gap = f"\n[{cut} bytes cut]\n".encode() if cut else b""
        return (self._head + gap + self._tail).decode(errors="replace")

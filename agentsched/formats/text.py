"""The one place where a user's file becomes text."""

import codecs
import gzip
import io
import os
import zlib
from collections.abc import Iterator
from pathlib import Path

from agentsched.core.errors import InputError

MAX_BYTES = 1 << 30

# UTF-32's little-endian mark begins with UTF-16's, so it is tried first.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF8, "utf-8-sig"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def read_text(path: str | os.PathLike[str]) -> str:
    """Read UTF-8, UTF-16, UTF-32 or Windows-1252, gzipped or not, with every line ending as "\\n".

    Raises `InputError` for a file that is missing, binary, damaged or over 1 GiB.
    """
    data = _read_bytes(Path(path))
    try:
        text = _decode(data)
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not text: byte {error.start} is not valid {error.encoding}") from None
    if "\0" in text:
        raise InputError(f"{path} is not text: it holds NUL bytes")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_json_lines(path: Path) -> Iterator[str]:
    """Each line with its "\\n", if it has one. A file as we write it is streamed, and may have any size."""
    try:
        with path.open(encoding="latin-1") as file:
            if file.read(2) != '{"':
                yield from io.StringIO(read_text(path))
                return
            file.seek(0)
            for line in file:
                yield line if line.isascii() else _decode_line(line.encode("latin-1"))
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}") from None


def _decode_line(data: bytes) -> str:
    try:
        return data.decode("utf-8")
    except UnicodeDecodeError:
        return data.decode("cp1252", errors="replace")


def _read_bytes(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            stream = gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else file
            data = bytearray()
            while len(data) <= MAX_BYTES and (block := stream.read(1 << 20)):
                data += block
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from None
    if len(data) > MAX_BYTES:
        raise InputError(f"{path} holds more than the limit of 1 GiB")
    return bytes(data)


def _decode(data: bytes) -> str:
    for mark, encoding in _MARKS:
        if data.startswith(mark):
            return data.decode(encoding)
    # UTF-16 with no mark shows as a zero in one half of most byte pairs, and rarely in the other.
    even, odd = data[0:4096:2], data[1:4096:2]
    for zeros, others, encoding in ((odd, even, "utf-16-le"), (even, odd, "utf-16-be")):
        if zeros.count(0) > len(zeros) / 2 and others.count(0) < len(others) / 20:
            return data.decode(encoding)
    try:
        return data.decode("utf-8")
    except UnicodeDecodeError:
        return data.decode("cp1252")

"""The one place where a user's file becomes text."""

import codecs
import gzip
import io
import os
import re
import stat
import zlib
from collections.abc import Iterator
from pathlib import Path

from agentsched.core.errors import InputError
from agentsched.formats import limits

_WINDOWS = "cp1252"
# UTF-32's little-endian mark begins with UTF-16's, so it is tried first.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_FIRST_KEY = re.compile(rb'\{\s*("[^"\n]+"\s*:)')
_NOT_TEXT = {
    rb"PK\x03\x04": "a zip archive or a workbook: unpack it, or save the sheet as CSV",
    rb"\xd0\xcf\x11\xe0": "an Office document: save it as CSV or as text",
    rb"BZh\d1AY&SY|\xfd7zXZ|\x28\xb5\x2f\xfd": "compressed with something other than gzip: unpack it",
    rb"PAR1\x15": "a Parquet file: export it as CSV or as JSON lines",
    rb"\x80[\x02-\x05]": "a pickle, which is never loaded: export it as CSV or as JSON lines",
    rb"%PDF-\d": "a PDF: save it as text",
    rb"\{\\rtf\d": "rich text: save it as plain text",
}


def read_text(path: str | os.PathLike[str], *, charset: str = _WINDOWS, most_rows: int | None = None) -> str:
    """Read UTF-8, UTF-16, UTF-32 or else `charset`, gzipped or not, with every line ending as "\\n".

    Raises `InputError` for a file that is missing, binary, damaged, over 1 GiB or has over `most_rows`.
    """
    return read_within(path, limits.MAX_BYTES, charset, most_rows)


def read_within(
    path: str | os.PathLike[str], most_bytes: int, charset: str = _WINDOWS, most_rows: int | None = None
) -> str:
    """`read_text`, for a kind of file that has a lower limit."""
    data = _read_bytes(Path(path), most_bytes)
    for opening, kind in _NOT_TEXT.items():
        if re.match(opening, data):
            raise InputError(f"{path} is not text: it is {kind}")
    # Before decoding, which doubles the memory, and before parsing, which takes many times more.
    if most_rows is not None and len(data) > most_rows and _count_rows(data) > most_rows:
        raise InputError(f"{path} holds more than the limit of {most_rows:,} rows")
    try:
        text = _decode(data, charset)
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        cause = f"line {line} is not valid {error.encoding.replace('charmap', charset)}"
        raise InputError(f"{path} is not text, or not in a known encoding: {cause}") from None
    if "\0" in text:
        raise InputError(f"{path} is not text: it holds NUL bytes")
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    # Joining files leaves their marks at the starts of lines, and DOS's `copy` a Ctrl-Z at the end.
    return text.lstrip("\ufeff").replace("\n\ufeff", "\n").removesuffix("\x1a")


def plain_or_packed(path: Path) -> Path:
    """A file whose name is fixed, or what `gzip` has left in its place."""
    packed = path.with_name(f"{path.name}.gz")
    return packed if not os.path.exists(path) and os.path.exists(packed) else path


def read_json_lines(path: Path) -> Iterator[str]:
    """Each line with its "\\n", if it has one. A file as we write it is streamed, and may have any size."""
    try:
        with path.open(encoding="latin-1") as file:
            if file.read(2) != '{"':
                yield from io.StringIO(read_text(path))
                return
            file.seek(0)
            for line in file:
                yield line if line.isascii() else _decode_line(line.encode("latin-1"), "replace")
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}") from None


def _count_rows(data: bytearray) -> int:
    """How often the key of the first JSON object comes, or else the lines under a header."""
    if key := _FIRST_KEY.search(data, 0, 4096):
        return data.count(key[1])
    return max(data.count(b"\n"), data.count(b"\r")) - data[-4:].rstrip(b"\0").endswith((b"\n", b"\r"))


def _read_bytes(path: Path, most: int) -> bytearray:
    size = f"{most >> 30} GiB" if most >> 30 else f"{most >> 20} MiB"
    too_large = InputError(f"{path} holds more than the limit of {size}")
    data = bytearray()
    try:
        with path.open("rb") as file:
            status = os.fstat(file.fileno())
            if status.st_size > most:
                raise too_large
            stream = gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else file
            # A pipe cannot say how much of it has been read.
            watched = stream is not file and stat.S_ISREG(status.st_mode)
            while block := stream.read(1 << 20):
                data += block
                if len(data) > most:
                    raise too_large
                if watched and len(data) > max(
                    limits.ANY_EXPANSION_BYTES, limits.MAX_EXPANSION * file.tell()
                ):
                    cause = f"unpacks to more than the limit of {limits.MAX_EXPANSION} times its size"
                    raise InputError(f"{path} {cause}: if you trust it, unpack it first")
    except InputError:
        raise
    except (OSError, EOFError, ValueError, zlib.error) as error:
        raise InputError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from None
    return data


def _decode(data: bytearray, charset: str) -> str:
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
        data = data.removeprefix(codecs.BOM_UTF8)
    if charset == _WINDOWS:
        # A line at a time: one line that was added on Windows must not garble the UTF-8 of the others.
        try:
            return "".join(map(_decode_line, io.BytesIO(data)))
        except UnicodeDecodeError:
            pass  # Decoding it whole fails too, and says where.
    return data.decode(charset)


def _decode_line(data: bytes, errors: str = "strict") -> str:
    try:
        return data.decode("utf-8")
    except UnicodeDecodeError:
        return data.decode(_WINDOWS, errors)

"""Where the text comes from: the Python language reference, or a folder of the user's files."""

import contextlib
import gzip
import os
import sys
import unicodedata
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import agentsched as ags
from agentsched.authoring import read_text

from ..html_text import visible_text
from .passages import paragraphs

_HTML = (".html", ".htm")
_SUFFIXES = (".txt", ".md", ".markdown", *_HTML)
MAX_CHARACTERS = 1 << 30


@dataclass(frozen=True)
class Corpus:
    origin: str
    """Where the text lives. It stays the same when the text is edited."""
    texts: dict[str, str]
    """By source: a relative path, or a topic of the language reference."""
    skipped: tuple[str, ...] = ()
    """One sentence for each file or folder that should have been read and could not be."""
    other_files: int = 0
    """How many files are of types that we do not read."""


def language_reference() -> Corpus:
    """The topics behind `help()`. Text that several topics share is kept in the most specific one only."""
    try:
        from pydoc_data.topics import topics
    except ImportError:
        raise ags.InputError("this Python has no pydoc_data, the default corpus: give --corpus DIR") from None

    def specific_first(name: str) -> tuple[int, bool, str]:
        # "if" and "else" are the same text, under a heading that names "if".
        return len(topics[name]), name not in topics[name].partition("\n")[0], name

    texts = {}
    seen: set[tuple[str, str]] = set()
    for name in sorted(topics, key=specific_first):
        blocks = paragraphs(topics[name])
        # A lone "For example:" recurs by chance. Two paragraphs in a row recur because a section was copied.
        pairs = list(pairwise(blocks))
        copied = {at + step for at, pair in enumerate(pairs) if pair in seen for step in (0, 1)}
        seen.update(pairs)
        if kept := [block for at, block in enumerate(blocks) if at not in copied]:
            texts[name] = "\n\n".join(kept)
    origin = f"the Python {sys.version_info.major}.{sys.version_info.minor} language reference"
    return Corpus(origin, dict(sorted(texts.items())))


def read_corpus(root: Path) -> Corpus:
    """Every .txt, .md and .html file under `root`, hidden ones aside. `root` may also be one such file."""
    root = Path(os.path.expanduser(root))
    if not os.path.exists(root):
        raise ags.InputError(f"the corpus {root} does not exist")
    texts: dict[str, str] = {}
    skipped: list[str] = []
    other_files = characters = 0
    base, paths = (root, _walk(root, skipped)) if root.is_dir() else (root.parent, iter([root]))
    for path in paths:
        if _suffix(path) not in _SUFFIXES:
            other_files += 1
            continue
        try:
            text = texts[_printable(path.relative_to(base).as_posix())] = _read(path)
        except ags.InputError as error:
            skipped.append(_printable(str(error)))
            continue
        if (characters := characters + len(text)) > MAX_CHARACTERS:
            raise ags.InputError(
                f"the corpus {root} holds more than the limit of {MAX_CHARACTERS:,} characters"
            )
    if not texts:
        cause = "it holds no .txt, .md or .html file"
        if skipped:
            cause = skipped[0] + (f" (and {len(skipped) - 1} more)" if len(skipped) > 1 else "")
        raise ags.InputError(f"the corpus {root} is empty: {cause}")
    return Corpus(_printable(str(root.resolve())), dict(sorted(texts.items())), tuple(skipped), other_files)


def _suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _walk(root: Path, skipped: list[str]) -> Iterator[Path]:
    def report(error: OSError) -> None:
        skipped.append(_printable(f"cannot read {error.filename}: {error.strerror}"))

    inside = root.resolve()
    visited: set[Path] = set()
    for folder, folders, files in os.walk(root, onerror=report, followlinks=True):
        real = Path(folder).resolve()
        # A link back into the corpus would list files twice, or for ever.
        is_alias = real.is_relative_to(inside) and real != inside / Path(folder).relative_to(root)
        if is_alias or real in visited:
            folders.clear()
            continue
        visited.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        yield from (Path(folder, name) for name in sorted(files) if not name.startswith("."))


def _read(path: Path) -> str:
    if os.path.exists(path) and not path.is_file():  # opening a named pipe would wait for ever
        raise ags.InputError(f"{path} is not a regular file")
    text = _visible_text(_read_html(path), path) if _suffix(path) in _HTML else read_text(path)
    if not any(character.isalnum() for character in text):
        raise ags.InputError(f"{path} holds no text")
    return unicodedata.normalize("NFC", text)


def _read_html(path: Path) -> str:
    """Honour a declared legacy charset, such as Shift JIS, which the bytes alone do not give away."""
    from bs4.dammit import EncodingDetector

    opener = gzip.open if path.suffix.lower() == ".gz" else open
    # Whatever is wrong with the file itself is raised again by the last line.
    with (
        contextlib.suppress(OSError, EOFError, zlib.error, LookupError, ValueError),
        opener(path, "rb") as file,
    ):
        charset = EncodingDetector.find_declared_encoding(file.read(4096), is_html=True)
        # Browsers read Latin-1 as Windows-1252, and so does read_text.
        if charset and not charset.startswith("utf") and charset not in ("iso-8859-1", "latin1", "latin-1"):
            # It tries UTF-8 first: editors often convert a page and leave its declaration behind.
            return read_text(path, charset=charset)
    return read_text(path)


def _visible_text(html: str, path: Path) -> str:
    try:
        return visible_text(html)
    except ValueError as error:
        raise ags.InputError(f"{path} {error}") from None


def _printable(name: str) -> str:
    """A file name that is not UTF-8 arrives with surrogates, which cannot be printed."""
    return os.fsencode(name).decode("utf-8", "backslashreplace")

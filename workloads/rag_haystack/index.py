"""From a corpus to its cached index file."""

import hashlib
import json
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import agentsched as ags
from agentsched.authoring import cache_dir

from . import embedding, flat_file
from .bulk_embedding import embed_all
from .cache import Entry, open_entry
from .corpus import Corpus
from .passages import Passage, split, windows

FORMAT = 1
"""Part of the cache key. Raise it when the same passages and settings would give another file."""

_FILE = "index.faiss"


@dataclass(frozen=True)
class Index:
    """Row i of the file is `passages[i]`, and the rest are padding. Keep `entry` while searching."""

    passages: Sequence[Passage]
    rows: int
    entry: Entry

    @property
    def path(self) -> Path:
        return self.entry.folder / _FILE

    @property
    def padding(self) -> int:
        return self.rows - len(self.passages)


def open_index(corpus: Corpus, model_folder: str, size: int | None = None) -> Index:
    """The corpus's index, built if need be, and padded up to `size` rows. No passage is ever left out."""
    passages = split(corpus.texts)
    texts = [windows(passage.text) for passage in passages]
    # The key covers the passages rather than the files, and so also every rule for reading and cutting them.
    # A downloaded model's folder is named after its revision.
    key = _digest(FORMAT, embedding.MODEL, Path(model_folder).name, embedding.MAX_TOKENS, texts)
    rows = max(size or 0, len(passages))
    root = cache_dir() / "rag_haystack"

    def embed(folder: Path) -> None:
        flat_file.write(folder / _FILE, _passage_vectors(texts, model_folder), len(texts))

    def pad(folder: Path) -> None:
        needed, free = flat_file.size_bytes(rows), shutil.disk_usage(folder).free
        if needed > free:
            raise ags.InputError(
                f"--index-size {rows} needs {needed / 1e9:,.1f} GB, and {root} has {free / 1e9:,.1f} GB free"
            )
        flat_file.write(folder / _FILE, flat_file.read(plain.folder / _FILE), rows)

    try:
        plain = open_entry(root, f"corpus-{_digest(corpus.origin)}", key, embed)
        if rows == len(passages):
            return Index(passages, rows, plain)
        # All corpora share one slot for padding: it takes gigabytes to keep, and seconds to make again.
        padded_key = _digest(key, rows, flat_file.PADDING_SEED, flat_file.PADDING_LENGTH)
        return Index(passages, rows, open_entry(root, "padded", padded_key, pad))
    except OSError as error:
        raise ags.InputError(
            f"cannot keep the index in {root}: {error.strerror or error} (AGENTSCHED_CACHE moves the cache)"
        ) from None


def _passage_vectors(texts: Sequence[Sequence[str]], model_folder: str) -> embedding.Vectors:
    """Each passage's vector is the normalised mean of its windows' vectors."""
    vectors = embed_all([window for passage in texts for window in passage], model_folder)
    starts = np.cumsum([0, *map(len, texts[:-1])])
    sums: embedding.Vectors = np.add.reduceat(vectors, starts)
    sums /= np.linalg.norm(sums, axis=1, keepdims=True)
    return sums


def _digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:20]

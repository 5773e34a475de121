"""Building the file of a FAISS `IndexHNSWFlat`, over the same rows as the flat index of that size."""

import sys
from collections.abc import Iterator
from itertools import chain
from pathlib import Path

import numpy as np

from . import child, flat_file
from .embedding import DIMENSIONS

M = 32
EF_CONSTRUCTION = 40
EF_SEARCH = 64

_BLOCK_ROWS = 8192
_COUNT_BYTES = 8


def size_bytes(rows: int) -> int:
    """A close upper bound. A row has 2M links in the lowest layer, and one row in M has more above it."""
    return flat_file.size_bytes(rows) + rows * (2 * M * 4 + 20)


def write(path: Path, plain: Path, rows: int) -> None:
    """Link the vectors of the flat file `plain`, then padding until there are `rows` in all."""
    from tqdm import tqdm

    with (
        tqdm(total=rows, desc="Linking", unit="vector", file=sys.stderr) as bar,
        child.running(_build, str(path), str(plain), rows, purpose="build the HNSW index") as read,
    ):
        while added := int.from_bytes(read(_COUNT_BYTES)):
            bar.update(added)


def _build(path: str, plain: str, rows: int) -> Iterator[bytes]:
    """Yields the size of each block added, and 0 when the file is complete."""
    import faiss

    index = faiss.IndexHNSWFlat(DIMENSIONS, M)
    index.hnsw.efConstruction = EF_CONSTRUCTION
    # The passages go in first and so link to each other. Padding is farther from a passage than any other
    # passage is, so it can only take the places in a list of neighbours that no passage is chosen for.
    vectors = flat_file.read(Path(plain))
    passages = (vectors[start : start + _BLOCK_ROWS] for start in range(0, len(vectors), _BLOCK_ROWS))
    for block in chain(passages, flat_file.padding(rows - len(vectors))):
        index.add(np.ascontiguousarray(block))
        yield len(block).to_bytes(_COUNT_BYTES)
    faiss.write_index(index, path)
    yield bytes(_COUNT_BYTES)

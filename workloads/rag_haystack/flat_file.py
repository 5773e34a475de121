"""Writing the file of a FAISS `IndexFlatL2` as a stream.

`faiss.write_index` needs the whole index in memory, and would bring faiss into a process that may hold torch.
The file is only a header and the vectors, and a test holds ours to FAISS's own, byte for byte.
"""

import struct
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from .embedding import DIMENSIONS, Vectors

PADDING_SEED = 0
# Passages and queries have length 1, so they are at most 2 apart, while padding of length 4 is at least 3
# from any query. It costs a full distance computation and can never win. Among unit vectors, the order by
# distance is the order by cosine.
PADDING_LENGTH = 4.0

# Type, dimensions, vectors, two unused fields, "is trained", metric (1 is L2), floats that follow.
_HEADER = struct.Struct("<4siqqq?iQ")
_BLOCK_ROWS = 8192


def size_bytes(rows: int) -> int:
    return _HEADER.size + rows * DIMENSIONS * 4


def write(path: Path, vectors: Vectors, rows: int) -> None:
    """Write `vectors`, then random padding until there are `rows` in all."""
    from tqdm import tqdm

    extra = rows - len(vectors)
    with (
        path.open("wb") as file,
        tqdm(total=extra, desc="Padding", unit="vector", file=sys.stderr, disable=not extra) as bar,
    ):
        file.write(_HEADER.pack(b"IxF2", DIMENSIONS, rows, 1 << 20, 1 << 20, True, 1, rows * DIMENSIONS))
        file.write(np.ascontiguousarray(vectors).data)
        for block in padding(extra):
            file.write(block.data)
            bar.update(len(block))


def padding(rows: int) -> Iterator[Vectors]:
    """The same random vectors every time, in blocks."""
    random = np.random.default_rng(PADDING_SEED)
    for start in range(0, rows, _BLOCK_ROWS):
        block = random.random((min(_BLOCK_ROWS, rows - start), DIMENSIONS), dtype=np.float32)
        block -= 0.5
        block *= PADDING_LENGTH / np.linalg.norm(block, axis=1, keepdims=True)
        yield block


def read(path: Path) -> Vectors:
    """The file's vectors, mapped."""
    return np.memmap(path, dtype=np.float32, mode="r", offset=_HEADER.size).reshape(-1, DIMENSIONS)

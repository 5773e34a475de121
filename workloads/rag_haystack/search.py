"""The `search` tool: exact FAISS search. Its many workers map one file, and import no model library."""

from collections.abc import Sequence
from typing import Any

import numpy as np

TOP_K = 5


class Searcher:
    """A warm, mapped index whose first `passages` rows are real."""

    def __init__(self, path: str, passages: int) -> None:
        import faiss

        # IO_FLAG_MMAP would copy a flat index into every worker.
        self._index: Any = faiss.read_index(path, faiss.IO_FLAG_MMAP_IFC)
        self._top_k = min(TOP_K, passages)
        self([0.0] * self._index.d)  # a full scan faults every page in

    def __call__(self, vector: Sequence[float]) -> list[tuple[int, float]]:
        """The row and cosine similarity of the passages nearest to a unit vector, best first."""
        distances, rows = self._index.search(np.array([vector], dtype=np.float32), self._top_k)
        return list(zip(rows[0].tolist(), (1 - distances[0] / 2).tolist(), strict=True))


def search(searcher: Searcher, vector: Sequence[float]) -> list[tuple[int, float]]:
    return searcher(vector)

"""The `search` tool: FAISS, flat or HNSW. Its many workers map one file, and import no model library."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from .hnsw_file import EF_SEARCH

TOP_K = 5


class Searcher:
    """A warm, mapped index whose first `passages` rows are real."""

    def __init__(self, path: str, passages: int) -> None:
        import faiss

        # IO_FLAG_MMAP would copy the vectors into every worker.
        self._index: Any = faiss.read_index(path, faiss.IO_FLAG_MMAP_IFC)
        if isinstance(self._index, faiss.IndexHNSW):
            self._index.hnsw.efSearch = EF_SEARCH
        self._passages = passages
        self._top_k = min(TOP_K, passages)
        self([0.0] * self._index.d)  # a flat index's full scan faults every page in

    def __call__(self, vector: Sequence[float]) -> list[tuple[int, float]]:
        """The row and cosine similarity of the passages nearest to a unit vector, best first."""
        query = np.array([vector], dtype=np.float32)
        distances, rows = self._index.search(query, self._top_k)
        if not ((rows >= 0) & (rows < self._passages)).all():
            distances, rows = self._scan_passages(query)
        return list(zip(rows[0].tolist(), (1 - distances[0] / 2).tolist(), strict=True))

    def _scan_passages(self, query: Any) -> Any:
        """A walk through a graph can end among the padding, or reach too few rows. A scan cannot."""
        import faiss

        real = faiss.IDSelectorRange(0, self._passages)
        return self._index.storage.search(query, self._top_k, params=faiss.SearchParameters(sel=real))


def search(searcher: Searcher, vector: Sequence[float]) -> list[tuple[int, float]]:
    return searcher(vector)

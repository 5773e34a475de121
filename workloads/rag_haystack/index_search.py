"""The `search` tool: FAISS, flat or HNSW. Its many workers map one file, and import no model library."""

from collections.abc import Sequence
from typing import Any

import numpy as np

import agentsched as ags

from .hnsw_file import EF_SEARCH
from .screening import Screen

TOP_K = 5

Hits = list[tuple[int, float]]


class Searcher:
    """A warm, mapped index whose first `passages` rows are real."""

    def __init__(self, path: str, passages: int) -> None:
        import faiss

        # IO_FLAG_MMAP would copy the vectors into every worker.
        self._index: Any = faiss.read_index(str(ags.local_path(path)), faiss.IO_FLAG_MMAP_IFC)
        self._screen: Screen | None = None
        if isinstance(self._index, faiss.IndexHNSW):
            self._index.hnsw.efSearch = EF_SEARCH
        else:
            mapped = faiss.rev_swig_ptr(self._index.get_xb(), self._index.ntotal * self._index.d)
            self._screen = Screen(mapped.reshape(-1, self._index.d))
        self._passages = passages
        self._top_k = min(TOP_K, passages)
        self([0.0] * self._index.d)  # a flat index's full scan faults every page in

    def __call__(self, vector: Sequence[float]) -> Hits:
        """The row and cosine similarity of the passages nearest to a unit vector, best first."""
        query = np.array([vector], dtype=np.float32)
        distances, rows = self._index.search(query, self._top_k)
        if not ((rows >= 0) & (rows < self._passages)).all():
            distances, rows = self._scan_passages(query)
        return _hits(distances, rows)

    def many(self, vectors: Sequence[Sequence[float]]) -> list[Hits]:
        """Exactly what each vector would get alone, from one pass over a flat index.

        The matrix product of that pass rounds differently, so it only picks candidates. Those are then ranked
        by the code that ranks a lone query's rows.
        """
        if self._screen is None:
            return [self(vector) for vector in vectors]
        queries = np.array(vectors, dtype=np.float32)
        return list(map(self._rank, queries, self._screen.candidates(queries, self._top_k)))

    def _rank(self, query: Any, rows: Any) -> Hits:
        import faiss

        if len(rows) < self._top_k:  # The query is not finite.
            return self(query)
        distances, places = faiss.knn(query[np.newaxis], self._index.reconstruct_batch(rows), self._top_k)
        return _hits(distances, rows[places])

    def _scan_passages(self, query: Any) -> Any:
        """A walk through a graph can end among the padding, or reach too few rows. A scan cannot."""
        import faiss

        real = faiss.IDSelectorRange(0, self._passages)
        return self._index.storage.search(query, self._top_k, params=faiss.SearchParameters(sel=real))


def _hits(distances: Any, rows: Any) -> Hits:
    return list(zip(rows[0].tolist(), (1 - distances[0] / 2).tolist(), strict=True))


def search(searcher: Searcher, vector: Sequence[float]) -> Hits:
    return searcher(vector)


def search_many(searcher: Searcher, vectors: Sequence[Sequence[float]]) -> list[Hits]:
    return searcher.many(vectors)

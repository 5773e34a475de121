"""One pass over a flat index for several queries, which finds the few rows that can be nearest to each.

FAISS has such a pass, behind a process-wide threshold. But it computes every row's length again each time,
which takes about as long as a lone search. An HNSW index has no such pass, since its walks share no work.
"""

import numpy as np
from numpy.typing import NDArray

from .embedding import Vectors

_BLOCK_ROWS = 256
"""So many rows stay in the cache between BLAS packing them and multiplying them."""
_CHUNK_ROWS = 16 * _BLOCK_ROWS
_FEW_QUERIES = 3
"""For up to so many, packing a block costs more than it saves."""
_ROUNDING = 1e-3
"""More than float32 can get a half squared distance wrong by, twice over, for lengths up to 1 and 4."""


class Screen:
    def __init__(self, vectors: Vectors) -> None:
        self._vectors = vectors
        self._half_squares = np.einsum("ij,ij->i", vectors, vectors)[:, np.newaxis] / 2

    def candidates(self, queries: Vectors, k: int) -> list[NDArray[np.intp]]:
        """For each query, in rising order, all rows that some rounding could put among its nearest k."""
        best = np.full((k, len(queries)), np.inf, dtype=np.float32)
        rows, distances = [np.empty(0, dtype=np.intp)], [best[:0]]
        for start in range(0, len(self._vectors), _CHUNK_ROWS):
            rough = self._rough(slice(start, start + _CHUNK_ROWS), queries)
            if (near := rough <= best[-1] + _ROUNDING).any():
                (kept,) = near.any(axis=1).nonzero()
                best = np.sort(np.concatenate([best, rough[kept]]), axis=0)[:k]
                rows.append(start + kept)
                distances.append(rough[kept])
        all_rows = np.concatenate(rows)
        return [all_rows[near] for near in (np.concatenate(distances) <= best[-1] + _ROUNDING).T]

    def _rough(self, chunk: slice, queries: Vectors) -> Vectors:
        """Half of each squared distance, less the query's own part, which is the same for every row."""
        vectors, columns = self._vectors[chunk], np.ascontiguousarray(queries.T)
        products = np.empty((len(vectors), len(queries)), dtype=np.float32)
        for start in range(0, len(vectors), _BLOCK_ROWS):
            block = slice(start, start + _BLOCK_ROWS)
            if len(queries) > _FEW_QUERIES:
                np.matmul(vectors[block], columns, out=products[block])
            else:
                products[block] = np.matmul(vectors[block], queries[..., np.newaxis])[..., 0].T
        np.subtract(self._half_squares[chunk], products, out=products)
        return products

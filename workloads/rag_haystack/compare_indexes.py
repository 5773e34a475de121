"""The search cost and recall of HNSW beside flat, on the built-in corpus and questions.

python -m agentsched.workloads.rag_haystack.compare_indexes ROWS
"""

import argparse
import resource
import statistics
import time

from agentsched.authoring import fetch_model

from . import embedding
from .bulk_embedding import embed_all
from .corpus import language_reference
from .index import Index, open_index
from .index_search import TOP_K, Searcher
from .questions import QUESTIONS

ROUNDS = 3


def main() -> None:
    parser = argparse.ArgumentParser(description="Compare the two indexes, unpadded and padded.")
    parser.add_argument("rows", type=int, help="the size to pad to")
    rows = parser.parse_args().rows
    corpus, model = language_reference(), str(fetch_model(embedding.MODEL))
    queries = embed_all([question.text for question in QUESTIONS], model).tolist()
    for size in (None, rows):
        flat = open_index(corpus, model, size)
        before_s = _children_cpu_s()
        hnsw = open_index(corpus, model, size, "hnsw")
        built = f"built in {cost_s:.1f} s of CPU" if (cost_s := _children_cpu_s() - before_s) else "cached"
        print(f"{flat.rows:,} rows, graph {built}: {_compare(flat, hnsw, queries)}")


def _compare(flat: Index, hnsw: Index, queries: list[list[float]]) -> str:
    import faiss

    faiss.omp_set_num_threads(1)  # as in a worker
    searchers = [Searcher(str(index.path), len(index.passages)) for index in (flat, hnsw)]
    costs_s: tuple[list[float], list[float]] = ([], [])
    recalls = []
    for query in queries * ROUNDS:
        found = []
        for searcher, samples in zip(searchers, costs_s, strict=True):
            start_s = time.thread_time()
            hits = searcher(query)
            samples.append(time.thread_time() - start_s)
            found.append({row for row, _ in hits})
        recalls.append(len(found[0] & found[1]) / TOP_K)
    flat_ms, hnsw_ms = (1e3 * statistics.median(samples) for samples in costs_s)
    return f"flat {flat_ms:.2f} ms, hnsw {hnsw_ms:.2f} ms, recall at {TOP_K} {statistics.mean(recalls):.3f}"


def _children_cpu_s() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


if __name__ == "__main__":
    main()

"""Embedding a whole corpus in a child process, so that the caller never imports torch.

The child is a plain interpreter, since multiprocessing would run an unguarded caller's script again. It reads
the texts as JSON and writes raw vectors, so if the parent dies, the broken pipe ends it too.
"""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence

import numpy as np

import agentsched as ags
from agentsched.authoring import usable_cores

from .embedding import DIMENSIONS, MODEL, Embedder, Vectors

_BATCH = 16


def embed_all(texts: Sequence[str], model_folder: str) -> Vectors:
    """One unit vector a text, in order, with a progress bar on standard error."""
    from tqdm import tqdm

    order = sorted(range(len(texts)), key=lambda at: len(texts[at]))  # like lengths need little padding
    vectors = np.empty((len(texts), DIMENSIONS), dtype=np.float32)
    threads = str(usable_cores())
    with (
        tempfile.TemporaryFile() as request,
        tempfile.TemporaryFile() as log,
        tqdm(total=len(texts), desc="Indexing", unit="text", file=sys.stderr) as bar,
    ):
        request.write(json.dumps([texts[at] for at in order]).encode())
        request.seek(0)
        with subprocess.Popen(
            [sys.executable, "-P", "-c", f"from {__name__} import _serve; _serve()", model_folder],
            stdin=request,
            stdout=subprocess.PIPE,
            stderr=log,
            env={**os.environ, "OMP_NUM_THREADS": threads, "MKL_NUM_THREADS": threads},
        ) as child:
            assert child.stdout is not None
            try:
                for start in range(0, len(order), _BATCH):
                    rows = order[start : start + _BATCH]
                    expected = len(rows) * vectors[0].nbytes
                    data = child.stdout.read(expected)
                    if len(data) < expected:
                        status = child.wait()
                        log.seek(0)
                        lines = log.read().decode(errors="replace").strip().splitlines() or ["no message"]
                        raise ags.InputError(f"cannot embed with {MODEL} (exit status {status}): {lines[-1]}")
                    vectors[rows] = np.frombuffer(data, dtype=np.float32).reshape(len(rows), DIMENSIONS)
                    bar.update(len(rows))
            finally:
                child.kill()
    return vectors


def _serve() -> None:
    with os.fdopen(os.dup(1), "wb") as output:
        os.dup2(2, 1)  # whatever a library prints must not land among the vectors
        texts = json.load(sys.stdin)
        embedder = Embedder(sys.argv[1])
        for start in range(0, len(texts), _BATCH):
            output.write(embedder(texts[start : start + _BATCH]).tobytes())
            output.flush()

"""Running a heavy library in a child process, so that the caller never imports it.

The child is a plain interpreter, since multiprocessing would run an unguarded caller's script again. It
writes to a pipe as it goes, so if the parent dies, the broken pipe ends it too.
"""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from typing import IO, Any

import agentsched as ags
from agentsched.authoring import usable_cores

Job = Callable[..., Iterator[bytes]]


@contextlib.contextmanager
def running(job: Job, *arguments: Any, purpose: str) -> Iterator[Callable[[int], bytes]]:
    """Start `job(*arguments)`, and give a function that reads so many bytes of what it yields.

    The arguments travel as JSON. If the child ends early, the error reads "cannot `purpose`".
    """
    threads = str(usable_cores())
    code = f"import {__name__} as child, {job.__module__} as module; child._serve(module.{job.__name__})"
    with tempfile.TemporaryFile() as request, tempfile.TemporaryFile() as log:
        request.write(json.dumps(arguments).encode())
        request.seek(0)
        with subprocess.Popen(
            [sys.executable, "-P", "-c", code],
            stdin=request,
            stdout=subprocess.PIPE,
            stderr=log,
            env={**os.environ, "OMP_NUM_THREADS": threads, "MKL_NUM_THREADS": threads},
        ) as child:

            def read(size: int) -> bytes:
                assert child.stdout is not None
                data: bytes = child.stdout.read(size)
                if len(data) < size:
                    status = child.wait()
                    raise ags.InputError(f"cannot {purpose} (exit status {status}): {_last_line(log)}")
                return data

            try:
                yield read
            finally:
                child.kill()


def _last_line(log: IO[bytes]) -> str:
    log.seek(0)
    return (log.read().decode(errors="replace").strip().splitlines() or ["no message"])[-1]


def _serve(job: Job) -> None:
    with os.fdopen(os.dup(1), "wb") as output:
        os.dup2(2, 1)  # whatever a library prints must not land among the data
        for data in job(*json.load(sys.stdin)):
            output.write(data)
            output.flush()

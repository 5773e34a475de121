"""Keep the kernel usable in a forked child.

OpenMP keeps a thread pool for each thread that has started a parallel region. A forked child inherits that
pool without its threads, and would wait for them forever. A new thread gets a new pool.
"""

import functools
import os
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

_leader = threading.local()


def lead_team(work: Callable[[], object], threads: int) -> None:
    """Calls `work`, which runs on this many OpenMP threads."""
    pid = os.getpid()
    if threads == 1 or vars(_leader).setdefault("pid", pid) == pid:
        work()
    else:
        _deputy(pid).submit(work).result()


@functools.cache
def _deputy(pid: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(1, "agentsched-attention")

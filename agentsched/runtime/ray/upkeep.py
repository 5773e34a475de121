"""Keeps a private Ray from growing in a long-lived service. By default it remembers every dead worker."""

import os
import re
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

_SETTINGS = {
    "RAY_maximum_gcs_destroyed_actor_cached_count": "16",
    "RAY_maximum_gcs_dead_worker_cached_count": "16",
    "RAY_task_events_report_interval_ms": "0",
    # It closes the files of dead workers only when it has this many open.
    "RAY_LOG_MONITOR_MAX_OPEN_FILES": "16",
}
_SWEEP_S = 10.0
_MOST_LOG_BYTES = 4 << 20
_MOST_PRINTED_BYTES = 64 << 20
"""More, because what a tool has printed may still be on its way to the driver."""
_WORKER_LOG = re.compile(r"(?:worker-|python-core-worker-|event_CORE_WORKER|event_EXPORT_TASK).*?(\d+)\.\w+")


def settings() -> dict[str, str]:
    """Environment variables for Ray. Values that the user has set are kept."""
    return {name: value for name, value in _SETTINGS.items() if name not in os.environ}


@contextmanager
def tidy(logs: Path) -> Iterator[None]:
    done = threading.Event()

    def keep_sweeping() -> None:
        while not done.wait(_SWEEP_S):
            sweep(logs)

    thread = threading.Thread(target=keep_sweeping, name="agentsched-logs", daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def sweep(logs: Path) -> None:
    """Remove the logs of dead workers, once their last lines have been relayed, and empty any large log."""
    relayed_s = time.time() - _SWEEP_S
    for folder, _, names in os.walk(logs):
        for name in names:
            with suppress(OSError):
                found, worker = os.lstat(path := os.path.join(folder, name)), _WORKER_LOG.fullmatch(name)
                if worker and found.st_mtime < relayed_s and not psutil.pid_exists(int(worker[1])):
                    os.unlink(path)
                elif found.st_size > (_MOST_PRINTED_BYTES if name.startswith("worker-") else _MOST_LOG_BYTES):
                    os.truncate(path, 0)

"""The only place that starts Ray, or joins a cluster.

Left to its defaults, Ray asks cloud metadata addresses what machine it is on, even with usage statistics
off, and listens on the routable address. A cluster started here does neither.
"""

import asyncio
import logging
import os
import secrets
import shutil
import socket
import sys
import tempfile
import time
from collections.abc import AsyncIterator, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, asynccontextmanager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from agentsched.core.errors import InputError
from agentsched.host import memory
from agentsched.runtime import processes

_LEAST_STORE_BYTES = 512 << 20
_MOST_STORE_BYTES = 16 << 30


@dataclass(frozen=True)
class Cluster:
    """`restore` is what a worker must set (or, for None, unset) to get the user's environment back."""

    restore: Mapping[str, str | None]


def private_environment(home: Path) -> dict[str, str]:
    """The variables under which a local Ray stays on loopback. `home` must outlive that Ray."""
    # The metadata probe runs only when this file is missing from the home folder.
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")
    (home / ".ray").mkdir(mode=0o700)
    (home / ".ray/auth_token").touch(mode=0o600)
    (home / ".ray/auth_token").write_text(secrets.token_hex(32))
    return {
        "HOME": str(home),
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_AUTH_MODE": "token",
        "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
        "RAY_DISABLE_FAILURE_SIGNAL_HANDLER": "1",  # Or a plain SIGTERM prints a native stack trace.
    }


class _Shared:
    """One cluster for the process, up while anything uses it.

    Only one thread touches it. That thread has to live on: Linux ends Ray's processes when the thread
    that started them ends. Off the main thread, Ray also leaves the program's signal handlers alone.
    """

    def __init__(self) -> None:
        self.thread = ThreadPoolExecutor(1, thread_name_prefix="agentsched-ray")
        self._users = 0
        self._stack = ExitStack()
        self._cluster = Cluster({})

    def acquire(self) -> Cluster:
        self._users += 1
        if self._users == 1:
            self._cluster = self._stack.enter_context(_start())
        return self._cluster

    def release(self) -> None:
        self._users -= 1
        if not self._users:
            self._stack.close()


_shared = _Shared()


@asynccontextmanager
async def connect() -> AsyncIterator[Cluster]:
    """The Ray that this process already uses, or else a private local one that ends with its last user."""
    try:
        yield await asyncio.shield(asyncio.wrap_future(_shared.thread.submit(_shared.acquire)))
    finally:
        await asyncio.shield(asyncio.wrap_future(_shared.thread.submit(_shared.release)))


@contextmanager
def keep_up() -> Iterator[Cluster]:
    """`connect` for code with no event loop."""
    try:
        yield _shared.thread.submit(_shared.acquire).result()
    finally:
        _shared.thread.submit(_shared.release).result()


@contextmanager
def join(address: str) -> Iterator[None]:
    """Be a driver of the cluster whose head is at HOST:PORT. Its token is the user's to supply, as for Ray.

    This starts none of the processes that probe for metadata, and loopback would cut it off from the nodes.
    """
    host, _, port = str(address).rpartition(":")
    # Ray takes some other words as an order to start a cluster, or to join any that it finds.
    if not (host and "/" not in host and port.isdecimal() and 0 < int(port) < 65_536):
        raise InputError(f"the address of a Ray cluster is HOST:PORT, not {address!r}")
    if "ray" in sys.modules and sys.modules["ray"].is_initialized():
        if (current := sys.modules["ray"].get_runtime_context().gcs_address) != address:
            raise InputError(f"this process already uses the Ray cluster at {current}, so not {address}")
        yield
        return
    try:  # Ray itself would keep trying for minutes.
        socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()
    except (OSError, UnicodeError) as error:
        raise InputError(f"cannot reach a Ray cluster at {address}: {error}") from None
    with _environment({"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0"}):
        import ray

        _reread_settings()
        try:
            try:
                ray.init(address=address, log_to_driver=False, logging_level=logging.ERROR)
            except (OSError, RuntimeError, ray.exceptions.RayError) as error:
                raise InputError(f"cannot join the Ray cluster at {address}: {error}") from None
            yield
        finally:
            ray.shutdown()


@contextmanager
def _start() -> Iterator[Cluster]:
    if "ray" in sys.modules and sys.modules["ray"].is_initialized():
        yield Cluster({})
        return
    with ExitStack() as stack:
        # Ray puts sockets in here, and a socket's path holds about 100 characters.
        short = tempfile.gettempdir() if len(tempfile.gettempdir()) <= 20 else "/tmp"
        home = Path(tempfile.mkdtemp(prefix="ags", dir=short))
        stack.callback(shutil.rmtree, home, ignore_errors=True)
        private = private_environment(home)
        cluster = Cluster({"HOME": os.environ.get("HOME")})
        # An inherited token would be shared with whatever else knows it; ours is in `home`.
        with _environment({**private, "RAY_AUTH_TOKEN": None, "RAY_AUTH_TOKEN_PATH": None}):
            import ray

            stack.callback(_reread_settings)
            _reread_settings()
            stack.enter_context(_only_tools_speak())
            before = set(psutil.Process().children())
            daemons: set[psutil.Process] = set()
            stack.callback(_shut_down, daemons)
            try:
                ray.init(
                    address="local",
                    num_cpus=0,  # The scheduler counts the cores; Ray would only prestart idle workers.
                    object_store_memory=_store_bytes(),
                    include_dashboard=False,
                    log_to_driver=True,
                    logging_level=logging.ERROR,
                    _temp_dir=str(home),
                )
            finally:
                started = set(psutil.Process().children()) - before
                daemons.update(child for child in started if processes.mentions(child, str(home)))
        yield cluster


def _store_bytes() -> int:
    """Room for KV caches where shared memory allows it. Only the pages that are written take memory."""
    shared = shutil.disk_usage("/dev/shm").free if os.path.isdir("/dev/shm") else 0
    return max(_LEAST_STORE_BYTES, min(_MOST_STORE_BYTES, shared // 2, memory.available_bytes() // 8))


def _reread_settings() -> None:
    """Ray reads these once, at import, and the program may have imported it before we set them."""
    from ray._private import ray_constants
    from ray._raylet import AuthenticationTokenLoader, Config

    for constant, variable, default in (
        ("ENABLE_RAY_CLUSTER", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", not ray_constants.IS_WINDOWS_OR_OSX),
        ("RAY_ENABLE_UV_RUN_RUNTIME_ENV", "RAY_ENABLE_UV_RUN_RUNTIME_ENV", True),
        ("RAY_DISABLE_FAILURE_SIGNAL_HANDLER", "RAY_DISABLE_FAILURE_SIGNAL_HANDLER", False),
    ):
        setattr(ray_constants, constant, ray_constants.env_bool(variable, default))
    Config.initialize("")
    AuthenticationTokenLoader.instance().reset_cache()


@contextmanager
def _only_tools_speak() -> Iterator[None]:
    """Send what tools print to standard error, and drop Ray's own reports, which go to standard output.

    Those tell at length of each worker that ends, and we report the ones that matter with their request.
    """
    from ray._private import worker

    def relay(batch: Mapping[str, Any]) -> None:
        if str(batch.get("pid")).isdigit():
            print(*batch["lines"], sep="\n", file=sys.stderr)

    worker._worker_logs_enabled = False
    worker.global_worker_stdstream_dispatcher.add_handler("agentsched", relay)
    try:
        yield
    finally:
        worker.global_worker_stdstream_dispatcher.remove_handler("agentsched")
        worker._worker_logs_enabled = True


def _shut_down(daemons: set[psutil.Process]) -> None:
    """`ray.shutdown` returns while its agents and workers are still exiting."""
    import ray

    family = [member for daemon in daemons for member in processes.family(daemon)]
    time.sleep(0.2)  # Ray looks for new lines from workers ten times a second.
    ray.shutdown()
    processes.kill_all(family)


@contextmanager
def _environment(values: Mapping[str, str | None]) -> Iterator[None]:
    saved = {name: os.environ.get(name) for name in values}
    processes.set_environment(values)
    try:
        yield
    finally:
        processes.set_environment(saved)

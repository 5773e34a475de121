"""Plain Ray with no scheduler, for benchmarks to compare against."""

import time
from typing import TypeVar

T = TypeVar("T")


class BareActor:
    """A Ray actor that returns its argument. Make it while a cluster is up."""

    def __init__(self) -> None:
        import ray

        class Echo:
            def echo(self, value: int) -> int:
                return value

        self._get = ray.get
        self._handle = ray.remote(Echo).options(num_cpus=0, enable_task_events=False).remote()

    def blocking_s(self, value: int) -> float:
        start_s = time.perf_counter()
        self._get(self._handle.echo.remote(value))
        return time.perf_counter() - start_s

    async def awaited_s(self, value: int) -> float:
        start_s = time.perf_counter()
        await self._handle.echo.remote(value)
        return time.perf_counter() - start_s


def through_the_store(value: T) -> T:
    """A copy into the object store, and a view of that copy. Call it while a cluster is up."""
    import ray

    stored: T = ray.get(ray.put(value))
    return stored

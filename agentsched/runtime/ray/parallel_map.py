"""Many calls of one pure function on a Ray cluster that is already running."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, TypeVar

from agentsched.core.errors import InputError
from agentsched.host.cores import usable_cores
from agentsched.runtime.ray import ray_instance
from agentsched.runtime.ray.address import ray_is_up

S = TypeVar("S")
T = TypeVar("T")
R = TypeVar("R")


@contextmanager
def on_ray(
    function: Callable[[S, T], R], shared: S, address: str | None, jobs: int | None
) -> Iterator[Callable[[Sequence[T]], Iterator[R]]]:
    """Yields a `map` of `function(shared, item)`, on the cluster at `address` or this process's own."""
    if address is None and not ray_is_up():
        raise InputError("this process uses no Ray cluster: give its address")
    with nullcontext() if address is None else ray_instance.join(address):
        import ray

        # A cluster of ours declares no CPUs, and a task that asked for one would wait for ever.
        free = int(ray.available_resources().get("CPU", 0))
        width = jobs or free or usable_cores()
        task = ray.remote(num_cpus=min(1, free), enable_task_events=False)(function)
        stored = ray.put(shared)
        running: list[Any] = []

        def each(items: Sequence[T]) -> Iterator[R]:
            results = []
            for item in items:
                if len(running) >= width:
                    running[:] = ray.wait(running)[1]
                results.append(task.remote(stored, item))
                running.append(results[-1])
            for result in results:
                try:
                    yield ray.get(result)
                except ray.exceptions.RayTaskError as error:
                    raise error.cause from None
            running.clear()

        try:
            yield each
        finally:
            for result in running:
                ray.cancel(result)

"""The processes of a Ray that we started. All are marked, since its agents outlive a driver's kill -9."""

import asyncio
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import psutil

from agentsched.core.errors import InputError
from agentsched.host.processes import process_marks, process_monitor, trees

_VITAL = ("raylet", "gcs_server")
_LOOK_S = 1.0

vital: dict[str, psutil.Process] = {}
"""By name, those without which no worker starts. Ray would let calls wait for one for ever."""


@contextmanager
def collecting(home: str, found: set[psutil.Process]) -> Iterator[None]:
    """Add to `found` the children that start in the block and name this folder, as they start."""
    mark, me, ended = process_monitor.new_mark(), psutil.Process(), threading.Event()
    before = set(me.children())

    def look() -> None:
        found.update(child for child in set(me.children()) - before if trees.mentions(child, home))
        for member in (member for child in found for member in trees.family(child)):
            process_marks.set_mark(mark, member.pid)

    def keep_looking() -> None:
        while not ended.wait(0.1):
            look()

    (thread := threading.Thread(target=keep_looking, name="agentsched-daemons", daemon=True)).start()
    try:
        yield
    finally:
        ended.set()
        thread.join()
        look()
    vital.update({name: each for each in found if (name := each.as_dict(["name"])["name"]) in _VITAL})


def check() -> None:
    for name, process in list(vital.items()):
        if not trees.alive(process):
            raise InputError(f"Ray's {name} has died, so no worker can start until Ray does again")


@contextmanager
def stopping_if_one_dies() -> Iterator[None]:
    """Cancels the block and raises `InputError`. Workers last some seconds longer, so no request fails."""
    loop, task = asyncio.get_running_loop(), asyncio.current_task()
    assert task is not None
    deaths: list[InputError] = []
    timer: asyncio.TimerHandle

    def look() -> None:
        nonlocal timer
        try:
            check()
            timer = loop.call_later(_LOOK_S, look)
        except InputError as error:
            deaths.append(error)
            task.cancel()

    timer = loop.call_later(_LOOK_S, look)
    try:
        yield
    except asyncio.CancelledError:
        if deaths:
            raise deaths[0] from None
        raise
    finally:
        timer.cancel()

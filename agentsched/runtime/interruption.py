"""Runs a coroutine for a caller that has no event loop to give, and winds it down on a signal.

The first signal cancels it, so that it records its requests and stops its processes. A later one cancels it
again, which ends its wait for agents that are slow to end, and interrupts an agent that blocks the loop.
"""

import asyncio
import math
import signal
import threading
import time
from collections.abc import Awaitable, Coroutine, Iterator
from contextlib import contextmanager, suppress
from typing import Any, Generic, TypeVar

from agentsched.runtime.context import AGENT_TASK

T = TypeVar("T")

_ECHO_S = 1.0
"""One signal often comes twice: through the process group, and from a parent such as `timeout`."""
_LEFTOVERS_S = 1.0
_MOST_TERMINATIONS = 3
"""With this many, the process ends whatever it is doing."""


class Terminated(KeyboardInterrupt):
    """SIGTERM or SIGHUP arrived, and the run was shut down in order."""

    def __init__(self, number: int) -> None:
        super().__init__(signal.Signals(number).name)
        self.number = number

    def take_effect(self) -> None:
        signal.signal(self.number, signal.SIG_DFL)
        signal.raise_signal(self.number)


def wait_for(work: Coroutine[Any, Any, T]) -> T:
    """Works even in a notebook, where this thread already has an event loop.

    After Ctrl-C it raises `KeyboardInterrupt`, and after SIGTERM or SIGHUP `Terminated`.
    """
    run = _Run(work)
    with run.handling_signals():
        if _in_a_loop():
            run.drive_in_a_thread()
        else:
            run.drive()
    if run.interruption is not None:
        raise run.interruption
    return run.task.result()


async def uninterrupted(work: Awaitable[object]) -> None:
    """Run a short clean-up to its end. A cancellation takes effect afterwards."""
    task, cancelled = asyncio.ensure_future(work), False
    while not task.done():
        try:
            await asyncio.wait([task])
        except asyncio.CancelledError:
            cancelled = True
    task.result()
    if cancelled:
        raise asyncio.CancelledError


class _Run(Generic[T]):
    def __init__(self, work: Coroutine[Any, Any, T]) -> None:
        self._loop = asyncio.new_event_loop()
        self.task = self._loop.create_task(work)
        self.interruption: BaseException | None = None
        self._signalled_s = -math.inf
        self._terminations = 0
        self._unheard = 0
        """The signals that the loop has not got round to."""

    @contextmanager
    def handling_signals(self) -> Iterator[None]:
        """A program that handles or ignores a signal itself goes on doing so."""
        usual: dict[int, Any] = {signal.SIGINT: signal.default_int_handler}
        usual |= dict.fromkeys((signal.SIGTERM, signal.SIGHUP), signal.SIG_DFL)
        main = threading.current_thread() is threading.main_thread()
        taken = [number for number, handler in usual.items() if main and signal.getsignal(number) == handler]
        for number in taken:
            signal.signal(number, self._signalled)
        try:
            yield
        finally:
            for number in taken:
                if signal.getsignal(number) == self._signalled:
                    signal.signal(number, usual[number])

    def drive(self) -> None:
        loop = self._loop
        self.task.add_done_callback(lambda _: loop.stop())
        try:
            while not self.task.done():
                try:
                    loop.run_forever()
                except (KeyboardInterrupt, SystemExit) as error:
                    self._stop(error)
                    self._cancel_agents()  # Otherwise the next agent would block the loop too.
            self._tidy(patient=not self.task.cancelled() and self.task.exception() is None)
        finally:
            loop.close()

    def drive_in_a_thread(self) -> None:
        ended = threading.Event()

        def host() -> None:
            try:
                self.drive()
            finally:
                ended.set()

        threading.Thread(target=host, name="agentsched-run").start()
        while not ended.is_set():
            try:
                ended.wait()
            except (KeyboardInterrupt, SystemExit) as error:
                # Another thread cannot be interrupted. It shuts down when its loop next runs.
                if self._unheard:
                    raise
                self._stop(error)

    def _signalled(self, number: int, _: object) -> None:
        if time.monotonic() - self._signalled_s < _ECHO_S:
            return
        self._signalled_s = time.monotonic()
        error = KeyboardInterrupt() if number == signal.SIGINT else Terminated(number)
        if isinstance(error, Terminated):
            self._terminations += 1
            if self._terminations >= _MOST_TERMINATIONS:
                error.take_effect()
        blocked = self._unheard
        self._stop(error)
        if blocked:
            raise error

    def _stop(self, reason: BaseException) -> None:
        if self.interruption is None or isinstance(reason, Terminated):
            self.interruption = reason
        self._unheard += 1
        with suppress(RuntimeError):  # The loop has closed.
            self._loop.call_soon_threadsafe(self._cancel)

    def _cancel(self) -> None:
        if self._unheard:
            self._unheard = 0
            self.task.cancel()

    def _cancel_agents(self) -> None:
        self._cancel()  # Cancel the run first, so that the driver admits no new requests.
        for task in asyncio.all_tasks(self._loop):
            if task.get_name() == AGENT_TASK:
                task.cancel()

    def _tidy(self, patient: bool) -> None:
        """Clean up as `asyncio.run` does, but after an interruption do not wait for slow tasks."""

        async def finish() -> None:
            if others := asyncio.all_tasks() - {asyncio.current_task()}:
                for task in others:
                    task.cancel()
                await asyncio.wait(others)
            await self._loop.shutdown_asyncgens()
            if patient:
                await self._loop.shutdown_default_executor()

        finishing = self._loop.create_task(finish())
        finishing.add_done_callback(lambda _: self._loop.stop())
        deadline_s, before = time.monotonic() + (math.inf if patient else _LEFTOVERS_S), self.interruption
        while not finishing.done() and time.monotonic() < deadline_s and self.interruption is before:
            self._loop.call_later(0.1, self._loop.stop)
            self._loop.run_forever()


def _in_a_loop() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True

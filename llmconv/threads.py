"""Threads that have all stopped by the time that an interrupted run clears up after them."""

import signal
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, TypeVar

Result = TypeVar("Result")


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Holds back Ctrl-C and SIGTERM until the block ends. Only the main thread ever sees them."""
    arrived: list[int] = []
    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    handlers = {number: handler for number in numbers if callable(handler := signal.getsignal(number))}
    try:
        for number in handlers:
            signal.signal(number, lambda received, frame: arrived.append(received))
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        if arrived:
            signal.raise_signal(arrived[0])


class Pool(ThreadPoolExecutor):
    """A pool whose threads never outlive its `with` block. Leaving the block drops the tasks that have not begun.

    A plain pool notes a new thread only once it has started, so an interrupt in between leaves a thread that nothing
    waits for. An interrupt also cuts its final wait short.
    """

    def __init__(self, threads: int) -> None:
        super().__init__(threads)
        self._leaving = False

    def submit(self, task: Callable[..., Result], /, *arguments: Any, **keywords: Any) -> "Future[Result]":
        with uninterrupted():
            return super().submit(task, *arguments, **keywords)

    def stop_if_cancelled(self) -> None:
        """For a long task to call now and then. It ends the task if the block is being left."""
        if self._leaving:
            raise CancelledError

    def __exit__(self, *exception: object) -> None:
        with uninterrupted():
            self._leaving = True
            self.shutdown(cancel_futures=True)

"""Work ahead on threads that never delay Ctrl-C."""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError, Future, wait
from functools import partial
from queue import SimpleQueue
from typing import Any, Self, TypeVar

from gramlet._util import system

Item = TypeVar("Item")
Result = TypeVar("Result")

_thread = threading.local()


class InterruptibleFuture(Future[Result]):
    def result(self, timeout: float | None = None) -> Result:
        while timeout is None and system.LONGEST_WAIT and not self.done():
            wait([self], system.LONGEST_WAIT)
        return super().result(timeout)


class Workers:
    """A pool that exits at once. A ThreadPoolExecutor would wait for each thread's timeout."""

    def __init__(self, threads: int) -> None:
        self._threads, self._unstarted = threads, iter(range(threads))
        self._tasks: SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = SimpleQueue()
        self.dismissed = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.dismissed = True
        for _ in range(self._threads):
            self._tasks.put(None)

    def submit(self, work: Callable[[], Result]) -> Future[Result]:
        if self.dismissed:
            raise CancelledError
        if next(self._unstarted, None) is not None:
            threading.Thread(target=self._serve, daemon=True).start()
        self._tasks.put((work, future := InterruptibleFuture[Result]()))
        return future

    def _serve(self) -> None:
        _thread.workers = self
        while task := self._tasks.get():
            self._run(*task)
            del task  # an idle thread must not hold a result

    def _run(self, work: Callable[[], Result], future: Future[Result]) -> None:
        try:
            if self.dismissed:
                raise CancelledError
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)


def is_dismissed() -> bool:
    """Whether this thread belongs to a `Workers` pool that has exited."""
    return hasattr(_thread, "workers") and _thread.workers.dismissed


def map_ahead(
    work: Callable[[Item], Result], items: Iterable[Item], threads: int, ahead: int
) -> Iterator[Result]:
    """Yield the results in order. A pool's own `map` would start every item at once, and hold all results."""
    started: deque[Future[Result]] = deque()
    with Workers(threads) as workers:
        for item in items:
            started.append(workers.submit(partial(work, item)))
            if len(started) > ahead:
                yield started.popleft().result()
        while started:
            yield started.popleft().result()

"""Reading ahead, on threads that never hold up Ctrl-C."""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from queue import SimpleQueue
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

_worker = threading.local()


def map_ahead(
    work: Callable[[Item], Result], items: Iterable[Item], threads: int, ahead: int
) -> Iterator[Result]:
    """Results in order. A caller that leaves early does not wait for the work that is under way.

    A ThreadPoolExecutor would: it joins its threads, even at exit, and one may be deep in a timeout.
    """
    waiting: SimpleQueue[tuple[Item, Future[Result]] | None] = SimpleQueue()
    started: deque[Future[Result]] = deque()
    left = threading.Event()

    def serve() -> None:
        _worker.left = left
        while (task := waiting.get()) and not left.is_set():
            item, future = task
            try:
                future.set_result(work(item))
            except BaseException as error:
                future.set_exception(error)
            del task, future  # an idle thread must not hold a result

    try:
        for number, item in enumerate(items):
            if number < threads:
                threading.Thread(target=serve, daemon=True).start()
            started.append(Future())
            waiting.put((item, started[-1]))
            if len(started) > ahead:
                yield started.popleft().result()
        while started:
            yield started.popleft().result()
    finally:
        left.set()
        for _ in range(threads):
            waiting.put(None)


def is_abandoned() -> bool:
    """Whether this thread works for a `map_ahead` whose caller has left."""
    return hasattr(_worker, "left") and _worker.left.is_set()

"""Thread-parallel maps that preserve order and bound the number of items in memory."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from itertools import chain, islice
from threading import Thread

import torch


def map_ahead[Item, Result](
    function: Callable[[Item], Result],
    items: Iterable[Item],
    thread_count: int,
    get_prefetch_count: Callable[[], int],
    initializer: Callable[[], None] | None = None,
) -> Iterator[Result]:
    """Like `Executor.map`, but at most `get_prefetch_count()` items ahead of the consumer."""
    if not thread_count:
        yield from map(function, items)
        return
    pool = ThreadPoolExecutor(thread_count, initializer=initializer)
    results: deque[Callable[[], Result]] = deque()
    try:
        for item in items:
            try:
                results.append(pool.submit(function, item).result)
            except RuntimeError:  # executors shut down when the main thread exits, but the calling thread may continue
                results.append(partial(function, item))
            while len(results) > get_prefetch_count():
                yield results.popleft()()
        while results:
            yield results.popleft()()
    finally:
        pool.shutdown(cancel_futures=True)


def map_in_background[Item, Result](function: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """Map in one worker thread, while the caller produces items and consumes results.

    A single item stays in the caller's thread, where cuDNN has cached its plans from earlier calls.
    """
    items = iter(items)
    first_items = list(islice(items, 2))
    yield from map_ahead(function, chain(first_items, items), len(first_items) // 2, lambda: 2)


def map_with_partitioned_threads[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], max_workers: int
) -> Iterator[Result]:
    """Divide torch's CPU threads among up to `max_workers` worker threads, each of which processes one item at a time.

    That is faster than all threads sharing each operation: they do not wait for each other, and none idles during
    serial steps such as NMS. The last items, if fewer than the workers, run sequentially on all threads.
    """
    thread_count = torch.get_num_threads()
    worker_count = max(count for count in range(1, max_workers + 1) if thread_count % count == 0)
    if worker_count == 1:
        yield from map(function, items)
        return
    pending: list[Item] = []

    def iterate_full_rounds() -> Iterator[Item]:
        for item in items:
            pending.append(item)
            if len(pending) == worker_count:
                yield from pending
                pending.clear()

    yield from map_ahead(
        function,
        iterate_full_rounds(),
        worker_count,
        lambda: 2 * worker_count,
        partial(_set_local_thread_count, thread_count // worker_count, thread_count),
    )
    yield from map(function, pending)


@contextmanager
def defer_errors[Item](items: Iterable[Item]) -> Iterator[Iterator[Item]]:
    """An exception from `items` ends the iteration and is raised after the block, so that pending work completes."""
    errors: list[Exception] = []

    def iterate_until_error() -> Iterator[Item]:
        try:
            yield from items
        except Exception as error:
            errors.append(error)

    yield iterate_until_error()
    if errors:
        raise errors[0]


def _set_local_thread_count(local_count: int, thread_count: int) -> None:
    """Set torch's thread count for this thread alone."""
    torch.get_num_threads()  # a thread's first call adopts the process's default, which must not happen later
    torch.set_num_threads(local_count)
    # That also changed the process default, which only another thread can restore.
    restore = Thread(target=torch.set_num_threads, args=(thread_count,))
    restore.start()
    restore.join()

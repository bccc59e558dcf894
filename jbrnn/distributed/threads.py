"""Work in threads that stay ahead of its user, such as reading the next batches of a stream."""

import collections
import concurrent.futures
import os
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

import jax

T = TypeVar("T")
U = TypeVar("U")

_THREADS = min(16, os.cpu_count() or 1)
_MOST_WAITING = 2 * _THREADS  # With fewer, one slow item leaves threads idle.


def map_ahead(work: Callable[[T], U], items: Iterable[T]) -> Iterator[U]:
    """Yields `work(item)` for each item in order, from threads that stay a few items ahead."""
    uses_x64 = jax.enable_x64.value  # As a context, it holds in the caller's thread only.

    def in_thread(item: T) -> U:
        with jax.enable_x64(uses_x64):
            return work(item)

    with concurrent.futures.ThreadPoolExecutor(_THREADS) as pool:
        waiting: collections.deque[concurrent.futures.Future[U]] = collections.deque()
        for item in items:
            waiting.append(pool.submit(in_thread, item))
            if len(waiting) > _MOST_WAITING:
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()

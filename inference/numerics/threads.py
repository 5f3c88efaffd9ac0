"""Threads for compiled functions that release the interpreter's lock, and BLAS held to one thread."""

import os
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, suppress
from functools import cache
from itertools import pairwise
from typing import Any

import numba
from threadpoolctl import ThreadpoolController

_WORTH_A_THREAD = 5e6  # operations; starting and joining threads takes about as long as a tenth of these
LEAST_SHARED = 2e6  # the same for threads that are already waiting


def map_in_threads[Item, Result](
    function: Callable[[Item], Result], items: Sequence[Item], operations: float
) -> list[Result]:
    """Apply ``function`` to independent ``items``, on up to ``NUMBA_NUM_THREADS`` threads where that pays.

    ``operations`` is a rough count of the arithmetic in all the items together. The threads last for one
    call, so a process may fork, and may call this from several threads of its own.
    """
    threads = min(numba.config.NUMBA_NUM_THREADS, len(items))
    if threads < 2 or operations < _WORTH_A_THREAD:
        return [function(item) for item in items]
    with ThreadPoolExecutor(threads) as pool:
        return list(pool.map(function, items))


def share(work: Callable[[int, int], None], size: int, threads: int, operations: float) -> None:
    """Call ``work(start, stop)`` on ranges that cover ``size`` items, which take ``operations`` in all.

    Threads take ranges as they come free, so that one with no core to run on holds nothing up. They outlast
    the call, which makes this pay for shorter work than :func:`map_in_threads` does.
    """
    threads = min(threads, size, int(2 * operations / LEAST_SHARED))
    if threads < 2:
        return work(0, size)
    count = min(4 * threads, size)
    ranges = deque(pairwise(size * part // count for part in range(count + 1)))

    def take_ranges() -> None:
        with suppress(IndexError):
            while True:
                work(*ranges.popleft())

    others = [_pool(os.getpid()).submit(take_ranges) for _ in range(threads - 1)]
    take_ranges()
    for other in others:
        if not other.cancel():
            other.result()


@cache
def _pool(process: int) -> ThreadPoolExecutor:
    """One for each process, because a forked child inherits a pool without its threads."""
    return ThreadPoolExecutor(thread_name_prefix="driftbayes")


@cache
def _libraries() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")


def one_blas_thread() -> AbstractContextManager[Any]:
    """Return a context in which results do not depend on how many threads BLAS is allowed."""
    return _libraries().limit(limits=1)

"""Threads for compiled functions that release the interpreter's lock, and BLAS held to one thread."""

import os
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from contextvars import ContextVar
from functools import cache
from itertools import pairwise
from typing import Any

import numba
from threadpoolctl import ThreadpoolController

LEAST_SHARED = 2e6  # operations; waking a thread takes about as long as a tenth of these
_LONGEST_RANGE = 2e8  # operations, which take about a tenth of a second

on_progress: ContextVar[Callable[[], None]] = ContextVar("on_progress", default=lambda: None)
"""What :func:`share` calls, in its caller's thread, after each piece of work."""


def share(work: Callable[[int, int], None], size: int, threads: int, operations: float) -> None:
    """Call ``work(start, stop)`` on ranges that cover ``size`` items, which take ``operations`` in all.

    Threads take ranges as they come free, so that one with no core to run on holds nothing up. They belong
    to one pool that outlasts the call. The caller works too, so calls may nest and may come from many
    threads. Compiled code cannot be interrupted, so a range is short, and an error abandons the rest.
    """
    threads = max(min(threads, size, int(2 * operations / LEAST_SHARED)), 1)
    count = min(max(4 * threads if threads > 1 else 1, int(operations / _LONGEST_RANGE)), size)
    ranges: deque[tuple[int, int] | None] = deque(
        pairwise(size * part // max(count, 1) for part in range(count + 1))
    )
    ranges.extend([None] * threads)  # each thread stops at one of these

    def take_ranges() -> None:
        while bounds := ranges.popleft():
            work(*bounds)
            on_progress.get()()

    others = [_pool(os.getpid()).submit(take_ranges) for _ in range(threads - 1)]
    try:
        take_ranges()
    except BaseException:
        ranges.extendleft([None] * threads)
        raise
    for other in others:
        if not other.cancel():
            other.result()


def share_items[Item, Result](
    function: Callable[[Item], Result], items: Sequence[Item], operations: float
) -> list[Result]:
    """Return ``function`` of each of ``items``, by :func:`share` on up to ``NUMBA_NUM_THREADS`` threads."""
    results: list[Any] = [None] * len(items)

    def work(start: int, stop: int) -> None:
        results[start:stop] = [function(item) for item in items[start:stop]]

    share(work, len(items), numba.config.NUMBA_NUM_THREADS, operations)
    return results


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

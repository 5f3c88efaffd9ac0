"""Threads for compiled functions that release the interpreter's lock, and BLAS held to one thread."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from functools import cache
from typing import Any

import numba
from threadpoolctl import ThreadpoolController

_WORTH_A_THREAD = 5e6  # operations; starting and joining threads takes about as long as a tenth of these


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


@cache
def _libraries() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")


def one_blas_thread() -> AbstractContextManager[Any]:
    """Return a context in which results do not depend on how many threads BLAS is allowed."""
    return _libraries().limit(limits=1)

"""Linear algebra on one thread: the order of a sum, and so its last bit, depends on the number of threads."""

from contextlib import AbstractContextManager
from functools import cache
from typing import Any

from threadpoolctl import ThreadpoolController


@cache
def _libraries() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")


def one_blas_thread() -> AbstractContextManager[Any]:
    """Return a context in which results do not depend on how many threads BLAS is allowed."""
    return _libraries().limit(limits=1)

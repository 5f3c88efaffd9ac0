"""One caller at a time for the objects that change: filters and classifiers."""

import threading
import weakref
from collections.abc import Callable
from functools import wraps
from typing import Any, Concatenate

# Kept beside the objects and not in them, so that copies, clones and pickles need not know of it.
_LOCKS: weakref.WeakKeyDictionary[Any, threading.RLock] = weakref.WeakKeyDictionary()


def exclusive[Owner, **Arguments, Result](
    method: Callable[Concatenate[Owner, Arguments], Result],
) -> Callable[Concatenate[Owner, Arguments], Result]:
    """Make a method wait until no other thread is inside such a method of the same object."""

    @wraps(method)
    def locked(self: Owner, /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        with _LOCKS.get(self) or _LOCKS.setdefault(self, threading.RLock()):
            return method(self, *args, **kwargs)

    return locked

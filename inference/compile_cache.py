"""Keeps Numba's cache from serving stale code.

Numba stamps a cached function with its own file alone, yet compiles into it the functions that it calls and
the constants that it reads. So after an upgrade that changed only those, it would run the old ones. Here the
stamp of each of the library's functions covers all that its module has imported from the library.
"""

import errno
import hashlib
import sys
from collections.abc import Iterator
from functools import cache
from numbers import Number
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
from numba.core.caching import CacheImpl

_LIBRARY = __name__.partition(".")[0] + "."


def stamp(module: str) -> str:
    """Return a digest of a module's source, of the constants in it, and likewise of what it imports."""
    digest = hashlib.sha256()
    reached, waiting = {module}, [module]
    while waiting:
        current = sys.modules[waiting.pop()]
        digest.update(_source_digest(str(current.__file__)))
        if hasattr(current, "__path__"):  # a package's names arrive lazily, so its whole folder stands for it
            continue
        for name, value in vars(current).items():
            if name.isupper():
                digest.update(b"".join(_constant_bytes(value)))
            origin = value.__name__ if isinstance(value, ModuleType) else getattr(value, "__module__", None)
            if isinstance(origin, str) and origin.startswith(_LIBRARY) and origin not in reached:
                reached.add(origin)
                waiting.append(origin)
    return digest.hexdigest()


@cache
def _source_digest(file: str) -> bytes:
    path = Path(file)
    sources = sorted(path.parent.glob("*.py")) if path.name == "__init__.py" else [path]
    return hashlib.sha256(b"".join(source.read_bytes() for source in sources)).digest()


def _constant_bytes(value: Any) -> Iterator[bytes]:
    """Yield the parts of a value that Numba could compile in."""
    if isinstance(value, tuple):
        for item in value:
            yield from _constant_bytes(item)
    elif isinstance(value, np.ndarray) and not value.dtype.hasobject:
        yield value.tobytes()
    elif isinstance(value, Number | str):
        yield repr(value).encode()


class _Locator:
    """Finds a folder as Numba does, and replaces the stamp. Other libraries' functions are left alone."""

    @classmethod
    def from_function(cls, function: Any, file: str) -> Any:
        if not (function.__module__ or "").startswith(_LIBRARY) or not Path(file).is_file():
            return None
        for other in CacheImpl._locator_classes:
            if other is not cls and (locator := other.from_function(function, file)) is not None:
                locator.get_source_stamp = lambda: stamp(function.__module__)
                return locator
        cure = "compiled code cannot be kept anywhere. Set NUMBA_CACHE_DIR to a folder that can be written"
        raise OSError(errno.EROFS, cure, str(Path(file).parent))


def install() -> None:
    """Stamp every function that is declared from now on."""
    CacheImpl._locator_classes.insert(0, _Locator)

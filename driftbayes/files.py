"""Writing files so that a crash or a full disk leaves the old file or the new one, and never a part."""

import errno
import os
import shutil
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """Open a file that takes the place of ``path``, durably, if the block ends without an error."""
    given = Path(path)
    if given.exists() and not given.is_file():  # /dev/null or a named pipe must stay what it is
        with given.open("wb") as device:
            yield device
        return
    target = given.resolve()
    partial = target.with_name(f".{target.name}.{os.getpid()}-{threading.get_native_id()}.partial")
    try:
        with partial.open("wb") as file:
            if target.exists():
                shutil.copymode(target, partial)
            yield file
            file.flush()
            os.fsync(file.fileno())
        rename(partial, target)
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), str(path)) from error
    finally:
        with suppress(OSError):
            partial.unlink()


def rename(source: Path, target: Path) -> None:
    """Put ``source`` in the place of ``target``; durably, unless it is a network share that cannot."""
    source.replace(target)
    if os.name != "posix":
        return
    folder = os.open(target.parent, os.O_RDONLY)
    try:
        os.fsync(folder)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):
            raise OSError(error.errno, error.strerror, str(target)) from error
    finally:
        os.close(folder)


def remove_partial_files(path: Path) -> None:
    """Remove what killed processes left while replacing ``path``. Call it only when no other is writing."""
    target = path.resolve()
    for sibling in target.parent.glob("*.partial"):
        if sibling.stem.rpartition(".")[0] == f".{target.name}":
            sibling.unlink(missing_ok=True)

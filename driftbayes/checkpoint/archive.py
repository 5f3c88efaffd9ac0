"""A tree of plain values as a file that executes no code.

A checkpoint is a zip archive of ``manifest.json`` and one ``.npy`` file for each data type, in which all
arrays of that type lie end to end. ``docs/checkpoints.md`` describes it in full.
"""

import io
import json
import math
import operator
import os
import tokenize
import zipfile
import zlib
from functools import cache
from typing import Any

import numpy as np

import driftbayes
from driftbayes.files import replacing

FORMAT_VERSION = 3
_MOST_EXPANSION = 20  # checkpoints are not compressed, but someone may have zipped one again

type Tree = dict[str, Any]
"""Dictionaries and lists whose leaves are None, booleans, numbers, text or numeric arrays."""

type PathLike = str | os.PathLike[str]


class CheckpointError(ValueError):
    """A checkpoint cannot be written or read.

    Examples
    --------
    >>> try:
    ...     db.load("absent.ckpt")
    ... except db.CheckpointError as error:
    ...     print(error)
    Cannot open absent.ckpt: No such file or directory.
    """


def write_manifest(path: PathLike, manifest: Tree) -> None:
    """Write ``manifest`` and the arrays in it, atomically and durably."""
    pools: dict[str, list[Any]] = {}
    sizes: dict[str, int] = {}
    name_of = cache(lambda dtype: dtype.name)  # NumPy works it out anew each time

    def set_aside(value: Any) -> Any:
        if isinstance(value, np.generic):
            return value.item()
        if not isinstance(value, np.ndarray) or value.dtype.hasobject:
            what = "an array of objects" if isinstance(value, np.ndarray) else f"a {type(value).__name__}"
            raise CheckpointError(f"Cannot save {path}: a checkpoint holds numbers and text, not {what}.")
        # The layout is kept because it decides the order of sums, and so the last bits of later results.
        order: Any = "F" if np.isfortran(value) else "C"
        pool = name_of(value.dtype)
        start = sizes.get(pool, 0)
        pools.setdefault(pool, []).append(value.ravel(order))
        sizes[pool] = start + value.size
        return {"$array": pool, "start": start, "shape": value.shape, "order": order}

    text = json.dumps(current_header() | manifest, default=set_aside, separators=(",", ":"))
    try:
        with replacing(path) as file, zipfile.ZipFile(file, "w") as archive:
            archive.writestr(zipfile.ZipInfo("manifest.json"), text)
            for pool, pieces in pools.items():
                with archive.open(zipfile.ZipInfo(f"{pool}.npy"), "w", force_zip64=True) as member:
                    np.save(member, np.concatenate(pieces), allow_pickle=False)
    except OSError as error:
        raise CheckpointError(
            f"Cannot save {path}: {error.strerror}. Any earlier checkpoint there is unharmed."
        ) from error


def read_manifest(path: PathLike) -> Tree:
    """Return a checkpoint's manifest with its arrays in place, having checked its format and checksums."""
    try:
        file = open(path, "rb")  # noqa: SIM115 (a failure to open is told apart from damage)
    except OSError as error:
        raise CheckpointError(f"Cannot open {path}: {error.strerror}.") from error
    try:
        with file, zipfile.ZipFile(file) as archive:
            unpacked = sum(member.file_size for member in archive.infolist())
            if unpacked > max(_MOST_EXPANSION * os.fstat(file.fileno()).st_size, 1 << 24):
                raise ValueError("it unpacks to far more than its size")
            text = archive.read("manifest.json")
            _check_header(json.loads(text), path)
            pools: dict[str, Any] = {}
            unread: dict[str, int] = {}

            def fetch(node: Tree) -> Any:
                if "$array" not in node:
                    return node
                pool, start, shape = node["$array"], node["start"], node["shape"]
                if pool not in pools:
                    pools[pool] = _flat_array(archive.read(f"{pool}.npy"))
                    unread[pool] = len(pools[pool])
                size = math.prod(map(operator.index, shape))
                unread[pool] -= size  # each value belongs to one array, so memory is bounded by the file
                if unread[pool] < 0 or min(start, *shape, 0) < 0:
                    raise ValueError("its arrays are larger than its data")
                return pools[pool][start : start + size].copy().reshape(shape, order=node["order"])

            return json.loads(text, object_hook=fetch)
    except CheckpointError:
        raise
    except (
        zipfile.BadZipFile,
        zlib.error,
        EOFError,
        OSError,
        RuntimeError,
        LookupError,
        TypeError,
        ValueError,
        ArithmeticError,
        SyntaxError,
        tokenize.TokenError,
    ) as error:
        raise CheckpointError(
            f"{path} is damaged, cut short, or not a checkpoint ({error}). Restore a copy of it."
        ) from error


def _flat_array(npy: bytes) -> Any:
    """Return the values that a ``.npy`` file really has, whatever its header claims. Objects are refused."""
    np.lib.format.read_magic(file := io.BytesIO(npy))
    dtype = np.lib.format.read_array_header_1_0(file)[2]
    return np.frombuffer(npy, dtype, offset=file.tell())


def check_format(header: Tree, source: PathLike) -> None:
    """Refuse what a later version wrote."""
    if header["format"] > FORMAT_VERSION:
        raise CheckpointError(
            f"{source} has format {header['format']}, from driftbayes {header.get('written_by')}. "
            f"This version reads up to format {FORMAT_VERSION}: upgrade driftbayes."
        )


def current_header() -> Tree:
    """Return the entries that say how, and by what, a tree was written."""
    return {"format": FORMAT_VERSION, "written_by": driftbayes.__version__}


def _check_header(manifest: Tree, path: PathLike) -> None:
    check_format(manifest, path)
    if not {"kind", "content"} <= manifest.keys():
        raise ValueError("the manifest is incomplete")

"""Saving and loading, in a format that executes no code.

A checkpoint is a zip archive of ``manifest.json`` and one ``.npy`` file for each data type, in which all
arrays of that type lie end to end. ``docs/checkpoints.md`` describes it in full.
"""

import io
import json
import math
import os
import zipfile
import zlib
from collections.abc import Mapping
from functools import cache
from typing import Any, Self, get_origin

import cattrs
import numpy as np

import driftbayes
from driftbayes.files import replacing

FORMAT_VERSION = 1
KINDS = ("DriftClassifier", "DriftGPClassifier", "GPClassifier", "KalmanParticleClassifier", "ParticleFilter")
_STREAMS = "streams"  # the kind that holds one classifier for each stream

type Tree = dict[str, Any]
"""Dictionaries and lists whose leaves are None, booleans, numbers, text or numeric arrays."""

type _Path = str | os.PathLike[str]


def _is_array(hint: Any) -> bool:
    origin = get_origin(hint)
    return np.ndarray in (hint, origin, get_origin(getattr(origin, "__value__", None)))


converter = cattrs.Converter()
"""Turns frozen dataclasses of arrays into trees (``unstructure``) and back (``structure``)."""
converter.register_structure_hook_func(_is_array, lambda value, _: value)


class CheckpointError(ValueError):
    """A checkpoint cannot be written or read."""


class Checkpointable:
    """Gives ``save`` and ``load`` to a class that can turn itself into a tree and back."""

    def _to_tree(self) -> Tree:
        raise NotImplementedError

    @classmethod
    def _from_tree(cls, tree: Tree, **code: Any) -> Self:
        raise NotImplementedError

    def save(self, path: _Path) -> None:
        """Write a checkpoint that :func:`driftbayes.load` opens. If this fails, an older one is unharmed."""
        write_manifest(path, pack(self))

    @classmethod
    def load(cls, path: _Path, **code: Any) -> Self:
        """Open a checkpoint of just this class. This is how a subclass of your own is loaded."""
        manifest = read_manifest(path)
        if manifest["kind"] != _kind(cls):
            raise CheckpointError(f"{path} holds a {manifest['kind']}, not a {_kind(cls)}.")
        return _restore(cls, manifest, path, code)


def load(path: _Path, **code: Any) -> Any:
    """Open a checkpoint written by ``save`` or by ``driftbayes classify --state``.

    Parameters
    ----------
    path : str or path
    **code
        A checkpoint holds no code, so that is given again: ``model=`` for a ``ParticleFilter``, and
        ``kernel=`` for a kernel of your own.

    Returns
    -------
    The object that was saved, or for ``--stream-id`` a dictionary from each stream's name to its classifier.

    Raises
    ------
    CheckpointError
        If the file is unreadable, damaged or of a newer format.

    Examples
    --------
    >>> clf.save("instrument.ckpt")
    >>> db.load("instrument.ckpt").update(X)
    """
    return unpack(read_manifest(path), path, **code)


def pack(saved: Checkpointable | Mapping[str, Checkpointable]) -> Tree:
    """Return the manifest of an object, or of one object for each stream."""
    if isinstance(saved, Mapping):
        return {"kind": _STREAMS, "content": [{"name": name} | pack(one) for name, one in saved.items()]}
    return {"kind": _kind(type(saved)), "content": saved._to_tree()}


def unpack(manifest: Tree, path: _Path, **code: Any) -> Any:
    """Undo :func:`pack`. Only the library's own classes are looked up: a file never chooses an import."""
    kind = manifest["kind"]
    if kind == _STREAMS:
        return {stream["name"]: unpack(stream, path, **code) for stream in manifest["content"]}
    if kind not in KINDS:
        raise CheckpointError(
            f"{path} holds a {kind}, which is not one of this library's classes. "
            "Import that class and call its own load(path)."
        )
    return _restore(getattr(driftbayes, kind), manifest, path, code)


def _kind(cls: type) -> str:
    ours = cls.__name__ in KINDS and cls is getattr(driftbayes, cls.__name__)
    return cls.__name__ if ours else f"subclass {cls.__name__}"


def _restore(cls: Any, manifest: Tree, path: _Path, code: dict[str, Any]) -> Any:
    try:
        return cls._from_tree(manifest["content"], **code)
    except (LookupError, TypeError, AttributeError, cattrs.BaseValidationError) as error:
        raise CheckpointError(f"{path} cannot be restored as a {cls.__name__}: {error!r}.") from error


def write_manifest(path: _Path, manifest: Tree) -> None:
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

    header = {"format": FORMAT_VERSION, "written_by": driftbayes.__version__}
    text = json.dumps(header | manifest, default=set_aside, separators=(",", ":"))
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


def read_manifest(path: _Path) -> Tree:
    """Return a checkpoint's manifest with its arrays in place, having checked its format and checksums."""
    try:
        file = open(path, "rb")  # noqa: SIM115 (a failure to open is told apart from damage)
    except OSError as error:
        raise CheckpointError(f"Cannot open {path}: {error.strerror}.") from error
    try:
        with file, zipfile.ZipFile(file) as archive:
            text = archive.read("manifest.json")
            _check_format(json.loads(text), path)
            pools: dict[str, Any] = {}

            def fetch(node: Tree) -> Any:
                if "$array" not in node:
                    return node
                pool, start, shape = node["$array"], node["start"], node["shape"]
                if pool not in pools:
                    pools[pool] = np.load(io.BytesIO(archive.read(f"{pool}.npy")), allow_pickle=False)
                return (
                    pools[pool][start : start + math.prod(shape)].copy().reshape(shape, order=node["order"])
                )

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
    ) as error:
        raise CheckpointError(
            f"{path} is damaged, cut short, or not a checkpoint ({error}). Restore a copy of it."
        ) from error


def _check_format(manifest: Tree, path: _Path) -> None:
    if manifest["format"] > FORMAT_VERSION:
        raise CheckpointError(
            f"{path} has format {manifest['format']}, from driftbayes {manifest.get('written_by')}. "
            f"This version reads up to format {FORMAT_VERSION}: upgrade driftbayes."
        )
    if not {"kind", "content"} <= manifest.keys():
        raise ValueError("the manifest is incomplete")

"""``save``, ``load`` and pickling, all by way of the same trees."""

import importlib
from collections.abc import Collection, Mapping
from typing import Any, Protocol, Self

import driftbayes
from driftbayes.locks import exclusive

from .archive import (
    CheckpointError,
    PathLike,
    Tree,
    check_format,
    current_header,
    read_manifest,
    write_manifest,
)

_SCHEMA_FILES = {
    "DriftClassifier": "drift",
    "DriftGPClassifier": "drift_gp",
    "GPClassifier": "gp",
    "KalmanParticleClassifier": "kalman_particle",
    "ParticleFilter": "particle_filter",
}
KINDS = tuple(_SCHEMA_FILES)
_STREAMS = "streams"  # the kind that holds one classifier for each stream
_PICKLED = "driftbayes checkpoint"  # the key of a pickle's tree, which no attribute can have


class Schema(Protocol):
    """What a kind's file in this package provides."""

    ATTRIBUTES: Collection[str]
    """The attributes that the tree stands for. A pickle holds any others, such as arguments, as they are."""

    def write(self, saved: Any, with_code: bool) -> Tree:
        """Return the tree in the current format. Only ``with_code``, for a pickle, may it hold objects."""

    def migrate(self, tree: Tree, version: int) -> Tree:
        """Bring a tree of format ``version`` to the current format. It may be changed in place."""

    def read(self, cls: Any, tree: Tree, code: dict[str, Any]) -> Any:
        """Return a ``cls`` from a tree in the current format, and the code that was passed to ``load``."""

    def from_release(self, attributes: dict[str, Any]) -> tuple[Tree | None, dict[str, Any]]:
        """Split what version 0.1.0 pickled into a format-1 tree, if it was fitted, and other attributes."""


class Checkpointable:
    """Gives ``save``, ``load`` and pickling to each of ``KINDS``, and to their subclasses."""

    @exclusive
    def save(self, path: PathLike) -> None:
        """Write a checkpoint that :func:`driftbayes.load` opens. If this fails, an older one is unharmed.

        Parameters
        ----------
        path : str or path
            The file to write or replace.

        Raises
        ------
        CheckpointError
            If the file cannot be written.

        Examples
        --------
        >>> clf = db.KalmanParticleClassifier().fit([[0.0], [1.0], [5.0], [6.0]], ["a", "a", "b", "b"])
        >>> clf.save("instrument.ckpt")
        """
        write_manifest(path, pack(self))

    @classmethod
    def load(cls, path: PathLike, **code: Any) -> Self:
        """Open a checkpoint of just this class. This is how a subclass of your own is loaded.

        Parameters
        ----------
        path : str or path
            A file that ``save`` wrote.
        **code
            As for :func:`driftbayes.load`.

        Returns
        -------
        object
            An instance of this class, as it was when it was saved.

        Raises
        ------
        CheckpointError
            If the file is unreadable, damaged, of a newer format or of another class.

        Examples
        --------
        >>> class Mine(db.KalmanParticleClassifier):
        ...     pass
        >>> Mine().fit([[0.0], [1.0], [5.0], [6.0]], ["a", "a", "b", "b"]).save("mine.ckpt")
        >>> Mine.load("mine.ckpt").predict([[5.5]]).tolist()
        ['b']
        """
        manifest = read_manifest(path)
        if manifest["kind"] != _kind(cls):
            raise CheckpointError(f"{path} holds a {manifest['kind']}, not a {_kind(cls)}.")
        return _restore(cls, manifest, path, code)

    def __getstate__(self) -> dict[str, Any]:
        schema = _schema(type(self))
        others = {name: value for name, value in vars(self).items() if name not in schema.ATTRIBUTES}
        content = schema.write(self, True) if len(others) < len(vars(self)) else None
        return others | {_PICKLED: current_header() | {"content": content}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        others, base = dict(state), _library_class(type(self))
        if (manifest := others.pop(_PICKLED, None)) is None:
            content, others = _schema(base).from_release(others)
            manifest = {"format": 1, "content": content}
        check_format(manifest, "This pickle")
        # Built as the library's class: a subclass's constructor is not run, and newer arguments get defaults.
        built = base() if manifest["content"] is None else _restore(base, manifest, "This pickle", {})
        vars(self).update(vars(built) | others)

    def __copy__(self) -> Self:
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        return twin


def load(path: PathLike, **code: Any) -> Any:
    """Open a checkpoint written by ``save`` or by ``driftbayes classify --state``.

    Parameters
    ----------
    path : str or path
        A checkpoint of this version or of any earlier one.
    **code
        A checkpoint holds no code, so that is given again: ``model=`` for a ``ParticleFilter``, and
        ``kernel=`` or ``estimator=`` for one of your own. With ``update=True`` a filter becomes the posterior
        of today's ``model``, as by :meth:`ParticleFilter.update`.

    Returns
    -------
    object or dict
        What was saved, or for ``--stream-id`` a dictionary from each stream's name to its classifier.

    Raises
    ------
    CheckpointError
        If the file is unreadable, damaged or of a newer format, or if the model or its data are not those
        that were saved.

    Examples
    --------
    >>> stream = db.simulate.rotating(steps=3, random_seed=0)
    >>> db.KalmanParticleClassifier().fit(stream.X[0], stream.y[0]).save("instrument.ckpt")
    >>> db.load("instrument.ckpt").update(stream.X[1]).shape
    (200, 2)
    """
    return unpack(read_manifest(path), path, **code)


def pack(saved: Checkpointable | Mapping[str, Checkpointable]) -> Tree:
    """Return the manifest of an object, or of one object for each stream."""
    if isinstance(saved, Mapping):
        return {"kind": _STREAMS, "content": [{"name": name} | pack(one) for name, one in saved.items()]}
    return {"kind": _kind(type(saved)), "content": _schema(type(saved)).write(saved, False)}


def unpack(manifest: Tree, path: PathLike, **code: Any) -> Any:
    """Undo :func:`pack`. Only the library's own classes are looked up: a file never chooses an import."""
    kind = manifest["kind"]
    if kind == _STREAMS:
        version = {"format": manifest["format"]}
        try:
            return {stream["name"]: unpack(stream | version, path, **code) for stream in manifest["content"]}
        except (KeyError, TypeError) as error:
            raise CheckpointError(f"{path} is damaged: its list of streams is incomplete.") from error
    if kind not in KINDS:
        raise CheckpointError(
            f"{path} holds a {kind}, which is not one of this library's classes. "
            "Import that class and call its own load(path)."
        )
    return _restore(getattr(driftbayes, kind), manifest, path, code)


def _library_class(cls: type) -> Any:
    return next(
        base for base in cls.__mro__ if base.__name__ in KINDS and base is getattr(driftbayes, base.__name__)
    )


def _kind(cls: type) -> str:
    return cls.__name__ if cls is _library_class(cls) else f"subclass {cls.__name__}"


def _schema(cls: type) -> Schema:
    module: Any = importlib.import_module(f".{_SCHEMA_FILES[_library_class(cls).__name__]}", __package__)
    return module


def _restore(cls: Any, manifest: Tree, path: PathLike, code: dict[str, Any]) -> Any:
    schema = _schema(cls)
    try:
        return schema.read(cls, schema.migrate(manifest["content"], manifest["format"]), dict(code))
    except CheckpointError:
        raise
    except (LookupError, TypeError, AttributeError, ValueError, ArithmeticError) as error:
        raise CheckpointError(f"{path} cannot be restored as a {cls.__name__}: {error!r}.") from error

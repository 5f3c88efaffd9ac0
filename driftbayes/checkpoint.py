"""Saving and loading: a zip archive of one JSON manifest and NumPy arrays, which executes no code."""

import json
import os
import zipfile
from pathlib import Path
from typing import Any, Self, get_origin

import cattrs
import numpy as np

import driftbayes

FORMAT_VERSION = 1
KINDS = ("DriftClassifier", "DriftGPClassifier", "GPClassifier", "KalmanParticleClassifier", "ParticleFilter")

type Tree = dict[str, Any]
"""Dictionaries and lists whose leaves are None, booleans, numbers, text or numeric arrays."""

converter = cattrs.Converter()
"""Turns frozen dataclasses of arrays into trees (``unstructure``) and back (``structure``)."""
converter.register_structure_hook_func(
    lambda hint: np.ndarray in (hint, get_origin(hint), get_origin(getattr(get_origin(hint), "__value__", None))),
    lambda value, _: value,
)


class CheckpointError(ValueError):
    """A checkpoint cannot be written or read."""


class Checkpointable:
    """Gives ``save`` to a class that can turn itself into a tree and back."""

    def _to_tree(self) -> Tree:
        raise NotImplementedError

    @classmethod
    def _from_tree(cls, tree: Tree, **code: Any) -> Self:
        raise NotImplementedError

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a checkpoint that :func:`driftbayes.load` opens."""
        arrays: list[Any] = []

        def set_aside(value: Any) -> Any:
            if isinstance(value, np.generic):
                return value.item()
            if not isinstance(value, np.ndarray):
                raise CheckpointError(f"A checkpoint cannot hold a {type(value).__name__}.")
            arrays.append(value)
            return {"$array": len(arrays) - 1}

        manifest = {"format": FORMAT_VERSION, "kind": type(self).__name__, "content": self._to_tree()}
        text = json.dumps(manifest, default=set_aside)
        partial = Path(f"{path}.partial")
        with zipfile.ZipFile(partial, "w") as archive:
            archive.writestr("manifest.json", text)
            for index, array in enumerate(arrays):
                with archive.open(f"{index}.npy", "w", force_zip64=True) as member:
                    np.save(member, array, allow_pickle=False)
        partial.replace(path)


def load(path: str | os.PathLike[str], **code: Any) -> Any:
    """Open a checkpoint. What is code is passed in again: ``model=`` for a filter, ``kernel=`` for one's own."""
    with zipfile.ZipFile(path) as archive:

        def fetch(node: Tree) -> Any:
            if node.keys() != {"$array"}:
                return node
            return np.load(archive.open(f"{node['$array']}.npy"), allow_pickle=False)

        manifest = json.loads(archive.read("manifest.json"), object_hook=fetch)
    if manifest["kind"] not in KINDS:
        raise CheckpointError(f"{path} holds an unknown kind of object, {manifest['kind']!r}.")
    return getattr(driftbayes, manifest["kind"])._from_tree(manifest["content"], **code)

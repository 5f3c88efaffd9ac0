"""The part of a tree that all stream classifiers share: recent batches, their states, and the history."""

from collections.abc import Sequence
from numbers import Integral
from typing import Any

import numpy as np
from sklearn.utils.validation import check_is_fitted

from driftbayes.estimators.history import Record
from driftbayes.estimators.inputs import class_array, encoding_of
from driftbayes.estimators.stream import KeptBatch

from .archive import CheckpointError, Tree
from .estimator import COLUMN_ATTRIBUTES, construct, read_columns, write_columns
from .fields import FLOAT, INT, Array, Field, Many, SchemaError, Struct, codes

ATTRIBUTES = ("_seed", "_classes", "classes_", *COLUMN_ATTRIBUTES, "_steps", "_records")


def steps_of(state: Field) -> Many:
    """Return the schema of the recent steps, given that of a classifier's state."""
    return Many(
        Struct(
            KeptBatch,
            index=INT,
            time=FLOAT,
            dt=FLOAT,
            X=Array("row", "feature"),
            labels=codes("row"),
            state=state,
            slots=codes("class"),
        )
    )


def write(classifier: Any, steps: Many) -> Tree:
    """Return a stream classifier's tree. Among its arguments, the seed in use stands in for a generator."""
    check_is_fitted(classifier)
    parameters = classifier.get_params(deep=False)
    if not isinstance(classifier.random_state, Integral | None):
        parameters["random_state"] = classifier._seed
    return {
        "parameters": parameters,
        "seed": classifier._seed,
        "classes": classifier._classes,
        "features": encoding_of(classifier).width,
        "columns": write_columns(classifier),
        "steps": steps.write(classifier._steps),
        "history": _pack_records(classifier._records),
    }


def read(cls: Any, tree: Tree, code: dict[str, Any], steps: Many) -> Any:
    """Undo :func:`write`."""
    if code:
        raise CheckpointError(f"Loading a {cls.__name__} takes no {', '.join(code)}.")
    classifier = construct(cls, tree["parameters"])
    classifier._seed = INT.read(tree["seed"], {})
    classifier._classes, classifier.classes_ = tree["classes"], class_array(tree["classes"])
    read_columns(classifier, tree, INT.read(tree["features"], {}))
    classifier._steps = steps.read(tree["steps"], {})
    classifier._records = _unpack_records(tree["history"])
    if not classifier._steps or not classifier._records:
        raise SchemaError("there are no steps")
    return classifier


def _pack_records(records: Sequence[Record]) -> Tree:
    """Lay each entry's values end to end, so that a long history is a few arrays and not thousands."""
    packed = {}
    for name in records[0]:
        values = [np.asarray(record[name]) for record in records]
        packed[name] = {
            "values": np.concatenate(values, axis=None),
            "shapes": np.array([value.shape for value in values], dtype=np.int64),
        }
    return packed


def _unpack_records(tree: Tree) -> tuple[Record, ...]:
    columns = []
    for packed in tree.values():
        values, shapes = packed["values"], packed["shapes"]
        if not shapes.shape[1]:
            columns.append(list(values))
            continue
        ends = np.cumsum(shapes.prod(axis=1)).tolist()
        bounds = zip([0, *ends], ends, shapes.tolist(), strict=False)
        columns.append([values[start:end].reshape(shape) for start, end, shape in bounds])
    return tuple(dict(zip(tree, entries, strict=True)) for entries in zip(*columns, strict=True))

"""The part of a tree that all stream classifiers share: recent batches, their states, and the history."""

from collections.abc import Sequence
from numbers import Integral
from typing import Any

import numpy as np
from sklearn.utils.validation import check_is_fitted

from driftbayes.estimators.accuracy import Audit
from driftbayes.estimators.gauges import Gauges
from driftbayes.estimators.history import Record
from driftbayes.estimators.inputs import class_array, encoding_of
from driftbayes.estimators.stream import KeptBatch

from .archive import CheckpointError, Tree
from .estimator import COLUMN_ATTRIBUTES, construct, read_columns, write_columns
from .fields import FLOAT, INT, Array, Field, Many, Maybe, SchemaError, Struct, codes

ATTRIBUTES = ("_seed", "_classes", "classes_", *COLUMN_ATTRIBUTES, "_steps", "_static", "_records")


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
            audit=Struct(
                Audit,
                belief=Maybe(Array("correction")),
                **dict.fromkeys(("first", "recent", "excess", "swing", "checks"), FLOAT),
            ),
            gauges=Struct(Gauges, **dict.fromkeys(Gauges._fields, Array("feature"))),
            counts=Array("class"),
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
        "static": steps.write([classifier._static]),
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
    (classifier._static,) = steps.read(tree["static"], {})
    classifier._records = _unpack_records(tree["history"])
    if not classifier._steps or not classifier._records:
        raise SchemaError("there are no steps")
    return classifier


def from_format_1(tree: Tree) -> None:
    """Add what format 1 lacks, once its states are migrated: an audit of accuracy, and the first state.

    The oldest state and the oldest confidence that it has stand in for the first.
    """
    confidence = tree["history"]["confidence"]["values"]
    first = float(next(iter(confidence[~np.isnan(confidence)]), 0.0))
    for step in tree["steps"]:
        step["audit"] = {"first": first, "recent": first, "belief": None}
    tree["static"] = [step | {"X": step["X"][:0], "labels": step["labels"][:0]} for step in tree["steps"][:1]]
    unknown = ("accuracy_low", "accuracy_high", "label_accuracy", "static_accuracy")
    add_history(tree, expected_accuracy=confidence, **dict.fromkeys(unknown, np.nan), accuracy_fell=False)


def from_format_2(tree: Tree) -> None:
    """Add what format 2 lacks. The oldest batch that it has shows which values a column usually repeats."""
    steps, history = tree["steps"], tree["history"]
    gauges = Gauges.of(steps[0]["X"])._asdict()
    labels = np.concatenate([step["labels"] for step in steps])
    for step in steps + tree["static"]:
        step["audit"] |= {"excess": 0.0, "swing": 0.0, "checks": 0.0}
        step["gauges"] = gauges
        step["counts"] = 1.0 + (labels[:, None] == step["slots"]).sum(axis=0)
    history["recall"] = history["share"] | {"values": np.full(history["share"]["values"].shape, np.nan)}
    add_history(tree, frozen=False)
    add_empty_history(tree, notes=np.uint8, frozen_columns=np.int64)


def add_empty_history(tree: Tree, **dtypes: type) -> None:
    """Give every past step these entries, each an empty vector."""
    shapes = np.zeros((len(tree["history"]["step"]["values"]), 1), dtype=np.int64)
    for name, dtype in dtypes.items():
        tree["history"][name] = {"values": np.empty(0, dtype=dtype), "shapes": shapes}


def add_history(tree: Tree, **columns: Any) -> None:
    """Give every past step these entries, each a number or one number for each step."""
    steps = tree["history"]["step"]
    for name, values in columns.items():
        tree["history"][name] = steps | {"values": np.broadcast_to(values, steps["values"].shape)}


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

"""What every estimator's tree holds: its arguments, and the columns that it was fitted on."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

from driftbayes.estimators.columns import Encoding
from driftbayes.estimators.inputs import encoding_of, set_encoding

from .archive import Tree
from .fields import SchemaError

COLUMN_ATTRIBUTES = ("_encoding", "n_features_in_", "feature_names_in_")


def construct(cls: Any, parameters: Tree) -> Any:
    """Return an unfitted ``cls``. A migration may add arguments that a subclass's constructor lacks."""
    if isinstance(parameters.get("class_weight"), list):
        parameters = parameters | {"class_weight": dict(parameters["class_weight"])}
    accepted = inspect.signature(cls).parameters
    estimator = cls(**{name: value for name, value in parameters.items() if name in accepted})
    vars(estimator).update({name: value for name, value in parameters.items() if name not in accepted})
    return estimator


def write_class_weight(parameters: Tree, classes: Sequence[Any]) -> None:
    """Put a dictionary of class weights into pairs, since a tree's keys can only be text."""
    if isinstance(weights := parameters.get("class_weight"), Mapping):
        parameters["class_weight"] = [[label, float(weights[label])] for label in classes if label in weights]


def write_columns(estimator: Any) -> Tree:
    """Return the names and categories of the columns that the estimator was fitted on."""
    return encoding_of(estimator).to_tree()


def read_columns(estimator: Any, tree: Tree, width: int) -> None:
    """Restore ``tree["columns"]``, which make a matrix of ``width`` columns. Format 1 had only names."""
    columns = tree.get("columns") or {"n_columns": width, "names": tree["feature_names"], "categories": []}
    encoding = Encoding.from_tree(columns)
    if encoding.width != width or len(encoding.column_names) != encoding.n_columns:
        raise SchemaError(f"the columns do not make {width} features")
    set_encoding(estimator, encoding)

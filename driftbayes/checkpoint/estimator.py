"""What every estimator's tree holds: its arguments, and the names of its features."""

import inspect
from typing import Any

import numpy as np

from .archive import Tree


def construct(cls: Any, parameters: Tree) -> Any:
    """Return an unfitted ``cls``. A migration may add arguments that a subclass's constructor lacks."""
    accepted = inspect.signature(cls).parameters
    estimator = cls(**{name: value for name, value in parameters.items() if name in accepted})
    vars(estimator).update({name: value for name, value in parameters.items() if name not in accepted})
    return estimator


def write_feature_names(estimator: Any) -> list[str] | None:
    """Return the names of the columns that the estimator was fitted on, if they had names."""
    return estimator.feature_names_in_.tolist() if hasattr(estimator, "feature_names_in_") else None


def read_feature_names(estimator: Any, names: list[str] | None) -> None:
    """Undo :func:`write_feature_names`."""
    if names is not None:
        estimator.feature_names_in_ = np.array(names, dtype=object)

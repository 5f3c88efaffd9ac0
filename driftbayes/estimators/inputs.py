"""What every estimator does with users' arrays before any statistics."""

import warnings
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from numbers import Integral
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from sklearn.base import BaseEstimator
from sklearn.exceptions import DataConversionWarning
from sklearn.utils import check_random_state
from sklearn.utils.validation import validate_data

from driftbayes.limits import check_limit
from driftbayes.models import UNLABELLED, encode_labels


@contextmanager
def all_or_nothing(estimator: BaseEstimator) -> Iterator[None]:
    """Put the estimator's attributes back if the block raises. It must rebind them, not mutate them."""
    before = dict(vars(estimator))
    try:
        yield
    except BaseException:
        estimator.__dict__ = before
        raise


def check_features(estimator: BaseEstimator, X: Any, *, first: bool = False) -> NDArray[np.float64]:
    """Return ``X`` as a C-ordered float matrix, with NaN for missing values and columns matched by name.

    With ``first``, record the columns on the estimator. Otherwise ``X`` may have no rows.
    """
    names = getattr(estimator, "feature_names_in_", None)
    if not first and names is None and _is_clean_matrix(X, estimator.n_features_in_):
        return X  # scikit-learn's checks cost more than a whole filtering step
    if not first and isinstance(X, list | np.ndarray) and np.ndim(X[:1]) == 1 and len(X) == 0:
        return np.empty((0, estimator.n_features_in_))
    if isinstance(X, pd.DataFrame):
        if not first and names is not None and X.columns.is_unique and set(X.columns) == set(names):
            X = X[names]
        X = _numeric_frame(X)
    with np.errstate(invalid="ignore", over="ignore"):  # scikit-learn looks for infinities by summing
        matrix = validate_data(
            estimator,
            X,
            reset=first,
            dtype=np.float64,
            order="C",
            ensure_all_finite="allow-nan",
            ensure_min_samples=int(first),
        )
    check_limit("features", matrix.shape[1])
    return matrix


def _is_clean_matrix(X: Any, width: int) -> bool:
    return (
        type(X) is np.ndarray
        and X.dtype == np.float64
        and X.shape[1:] == (width,)
        and X.flags.c_contiguous
        and not np.isinf(X).any()
    )


def _numeric_frame(frame: pd.DataFrame) -> pd.DataFrame:
    for name, dtype in frame.dtypes.items():
        if pd.api.types.is_numeric_dtype(dtype):
            continue
        if dtype.kind in "mM":
            raise ValueError(f"Column {name!r} holds times, not numbers. Drop it from the features.")
        try:
            frame = frame.copy(deep=False)
            frame[name] = pd.to_numeric(frame[name])
        except (TypeError, ValueError) as error:
            raise ValueError(f"Column {name!r} is not numeric ({error}). Drop it or encode it.") from error
    return frame


def check_labels(
    y: Any, n_rows: int, classes: Sequence[Hashable] = ()
) -> tuple[NDArray[np.int64], list[Hashable]]:
    """Encode ``y`` against the known ``classes``; see :func:`driftbayes.models.encode_labels`."""
    if y is not None and np.asarray(y, dtype=object).shape == (n_rows, 1):
        message = "A column-vector y was passed when a 1d array was expected. It has been flattened."
        warnings.warn(message, DataConversionWarning, stacklevel=3)
        y = np.asarray(y)[:, 0]
    codes, known = encode_labels(y, n_rows, classes)
    check_limit("classes", len(known))
    return codes, known


def check_training_labels(y: Any, n_rows: int) -> tuple[NDArray[np.int64], list[Hashable]]:
    """Encode the labels given to ``fit``, which must show at least two classes."""
    if y is None:
        raise ValueError("This classifier requires y to be passed, but the target y is None.")
    codes, classes = check_labels(y, n_rows)
    if (codes == UNLABELLED).all():
        raise ValueError("There are no labelled rows to start from. Label some rows of each class.")
    if len(classes) < 2:
        raise ValueError(f"The labelled rows show only one class, {classes[0]!r}. At least two are needed.")
    return codes, classes


def class_array(classes: Sequence[Hashable]) -> NDArray[Any]:
    """Return ``classes_``: the labels as given, in an array of their own type unless text and numbers mix."""
    mixed = len({isinstance(label, str) for label in classes}) > 1
    return np.array(classes, dtype=object if mixed else None)


def resolve_seed(random_state: Any) -> int:
    """Return one integer from which all of an estimator's random numbers follow."""
    if isinstance(random_state, Integral) and int(random_state) >= 0:
        return int(random_state)
    if isinstance(random_state, np.random.Generator):
        return int(random_state.integers(2**32))
    return int(check_random_state(random_state).randint(2**32, dtype=np.int64))


@dataclass(frozen=True)
class Scaling:
    """A centre and a scale for each feature, which make results independent of units."""

    centre: NDArray[np.float64]
    scale: NDArray[np.float64]

    @classmethod
    def of(cls, X: NDArray[np.float64]) -> Self:
        """Take the median and the standard deviation of each column, less missing and wild values."""
        X = np.where(np.isnan(X).all(axis=0), 0.0, X)
        centre = np.nanmedian(X, axis=0)
        distance = np.abs(X - centre)
        typical = np.nanquantile(distance, 0.9, axis=0, method="lower")
        tame = np.where((distance > 50 * typical) & (typical > 0), np.nan, X - centre)
        scale = np.nanstd(tame, axis=0)
        # A constant column has no spread to give it a unit, so its size does.
        return cls(centre, np.where(scale > 0, scale, np.where(centre != 0, np.abs(centre), 1.0)))

    def __call__(self, X: NDArray[np.float64]) -> NDArray[np.float64]:
        return (X - self.centre) / self.scale

"""What every estimator does with users' arrays before any statistics.

An estimator calls these functions, and sees only float matrices and integer class codes::

    def fit(self, X, y):
        with all_or_nothing(self):
            matrix = check_features(self, X, first=True)
            codes, classes = check_training_labels(y, len(matrix))

    def predict_proba(self, X):
        matrix = check_features(self, X)

``X`` is an array, a masked array, a list of rows, or a pandas, Arrow or Polars table.
 Columns of text or of dtype ``category`` become
indicators, so the matrix may be wider than ``n_features_in_``, which counts the user's columns. Never pass
the matrix back to ``check_features``. ``encoding_of(estimator)`` is the :class:`Encoding` that links the two:

- ``width`` and ``matrix_names`` describe the matrix, for a model's dimensions and coordinates.
- ``column_names``, ``sources`` and ``by_column`` put results in the user's own columns.
- ``categories`` lists the categorical columns. A reader of files passes those on with the dtype ``category``.
- A checkpoint holds it by ``write_columns`` and ``read_columns`` of ``checkpoint/estimator.py``.

Doubtful input gives an :class:`InputWarning` that names the value: an unseen category, -1 among text labels,
a repeated extreme value such as -9999, or weights that add up to very few rows.
"""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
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

from .columns import Encoding, names_of, warn

_HEAVIEST = 1_000_000
_LIGHTEST = 0.1
"""Weights with a smaller mean were probably scaled to add up to 1."""
_CODES = frozenset(float("9" * digits + ending) for digits in range(2, 10) for ending in ("", ".9", ".99"))
"""With either sign, the numbers that usually stand for a missing value."""


@contextmanager
def all_or_nothing(estimator: BaseEstimator) -> Iterator[None]:
    """Put the estimator's attributes back if the block raises. It must rebind them, not mutate them."""
    before = dict(vars(estimator))
    try:
        yield
    except BaseException:
        estimator.__dict__ = before
        raise


def check_features(
    estimator: BaseEstimator, X: Any, *, first: bool = False, learn: bool = False
) -> NDArray[np.float64]:
    """Return ``X`` as a C-ordered float matrix, with NaN for missing values and columns matched by name.

    With ``first``, record the columns on the estimator. Otherwise ``X`` may have no rows. With ``learn``,
    record new categories too, at first and later: the matrix is then followed by the encoding's late columns.
    """
    if first:
        X = _as_table(X, categorical=False)
        encoding = Encoding.of(X) if isinstance(X, pd.DataFrame) else None
        if learn and encoding is not None:
            encoding = replace(encoding, late={})
    else:
        encoding = encoding_of(estimator)
        if isinstance(X, list | np.ndarray) and np.ndim(X[:1]) == 1 and len(X) == 0:
            return np.empty((0, encoding.width))
        if _is_clean_matrix(X, encoding):  # scikit-learn's checks cost more than a whole filtering step
            return _checked_extremes(X, encoding, first)
        X = _as_table(X, categorical=bool(encoding.categories))
    if encoding is not None and isinstance(X, pd.DataFrame):
        X = encoding.in_order(X)
        if learn:
            encoding = estimator._encoding = encoding.meeting(X)
        X = encoding.numbers(X)
        names = names_of(X)  # scikit-learn knows them only if all are text
        X.columns = pd.Index(names if all(isinstance(name, str) for name in names) else range(len(names)))
    table = _validated(estimator, X, first)
    if encoding is None:
        check_limit("features", table.shape[1])
        encoding = Encoding(table.shape[1])
    if first:
        estimator._encoding = encoding
    return encoding.expand(_checked_extremes(table, encoding, first))


def encoding_of(estimator: BaseEstimator) -> Encoding:
    """Return the columns that a fitted estimator expects."""
    if (encoding := getattr(estimator, "_encoding", None)) is not None:
        return encoding
    names = getattr(estimator, "feature_names_in_", None)
    return Encoding(estimator.n_features_in_, None if names is None else tuple(names))


def set_encoding(estimator: BaseEstimator, encoding: Encoding) -> None:
    """Give an estimator that is being loaded all that ``check_features(..., first=True)`` had recorded."""
    estimator._encoding, estimator.n_features_in_ = encoding, encoding.n_columns
    if encoding.names is not None and all(isinstance(name, str) for name in encoding.names):
        estimator.feature_names_in_ = np.array(encoding.names, dtype=object)


def _as_table(X: Any, categorical: bool) -> Any:
    """Replace a mask by NaN, and make a frame of any table that has names, text or categories."""
    if isinstance(X, np.ma.MaskedArray):
        X = np.ma.filled(X.astype(np.float64 if X.dtype.kind in "biuf" else object), np.nan)
    if isinstance(X, pd.DataFrame):
        return X
    if hasattr(X, "__arrow_c_stream__") and len(getattr(X, "shape", ())) == 2:  # Arrow, Polars and the like
        import pyarrow as pa

        return pa.table(X).to_pandas()
    if isinstance(X, list | tuple | np.ndarray) and (array := np.asarray(X)).ndim == 2:
        text = array.dtype.kind in "UT" or (
            array.dtype == object and any(isinstance(x, str) for x in array.flat)
        )
        if text or categorical:
            return pd.DataFrame(np.asarray(X, dtype=object)).infer_objects()
    return X


def _validated(estimator: BaseEstimator, X: Any, first: bool) -> NDArray[np.float64]:
    with np.errstate(invalid="ignore", over="ignore"):  # scikit-learn looks for infinities by summing
        return validate_data(
            estimator,
            X,
            reset=first,
            dtype=np.float64,
            order="C",
            ensure_all_finite="allow-nan",
            ensure_min_samples=int(first),
        )


def _is_clean_matrix(X: Any, encoding: Encoding) -> bool:
    return (
        type(X) is np.ndarray
        and encoding.names is None
        and not encoding.categories
        and X.dtype == np.float64
        and X.shape[1:] == (encoding.n_columns,)
        and X.flags.c_contiguous
        and not np.isinf(X).any()
    )


def _checked_extremes(X: NDArray[np.float64], encoding: Encoding, first: bool) -> NDArray[np.float64]:
    """Warn of a repeated value that lies far from the rest of its column, as a code for "missing" does.

    A later batch is examined only if its least or greatest value is a usual code, which costs little.
    """
    if len(X) < 8:
        return X
    if not first and {abs(np.fmin.reduce(X, axis=None)), np.fmax.reduce(X, axis=None)}.isdisjoint(_CODES):
        return X
    low, high = np.fmin.reduce(X), np.fmax.reduce(X)
    inside = (low < X) & (high > X)
    next_low, next_high = (
        X.min(axis=0, where=inside, initial=np.inf),
        X.max(axis=0, where=inside, initial=-np.inf),
    )
    with np.errstate(over="ignore", invalid="ignore"):
        for extreme, gap in (low, next_low - low), (high, high - next_high):
            usual = np.isin(np.abs(extreme), list(_CODES))
            far = gap / np.where(usual, 1, 5) > next_high - next_low
            far |= usual & (extreme < 0) & (next_low >= 0)
            for at in np.flatnonzero(far & inside.any(axis=0) & ((extreme == X).sum(axis=0) >= 3)):
                if at not in encoding.categories and (usual[at] or len(np.unique(X[inside[:, at], at])) >= 5):
                    warn(
                        f"Column {encoding.column_names.tolist()[at]!r} repeats the value "
                        f"{extreme[at]:.10g}, far from its other values. It is taken as a measurement. If it "
                        "stands for a missing value, replace it with NaN or an empty cell."
                    )
                    return X
    return X


def check_labels(
    y: Any, n_rows: int, classes: Sequence[Hashable] = ()
) -> tuple[NDArray[np.int64], list[Hashable]]:
    """Encode ``y`` against the known ``classes``; see :func:`driftbayes.models.encode_labels`."""
    if y is not None and np.asarray(y, dtype=object).shape == (n_rows, 1):
        message = "A column-vector y was passed when a 1d array was expected. It has been flattened."
        warn(message, DataConversionWarning)
        y = np.asanyarray(y, dtype=object if isinstance(y, list | tuple) else None)[:, 0]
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
    words = any(isinstance(label, str) and any(map(str.isalpha, label)) for label in classes)
    if words and any(str(label).strip() in ("-1", "-1.0") for label in classes):
        warn("The label -1 stands among text labels, and is taken as a class. For no label, use None or NaN.")
    return codes, classes


def check_weights(
    sample_weight: Any, class_weight: Any, codes: NDArray[np.int64], classes: Sequence[Hashable]
) -> NDArray[np.float64] | None:
    """Return how many times each row counts, or None if nothing is weighted. No label counts as zero."""
    if sample_weight is None and class_weight is None:
        return None
    weights = np.ma.filled(np.ma.asarray(1.0 if sample_weight is None else sample_weight, np.float64), np.nan)
    if weights.shape not in ((), codes.shape):
        raise ValueError(
            f"Expected a sample_weight for each of {len(codes)} rows, not shape {weights.shape}."
        )
    weights = _checked_sizes(np.where(codes == UNLABELLED, 0.0, weights), "sample_weight")
    totals = np.bincount(np.maximum(codes, 0), weights, len(classes))
    if isinstance(class_weight, Mapping):
        check_class_names(class_weight, classes)
    factors = class_factors(class_weight, classes, totals)
    if (left := np.count_nonzero(totals * factors)) < 2:
        raise ValueError(
            f"Rows of zero weight are left out, which leaves {'only one class' if left else 'no class'}. "
            "At least two are needed."
        )
    weights = weights * factors[codes]
    if weights.sum() < _LIGHTEST * (n_rows := np.count_nonzero(weights)):
        warn(
            f"The weights of {n_rows:,} rows add up to {weights.sum():.3g}, so they count as that many rows, "
            "and the probabilities will be timid. If the weights are relative, divide them by their mean."
        )
    return weights


def check_class_names(class_weight: Mapping[Hashable, float], classes: Sequence[Hashable]) -> None:
    """Refuse a weight for a class that does not exist, which is probably misspelt."""
    if unknown := [label for label in class_weight if label not in classes]:
        raise ValueError(f"class_weight names {unknown}, but the classes are {list(classes)}.")


def class_factors(
    class_weight: Any, classes: Sequence[Hashable], totals: NDArray[Any]
) -> NDArray[np.float64]:
    """Return how many times a row of each class counts. ``totals`` are the classes' numbers of rows."""
    if class_weight is None:
        return np.ones(len(classes))
    if isinstance(class_weight, Mapping):
        factors = np.array([class_weight.get(label, 1.0) for label in classes], dtype=np.float64)
        return _checked_sizes(factors, "class_weight")
    if isinstance(class_weight, str) and class_weight == "balanced":
        return totals.sum() / max(int(np.count_nonzero(totals)), 1) / np.where(totals > 0, totals, np.inf)
    raise ValueError(f"class_weight must be 'balanced', a dict or None, not {class_weight!r}.")


def _checked_sizes(weights: NDArray[np.float64], name: str) -> NDArray[np.float64]:
    if not (valid := (weights >= 0) & (weights <= _HEAVIEST)).all():
        raise ValueError(
            f"{name} says how many times a row counts, so it must be from 0 to {_HEAVIEST:,}, "
            f"not {weights[~valid][0]:g}. For relative weights, divide by their mean."
        )
    return weights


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
        # NumPy's nanmedian and nanquantile loop over columns in Python. Sorting puts NaN last.
        last, columns = np.count_nonzero(~np.isnan(X), axis=0) - 1, np.arange(X.shape[1])
        centre = np.sort(X, axis=0)[[last // 2, (last + 1) // 2], columns].mean(axis=0)
        distance = np.abs(X - centre)
        typical = np.sort(distance, axis=0)[np.floor(0.9 * last).astype(int), columns]
        tame = np.where((distance > 50 * typical) & (typical > 0), np.nan, X - centre)
        scale = np.nanstd(tame, axis=0)
        # A constant column has no spread to give it a unit, so its size does.
        return cls(centre, np.where(scale > 0, scale, np.where(centre != 0, np.abs(centre), 1.0)))

    def __call__(self, X: NDArray[np.float64]) -> NDArray[np.float64]:
        return (X - self.centre) / self.scale

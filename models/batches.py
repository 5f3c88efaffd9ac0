"""A stream as the models take it: batches of rows, at times that need not be evenly spaced."""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from .labels import UNLABELLED as UNLABELLED
from .labels import encode_labels


class Batch(NamedTuple):
    """The rows of one time step, in the order of ``partial_fit``'s arguments.

    Attributes
    ----------
    X : array-like of shape (rows, features)
        With NaN for a missing value.
    y : array-like of shape (rows,), optional
        Labels: absent, partial or complete.
    dt : float, default 1.0
        Time since the batch before. The first batch's is not used.

    Examples
    --------
    >>> db.Batch([[0.0], [4.0]], dt=2.0).y is None
    True
    """

    X: Any
    y: Any = None
    dt: float = 1.0


@dataclass(frozen=True)
class Rows:
    """Every row of a stream in one table, as :func:`stack_batches` returns it.

    Attributes
    ----------
    x : ndarray of shape (row, feature)
        With NaN for a missing value.
    label : ndarray of shape (row,)
        A position in ``classes``, or ``UNLABELLED``.
    step : ndarray of shape (row,)
        The number of each row's batch.
    dt : ndarray of shape (time,)
        Time since the step before, and 0 at the first.
    classes, features : list
        Their names.

    Examples
    --------
    >>> rows = db.models.stack_batches([([[0.0], [4.0]], ["a", "b"]), [[0.5]]])
    >>> rows.step.tolist()
    [0, 0, 1]
    """

    x: NDArray[np.float64]
    label: NDArray[np.int64]
    step: NDArray[np.int64]
    dt: NDArray[np.float64]
    classes: list[Hashable]
    features: list[Hashable]

    def first_labelled(self) -> tuple[NDArray[np.float64], NDArray[np.int64]]:
        """Return each class's rows, and their labels, from the first step at which it is labelled.

        Returns
        -------
        x : ndarray of shape (rows, feature)
            Those rows.
        label : ndarray of shape (rows,)
            Their positions in ``classes``.

        Examples
        --------
        >>> rows = db.models.stack_batches([([[0.0], [4.0]], ["a", "b"]), [[0.5]]])
        >>> rows.first_labelled()[1].tolist()
        [0, 1]
        """
        keep = np.zeros(len(self.x), dtype=bool)
        for code, name in enumerate(self.classes):
            own = self.label == code
            if not own.any():
                raise ValueError(f"No row of these batches is labelled {name!r}.")
            keep |= own & (self.step == self.step[own].min())
        return self.x[keep], self.label[keep]


def stack_batches(batches: Iterable[Any] | Rows, classes: Sequence[Hashable] = ()) -> Rows:
    """Check a stream's batches, and stack them in one table.

    Parameters
    ----------
    batches : iterable or Rows
        Each a :class:`Batch`, a tuple of its fields, or just ``X``. DataFrame columns are matched by name.
    classes : sequence, optional
        Fixes the order of the classes that it lists.

    Returns
    -------
    Rows
        With each row's step and label.

    Examples
    --------
    >>> rows = db.models.stack_batches([([[0.0], [4.0]], ["a", "b"]), [[0.5]]])
    >>> rows.label.tolist()
    [0, 1, -1]
    """
    if isinstance(batches, Rows):
        return batches
    stream = [Batch(*batch) if isinstance(batch, tuple) else Batch(batch) for batch in batches]
    if not stream:
        raise ValueError("There are no batches.")
    features = list(pd.DataFrame(stream[0].X).columns)
    known = list(classes)
    tables, labels = [], []
    for step, (X, y, dt) in enumerate(stream):
        if isinstance(X, pd.DataFrame) and isinstance(stream[0].X, pd.DataFrame):
            if set(X.columns) != set(features):
                raise ValueError(f"Batch {step} has columns {list(X.columns)}; the first has {features}.")
            X = X[features].astype(float)
        table = np.asarray(X, dtype=float)
        if table.shape[1:] != (len(features),) and table.shape != (0,):
            raise ValueError(f"Batch {step} has shape {table.shape}; expected (rows, {len(features)}).")
        if np.isinf(table).any():
            raise ValueError(f"Batch {step} has infinite values. Use NaN for a missing value.")
        if step and not 0 < dt < np.inf:
            raise ValueError(f"Batch {step} has dt={dt}; the time between batches must be positive.")
        codes, known = encode_labels(y, len(table), known)
        tables.append(table.reshape(-1, len(features)))
        labels.append(codes)
    return Rows(
        x=np.concatenate(tables),
        label=np.concatenate(labels),
        step=np.repeat(np.arange(len(stream)), [len(table) for table in tables]),
        dt=np.array([0.0] + [batch.dt for batch in stream[1:]], dtype=float),
        classes=known,
        features=features,
    )

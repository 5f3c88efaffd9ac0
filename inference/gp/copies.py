"""Rows that are copies of each other, as oversampling and the bootstrap make."""

from dataclasses import replace

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from ..numerics.arrays import Array
from .evidence import Labels

_COINCIDENCE = 20
"""Rows may agree by chance in so many measurements. A column's least and greatest values do not count, since
indicators and counts of zero agree all the time."""


def merge_copies(X: Array, labels: Labels) -> tuple[NDArray[np.int64] | slice, Labels]:
    """Return which rows are left without the copies, and their labels, weighted by what they stand for.

    The likelihood is the same. But a copy cannot be held out from its original, nor confirm it in a test.
    """
    keys = np.array([hash((row.tobytes(), code)) for row, code in zip(X, labels.codes.tolist(), strict=True)])
    measured = np.count_nonzero((X.min(axis=0) < X) & (X.max(axis=0) > X), axis=1)
    groups, distinct = pd.factorize(np.where(measured > _COINCIDENCE, keys, np.arange(len(X))))
    if len(distinct) == len(X):
        return slice(None), labels
    _, rows = np.unique(groups, return_index=True)
    return rows, replace(labels.take(rows), weights=np.bincount(groups, labels.counts).astype(np.float64))

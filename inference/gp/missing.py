"""Filling in missing values, which a kernel cannot skip."""

import numpy as np
from numpy.typing import NDArray
from sklearn.covariance import ledoit_wolf

from ..numerics.arrays import Array

MOST_IMPUTED = 1000


def impute(X: Array, missing: NDArray[np.bool_], training: Array) -> Array:
    """Replace the ``missing`` entries by their means given the rest of the row, under a shrunk Gaussian.

    The Gaussian is fitted to ``training``. With too many features for that, ``X`` is returned as it is.
    """
    if not missing.any() or X.shape[1] > MOST_IMPUTED:
        return X
    centre, spread = training.mean(axis=0), training.std(axis=0)
    unit = np.where(spread > 0, spread, np.inf)
    correlation, _ = ledoit_wolf((training - centre) / unit)
    precision = np.linalg.inv(correlation + 1e-3 * np.eye(len(centre)))
    pull = np.where(missing, 0.0, (X - centre) / unit) @ precision
    X = X.copy()
    for row in np.flatnonzero(missing.any(axis=1)):
        gaps = np.flatnonzero(missing[row])
        scores = -np.linalg.solve(precision[np.ix_(gaps, gaps)], pull[row, gaps])
        X[row, gaps] = centre[gaps] + spread[gaps] * scores
    return X

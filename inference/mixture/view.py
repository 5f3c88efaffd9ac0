"""The columns that are tracked, and how their values are prepared for a Gaussian model."""

from typing import NamedTuple

import numpy as np

from ..numerics.arrays import Array
from . import constants as c
from .moments import Codes


class View(NamedTuple):
    """The columns that are tracked, and their standardisation."""

    columns: Codes
    centre: Array
    scale: Array
    grain: Array  # the spacing of a discrete column's values, or 0

    @classmethod
    def of(cls, X: Array, columns: Codes, centre: Array, scale: Array) -> "View":
        grain = np.zeros(len(columns))
        for index, column in enumerate(columns):
            values = X[~np.isnan(X[:, column]), column]
            distinct = np.unique(values)
            if len(values) >= c.LEAST_ROWS and 1 < len(distinct) <= len(values) / c.ROWS_PER_VALUE:
                grain[index] = np.diff(distinct).min()
        return cls(columns, centre, scale, np.where(grain > c.FINEST_GRAIN * scale, grain, 0.0))

    def standardise(self, X: Array) -> Array:
        return np.clip((X.take(self.columns, axis=1) - self.centre) / self.scale, -c.FAR, c.FAR)

    def restore(self, x: Array, width: int) -> Array:
        """Undo ``standardise``. The others of the ``width`` columns are missing."""
        X = np.full((len(x), width), np.nan)
        X[:, self.columns] = self.centre + self.scale * x
        return X

    def without_ties(self, X: Array, seed: int, step: int) -> Array:
        """Return the rows to learn from, which are ``X`` itself if it has no ties to remove.

        A Gaussian that shrinks onto tied values gains evidence without bound, far more than the true classes
        offer. So a discrete value is spread evenly over its grain, and a stuck column is taken as missing.
        """
        stuck = self.columns[:0]
        if len(X) >= c.LEAST_ROWS and (X[0] == X[-1]).any():
            stuck = self.columns[(X[:, self.columns] == X[0, self.columns]).all(axis=0) & (self.grain == 0)]
        if not len(stuck) and not self.grain.any():
            return X
        X, rng = X.copy(), np.random.default_rng([seed, step, 1])
        X[:, self.columns] += self.grain * rng.uniform(-0.5, 0.5, (len(X), len(self.grain)))
        if step:  # in the first batch, a constant column is all that is known of it
            X[:, stuck] = np.nan
        return X

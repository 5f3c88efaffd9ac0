"""Noticing that an instrument has frozen, and repeats its last reading."""

from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

_LEAST_VALUES = 10  # that a column needs in the first batch; one with fewer is a setting or a category
_LEAST_RUN = 20  # rows
_RUN_FACTOR = 5  # times the first batch's longest run of one value
_RESTING_SHARE = 0.1  # of the first batch at one value, such as zero, makes a long run of that value natural

type Vector = NDArray[np.float64]


class Gauges(NamedTuple):
    """For each column, how long it has repeated one value, and how long is too long."""

    limit: Vector  # rows; infinite for a column that is not watched
    resting: Vector  # or NaN
    last: Vector
    run: Vector  # the rows in a row, up to the latest, that have had the value ``last``

    @classmethod
    def of(cls, X: NDArray[np.float64]) -> Self:
        """Learn from the first batch what is usual."""
        limit, resting = np.full(X.shape[1], np.inf), np.full(X.shape[1], np.nan)
        if len(X) >= _LEAST_VALUES:
            ordered = np.sort(X, axis=0)
            ties = _runs(ordered)
            varied = ((ties == 1) & ~np.isnan(ordered)).sum(axis=0) >= _LEAST_VALUES
            limit[varied] = np.maximum(_RUN_FACTOR * _runs(X).max(axis=0), _LEAST_RUN)[varied]
            commonest = ordered[ties.argmax(axis=0), np.arange(X.shape[1])]
            resting = np.where(ties.max(axis=0) > max(_RESTING_SHARE * len(X), 1), commonest, np.nan)
        return cls(limit, resting, np.full(X.shape[1], np.nan), np.zeros(X.shape[1]))

    def after(self, X: NDArray[np.float64]) -> tuple[Self, NDArray[np.int64]]:
        """Take the next batch. Return also the columns that were frozen at any of its rows."""
        if not len(X):
            return self, np.flatnonzero((self.run >= self.limit) & (self.last != self.resting))
        run = np.ones(X.shape[1])
        at = np.flatnonzero((X[0] == self.last) | (X[1:] == X[:-1]).any(axis=0))
        frozen = at
        if len(at):
            values = X[:, at]
            unbroken = np.logical_and.accumulate(values == self.last[at], axis=0)
            runs = _runs(values) + unbroken * self.run[at]
            run[at] = runs[-1]
            frozen = at[((runs >= self.limit[at]) & (values != self.resting[at])).any(axis=0)]
        return type(self)(self.limit, self.resting, X[-1].copy(), run), frozen


def _runs(X: NDArray[np.float64]) -> NDArray[np.int64]:
    """Return, for each entry, how many rows in a row have had its value, up to its own."""
    row = np.arange(len(X))[:, None]
    begins = np.vstack([np.ones((1, X.shape[1]), dtype=bool), X[1:] != X[:-1]])
    return 1 + row - np.maximum.accumulate(row * begins, axis=0)

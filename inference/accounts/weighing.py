"""How well each account has predicted the rows and the labels, and the weights that follow.

Rows are scored by the energy distance between them and an account's forecast of them. That is a proper score
which needs only a sample, so it compares a Gaussian filter with a set of remembered rows. A log density would
not do: on real data it rewards the account that bends furthest, which is often the worst classifier.
"""

from collections.abc import Collection, Mapping
from typing import NamedTuple

import numpy as np
from scipy.special import softmax

from ..mixture.moments import Codes
from ..numerics.arrays import Array
from . import constants as c
from .boundary import distances


class Scores(NamedTuple):
    """Each account's mean score in the recent past, and the rows that those means are worth."""

    distance: dict[str, float]  # from the rows
    rows: float
    log_likelihood: dict[str, float]  # of a label
    labels: float

    def with_rows(self, distance: Mapping[str, float], rows: int) -> "Scores":
        rows = min(rows, c.FULL_BATCH)
        had, labels = (
            self.rows * c.ROW_MEMORY ** (rows / c.FULL_BATCH),
            self.labels * c.LABEL_MEMORY ** (rows / c.FULL_BATCH),
        )
        return Scores(_averaged(self.distance, had, distance, rows), had + rows, self.log_likelihood, labels)

    def with_labels(self, log_likelihood: Mapping[str, float], labels: int) -> "Scores":
        mean = _averaged(self.log_likelihood, self.labels, log_likelihood, labels)
        return self._replace(log_likelihood=mean, labels=self.labels + labels)

    def weights(self, accounts: Collection[str]) -> dict[str, float]:
        """Return the accounts' weights. As labels arrive, they take over from the rows."""
        by_rows = c.LABEL_ROWS / (c.LABEL_ROWS + self.labels)
        worst = min(self.log_likelihood.values(), default=0.0)
        prior = c.ACCOUNTS if c.FILTERS.keys() & accounts else c.ACCOUNTS | {"settled": c.SETTLED_ALONE}
        # "boundary" joins with the first later labels, after the rows are scored. Its forecast was "still"'s.
        distance = {"boundary": self.distance.get("still", 0.0)} | self.distance
        log_weights = [
            by_rows * prior[name]
            - by_rows * c.ROW_POWER * np.log(max(distance.get(name, 0.0), 0.0) + c.ROW_NOISE)
            + by_rows * c.LABEL_POWER * self.labels * self.log_likelihood.get(name, worst)
            for name in accounts
        ]
        return dict(zip(accounts, softmax(log_weights).tolist(), strict=True))


def pooled(votes: Mapping[str, Array], weights: Mapping[str, float]) -> Array:
    """Average the accounts' probabilities, each of shape (row, class)."""
    average = np.sum([weight * votes[name] for name, weight in weights.items()], axis=0)
    return (1 - c.FLOOR) * average + c.FLOOR / average.shape[1]


def label_score(probabilities: Array, labels: Codes) -> float:
    """Return the mean log probability of the labels."""
    given = probabilities[np.arange(len(labels)), labels]
    return float(np.log((1 - c.SCORE_FLOOR) * given + c.SCORE_FLOOR / probabilities.shape[1]).mean())


class EnergyDistance:
    """Unbiased distances from ``rows``, as a share of the mean distance between two of them."""

    def __init__(self, rows: Array) -> None:
        self._centre = np.median(rows, axis=0)
        self._reach = c.WILD_DISTANCE * max(np.quantile(np.abs(rows - self._centre), 0.9), 1.0)
        self._rows = self._tamed(rows)
        pairs = max(len(rows) * (len(rows) - 1), 1)
        self._spread = distances(self._rows, self._rows).sum() / pairs

    def __call__(self, sample: Array, weights: Array | None = None) -> float:
        sample = self._tamed(sample)
        weights = np.full(len(sample), 1 / len(sample)) if weights is None else weights / weights.sum()
        between = distances(self._rows, sample).mean(axis=0) @ weights
        within = weights @ distances(sample, sample) @ weights / (1 - weights @ weights + 1e-12)
        return float((2 * between - within - self._spread) / (self._spread + c.LEAST_SCALE))

    def _tamed(self, x: Array) -> Array:
        return np.clip(np.nan_to_num(x - self._centre), -self._reach, self._reach)


def _averaged(old: Mapping[str, float], had: float, new: Mapping[str, float], has: float) -> dict[str, float]:
    return {name: (had * old.get(name, value) + has * value) / (had + has) for name, value in new.items()}

"""Keeping the inducing points where the recent rows are: a local search for weighted k-medoids.

Rows whose class was in doubt weigh more, so points gather along the boundaries. Every move blurs the latent
functions a little, so a point moves only when it is clearly of more use elsewhere.
"""

from dataclasses import dataclass

import numpy as np
from numba import njit
from numpy.typing import NDArray
from scipy.spatial.distance import cdist

from ...numerics.arrays import Array

_REMEMBERED = 768  # rows
_RENEWED = 256  # of them by one batch at most, so that several batches have a say
_CANDIDATES = 32  # new places tried at each step, once there are enough points
_WORTH_MOVING = 2.0  # the gain at the new place, over the loss at the old
_SAME_PLACE = 1e-3  # in standard deviations
_CERTAIN = 0.1  # the weight of a row whose class is certain; a toss-up has 1 more


@dataclass(frozen=True)
class Recent:
    """A sample of the latest rows, newest last."""

    rows: NDArray[np.float64]  # (rows, features)
    weights: NDArray[np.float64]  # (rows,)

    def sample(self, X: Array, rng: np.random.Generator) -> Array:
        """Return as many of a batch's rows as may join."""
        return X[rng.permutation(len(X))[: max(_RENEWED, _REMEMBERED - len(self.rows))]]

    def joined(self, rows: Array, confidence: Array) -> "Recent":
        """Add rows, given the probability of each one's likeliest class, and forget the oldest."""
        weights = np.concatenate([self.weights, _CERTAIN + 2 * np.minimum(1 - confidence, 0.5)])
        return Recent(np.vstack([self.rows, rows])[-_REMEMBERED:], weights[-_REMEMBERED:])


def follow(
    points: Array, recent: Recent, arrivals: int, most: int, rng: np.random.Generator
) -> tuple[NDArray[np.int64], Array]:
    """Return the positions of the ``points`` to keep, and new ones from among the last ``arrivals``."""
    newest = np.arange(len(recent.rows) - arrivals, len(recent.rows))
    keys = rng.exponential(size=arrivals) / recent.weights[newest]  # a weighted draw without replacement
    candidates = newest[keys.argsort()[: _CANDIDATES + 4 * (most - len(points))]]
    places = np.vstack([points, recent.rows[candidates]])
    distance = cdist(places, recent.rows) * recent.weights
    offered = distance[len(points) :].copy()
    if len(points) == most:
        # Among many features every row is far from all others, and would win a point by serving only itself.
        offered[np.arange(len(candidates)), candidates] = np.inf
    # Two neighbours gain exactly as much as each other, and rounding error must not choose between them.
    favour = rng.uniform(1.0, 1.01, len(places))
    chosen = list(range(len(points))) or [int((distance.sum(axis=1) * favour).argmin())]
    for _ in range(min(most, len(candidates))):
        nearest, losses = _nearest_and_losses(distance, np.array(chosen))
        gains = (nearest.sum() - np.minimum(offered, nearest).sum(axis=1)) * favour[len(points) :]
        best = int(gains.argmax())
        if gains[best] < _SAME_PLACE:
            break
        if len(chosen) == most:
            losses = (losses + _SAME_PLACE) * favour[chosen]
            if gains[best] < _WORTH_MOVING * losses.min():
                break
            del chosen[int(losses.argmin())]
        chosen.append(len(points) + best)
    positions = np.sort(chosen)
    return positions[positions < len(points)], places[positions[positions >= len(points)]]


@njit(cache=True, nogil=True)
def _nearest_and_losses(distance: Array, chosen: NDArray[np.int64]) -> tuple[Array, Array]:
    """Return each row's distance from the ``chosen`` places, and the sum's growth without each place."""
    rows = distance.shape[1]
    nearest, second, owner = np.full(rows, np.inf), np.full(rows, np.inf), np.zeros(rows, dtype=np.int64)
    for position, place in enumerate(chosen):
        for row in range(rows):
            apart = distance[place, row]
            owner[row] = position if apart < nearest[row] else owner[row]
            second[row] = min(second[row], max(apart, nearest[row]))
            nearest[row] = min(nearest[row], apart)
    return nearest, np.bincount(owner, second - nearest, len(chosen))

"""Keeping the inducing points where the recent rows are: a local search for k-medoids.

Every move blurs the latent functions a little, so a point moves only when it is clearly of more use elsewhere.
"""

import numpy as np
from numpy.typing import NDArray
from scipy.spatial.distance import cdist

from ..gp.softmax import Array

_REMEMBERED = 1024  # rows
_RENEWED = 256  # of them by one batch at most, so that several batches have a say
_WORTH_MOVING = 2.0  # the gain at the new place, over the loss at the old
_SAME_PLACE = 1e-3  # in standard deviations


def remember(recent: Array, X: Array, rng: np.random.Generator) -> Array:
    """Return the recent rows after a batch, newest last."""
    room = max(_RENEWED, _REMEMBERED - len(recent))
    return np.vstack([recent, X[rng.permutation(len(X))[:room]]])[-_REMEMBERED:]


def follow(
    points: Array, recent: Array, arrivals: int, most: int, rng: np.random.Generator
) -> tuple[NDArray[np.int64], Array]:
    """Return the positions of the ``points`` to keep, and the new ones, which are among the last ``arrivals``."""
    places = np.vstack(
        [points, recent[len(recent) - min(arrivals, 4 * most - 3 * len(points), len(recent)) :]]
    )
    distance = cdist(places, recent)
    offered = distance[len(points) :]
    # Two neighbours gain exactly as much as each other, and rounding error must not choose between them.
    favour = rng.uniform(1.0, 1.01, len(places))
    chosen = list(range(len(points))) or [int((distance.sum(axis=1) * favour).argmin())]
    nearest = distance[chosen].min(axis=0)
    for _ in range(most if len(offered) else 0):
        gains = (nearest.sum() - np.minimum(offered, nearest).sum(axis=1)) * favour[len(points) :]
        best = int(gains.argmax())
        if gains[best] < _SAME_PLACE:
            break
        if len(chosen) == most:
            losses = (_losses(distance[chosen]) + _SAME_PLACE) * favour[chosen]
            if gains[best] < _WORTH_MOVING * losses.min():
                break
            del chosen[int(losses.argmin())]
        chosen.append(len(points) + best)
        nearest = distance[chosen].min(axis=0)
    positions = np.sort(chosen)
    return positions[positions < len(points)], places[positions[positions >= len(points)]]


def _losses(distance: Array) -> Array:
    """Return how much farther the rows would be from a point, in all, without each of the points."""
    owner, rows = distance.argmin(axis=0), np.arange(distance.shape[1])
    nearest, others = distance[owner, rows], distance.copy()
    others[owner, rows] = np.inf
    return np.bincount(owner, others.min(axis=0) - nearest, minlength=len(distance))

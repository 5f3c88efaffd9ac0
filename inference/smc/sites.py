"""Fit a Gaussian site to one step's likelihood, from its values alone."""

from collections.abc import Callable

import numpy as np

from ..numerics.arrays import Array

_STEP_LENGTHS = 2.0 ** np.arange(1, -14, -1)
_MOST_ITERATIONS = 60
_WIDE = 3**0.5  # SDs; differences over this distance are Gauss-Hermite averages over the posterior


def fit_site(heights: Callable[[Array], Array], mean: Array, covariance: Array) -> tuple[Array, Array, Array]:
    """Return the centre, slope and upper root of a quadratic for the log likelihood ``heights(points)``.

    Newton's method finds the mode of its product with the prediction N(``mean``, ``covariance``). The slope
    and curvature are then averaged over that posterior, which leaves the least variance in the weights.
    """
    scale = np.sqrt(np.maximum(covariance.diagonal(), 1e-300))
    variances, directions = np.linalg.eigh(covariance / np.outer(scale, scale))
    sd = np.sqrt(np.maximum(variances, 1e-12))
    basis, whiten = scale[:, None] * directions * sd, (directions / sd).T / scale

    def standard(points: Array) -> Array:
        """In these coordinates the prediction is standard normal."""
        found = heights(mean[:, None] + basis @ points)
        return np.where(np.isfinite(found), found, -np.inf)

    size = len(mean)
    point, axes = np.zeros(size), np.eye(size)
    centre, slope, root, is_at_mode = point, np.zeros(size), np.zeros((size, size)), False
    averages = 0
    with np.errstate(all="ignore"):
        for _ in range(_MOST_ITERATIONS):
            found = _differences(standard, point, axes * (_WIDE if is_at_mode else 1e-3))
            if found is None or (averages := averages + is_at_mode) > 2:
                break
            values, vectors = np.linalg.eigh(found[1])
            values = np.clip(values, 0.0, 1e14)
            centre, slope, root = point, found[0], (vectors * np.sqrt(values)).T
            axes = vectors / np.sqrt(1 + values)
            direction = axes @ (axes.T @ (slope - centre))
            tried = centre[:, None] + direction[:, None] * np.r_[_STEP_LENGTHS, 0.0]
            scores = standard(tried) - (tried**2).sum(axis=0) / 2
            point = centre + direction if is_at_mode else tried[:, scores.argmax()]
            is_at_mode = is_at_mode or not scores.max() > scores[-1] + 1e-3
    return mean + basis @ centre, whiten.T @ slope, np.linalg.qr(root @ whiten, mode="r")


def _differences(heights: Callable[[Array], Array], point: Array, steps: Array) -> tuple[Array, Array] | None:
    """Return the slope and the negative Hessian over the columns of ``steps``, if they are finite."""
    size = len(point)
    i, j = np.triu_indices(size, 1)
    corners = [first * steps[:, i] + second * steps[:, j] for first in (1, -1) for second in (1, -1)]
    values = heights(point[:, None] + np.hstack([np.zeros((size, 1)), steps, -steps, *corners]))
    if not np.isfinite(values).all():
        return None
    centre, (up, down), (both, left, right, neither) = (
        values[0],
        values[1 : 1 + 2 * size].reshape(2, -1),
        values[1 + 2 * size :].reshape(4, -1),
    )
    slope, curvature = (up - down) / 2, np.diag(2 * centre - up - down)
    curvature[i, j] = curvature[j, i] = (left + right - both - neither) / 4
    # Each slope changes along the other axes, where the three-point rule puts a third of the mass at the
    # ends.
    changes = np.bincount(i, (both + left - right - neither) / 4 - slope[i], size)
    changes += np.bincount(j, (both - left + right - neither) / 4 - slope[j], size)
    inverse = np.linalg.inv(steps)
    return inverse.T @ (slope + changes / 3), inverse.T @ curvature @ inverse

"""Fit a Gaussian site to one step's likelihood, from its values alone."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from ..numerics.arrays import Array

_STEP_LENGTHS = 2.0 ** np.arange(1, -14, -1)
_MOST_ITERATIONS = 60
_MOST_CLIMBS = 4
_VALLEY = 1.0  # in log density
_LEAST_MASS = 0.02  # of another mode, over that of the one which is followed
_WIDE = 3**0.5  # SDs; differences over this distance are Gauss-Hermite averages over the posterior


def fit_site(heights: Callable[[Array], Array], mean: Array, covariance: Array) -> tuple[Array, bool]:
    """Return a quadratic for the log likelihood ``heights(points)``, and whether there are other modes.

    Newton's method finds the mode of its product with the prediction N(``mean``, ``covariance``). The slope
    and curvature are then averaged over that posterior, which leaves the least variance in the weights.
    """
    basis, whiten = _whitening(covariance)

    def standard(points: Array) -> Array:
        """In these coordinates the prediction is standard normal."""
        found = heights(mean[:, None] + basis @ points)
        return np.where(np.isfinite(found), found, -np.inf)

    size = len(mean)
    point, axes = np.zeros(size), np.eye(size)
    centre, slope, root, is_at_mode = point, np.zeros(size), np.zeros((size, size)), False
    averages, last_mass, predicted = 0, -np.inf, np.random.default_rng(0).standard_normal((size, 64))
    with np.errstate(all="ignore"):
        for _ in range(_MOST_ITERATIONS):
            found = _differences(standard, point, axes * (_WIDE if is_at_mode else 1e-3))
            if found is None or (averages := averages + is_at_mode) > 2:
                break
            values, vectors = np.linalg.eigh(found[1])
            values = np.clip(values, 0.0, 1e14)
            axes = vectors / np.sqrt(1 + values)
            direction = axes @ (axes.T @ (found[0] - point))
            # A poor proposal finds too little mass. Averaging gives one if it reaches a wall of the
            # likelihood.
            draws = (point + direction)[:, None] + axes @ predicted
            weights = standard(draws) + (predicted**2 - draws**2).sum(axis=0) / 2
            mass = np.logaddexp.reduce(weights) - np.log1p(values).sum() / 2
            if is_at_mode and mass < last_mass - 1:
                break
            centre, slope, root, last_mass = point, found[0], (vectors * np.sqrt(values)).T, mass
            tried = centre[:, None] + direction[:, None] * np.r_[_STEP_LENGTHS, 0.0]
            scores = standard(tried) - (tried**2).sum(axis=0) / 2
            point = centre + direction if is_at_mode else tried[:, scores.argmax()]
            is_at_mode = is_at_mode or not scores.max() > scores[-1] + 1e-3
        has_other_modes = _has_other_modes(lambda x: standard(x) - (x**2).sum(axis=0) / 2, point, predicted)
    return _packed(mean + basis @ centre, whiten.T @ slope, root @ whiten), has_other_modes


def _has_other_modes(posterior: Callable[[Array], Array], mode: Array, starts: Array) -> bool:
    """Whether a climb from any of ``starts`` ends beyond a valley, at a peak that holds some of the mass.

    A dip on the straight line to the mode only picks the starts, since a curved ridge has one too.
    """
    starts = starts[:, np.argsort(-posterior(starts))]
    beyond = np.flatnonzero(_dips(posterior, starts, mode))[:_MOST_CLIMBS]
    if not beyond.size:
        return False
    mode, log_mass = _climb(posterior, mode)
    for start in starts.T[beyond]:
        peak, other_mass = _climb(posterior, start)
        if other_mass > log_mass + np.log(_LEAST_MASS) and _dips(posterior, peak[:, None], mode)[0]:
            return True
    return False


def _dips(posterior: Callable[[Array], Array], points: Array, mode: Array) -> NDArray[np.bool_]:
    """Whether the log density falls below that of both ends, on the way from each of ``points``."""
    line = points[:, None] + np.linspace(0, 1, 9)[:, None] * (mode[:, None] - points)[:, None]
    found = posterior(line.reshape(len(mode), -1)).reshape(line.shape[1:])
    return found.min(axis=0) < np.minimum(found[0], found[-1]) - _VALLEY


def _climb(posterior: Callable[[Array], Array], point: Array) -> tuple[Array, float]:
    """Return the peak that Newton's method reaches, and Laplace's estimate of its log mass, less a constant.

    A climb that does not arrive has found no mass.
    """
    axes = np.eye(len(point))
    for _ in range(_MOST_ITERATIONS):
        if (found := _differences(posterior, point, axes * 1e-3)) is None:
            break
        values, vectors = np.linalg.eigh(found[1])
        precisions = np.clip(np.abs(values), 1.0, 1e14)  # no flatter than the prediction
        axes = vectors / np.sqrt(precisions)
        tried = point[:, None] + (axes @ (axes.T @ found[0]))[:, None] * np.r_[_STEP_LENGTHS, 0.0]
        scores = posterior(tried)
        if not scores.max() > scores[-1] + 1e-4:
            return point, scores[-1] - np.log(precisions).sum() / 2
        point = tried[:, scores.argmax()]
    return point, -np.inf


def site_over(heights: Callable[[Array], Array], draws: Array) -> Array | None:
    """Return the quadratic with the mean slope and curvature over the columns of ``draws``, if finite."""
    if not (np.abs(draws) < 1e100).all():
        return None
    mean, (basis, whiten) = draws.mean(axis=1), _whitening(np.atleast_2d(np.cov(draws)))
    with np.errstate(all="ignore"):
        found = _differences(
            lambda x: heights(mean[:, None] + basis @ x), np.zeros(len(mean)), _WIDE * np.eye(len(mean))
        )
    if found is None:
        return None
    values, vectors = np.linalg.eigh(found[1])
    return _packed(mean, whiten.T @ found[0], (vectors * np.sqrt(np.clip(values, 0.0, 1e14))).T @ whiten)


def _whitening(covariance: Array) -> tuple[Array, Array]:
    """Return a root of the covariance, and its inverse."""
    scale = np.sqrt(np.maximum(covariance.diagonal(), 1e-200))
    variances, directions = np.linalg.eigh(covariance / np.outer(scale, scale))
    sd = np.sqrt(np.maximum(variances, 1e-12))
    return scale[:, None] * directions * sd, (directions / sd).T / scale


def _packed(centre: Array, slope: Array, root: Array) -> Array:
    """Lay a site out as ``SiteBelief`` reads it, with its root made upper triangular."""
    return np.concatenate([centre, slope, np.linalg.qr(root, mode="r")[np.triu_indices(len(root))]])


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

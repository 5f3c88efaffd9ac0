"""A Gaussian that resembles the posterior, from draws and their gradients.

If draws have the covariance C and their gradients G, the Gaussian nearest in Fisher divergence has the
covariance that solves ``Σ G Σ = C``: the geometric mean of C and the inverse of G (Seyboldt, Carlson and
Carpenter, "Preconditioning Hamiltonian Monte Carlo by minimizing Fisher divergence"). For a Gaussian
posterior it is exact as soon as the draws span the space, even if they are not yet draws of it.
"""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ..numerics.arrays import Array

_WORTH_A_DIRECTION = math.log(1.5)  # a smaller factor of variance is left to the diagonal
_RIDGE = 1e-9


@dataclass(frozen=True)
class Metric:
    """The Gaussian of covariance ``D (I + U (Λ - I) Uᵀ) D``, whose inverse is the mass matrix."""

    mean: Array
    scales: Array
    """D, of shape (size, 1)."""
    directions: Array
    """U, whose columns are orthonormal."""
    variances: Array
    """Λ, of shape (directions, 1)."""
    widest: float = 1.0
    """The largest SD that the posterior has left, in this Gaussian's units."""

    @classmethod
    def diagonal(cls, mean: Array, scales: Array) -> "Metric":
        """Return a Gaussian with no correlations."""
        return cls(mean, scales, np.empty((len(mean), 0)), np.empty((0, 1)))

    def _power(self, x: Array, power: float) -> Array:
        return x + self.directions @ ((self.variances**power - 1) * (self.directions.T @ x))

    @cached_property
    def _factors(self) -> tuple[Array, Array]:
        stretched = self.directions * (self.variances - 1).T
        # Single precision is twice as quick, but would lose a very narrow direction to cancellation.
        precision = np.float32 if self.variances.min() > 1e-3 and self.variances.max() < 1e3 else float
        return stretched.astype(precision), np.ascontiguousarray(self.directions.T, precision)

    def velocity(self, momentum: Array) -> Array:
        """Multiply by the covariance."""
        if not len(self.variances):
            return self.scales**2 * momentum
        (stretched, across), velocity = self._factors, self.scales * momentum
        velocity += stretched @ (across @ velocity.astype(across.dtype, copy=False))
        velocity *= self.scales
        return velocity

    def momentum(self, noise: Array) -> Array:
        """Turn standard normal ``noise`` into draws whose covariance is the mass matrix."""
        return self._power(noise, -0.5) / self.scales

    def draws(self, noise: Array) -> Array:
        """Turn standard normal ``noise`` into draws of the Gaussian."""
        return self.mean + self.scales * self._power(noise, 0.5)

    def __call__(self, points: Array) -> tuple[Array, Array]:
        """Return the Gaussian's log density at each point, and its gradient."""
        standard = (points - self.mean) / self.scales
        pull = self._power(standard, -1.0)
        log_volume = np.log(self.scales).sum() + np.log(self.variances).sum() / 2
        constant = log_volume + len(points) * math.log(2 * math.pi) / 2
        return -(standard * pull).sum(axis=0) / 2 - constant, -pull / self.scales


def fit_metric(points: Array, gradients: Array, rank: int, rng: np.random.Generator) -> Metric:
    """Return the nearest Gaussian that departs from a diagonal one in at most ``rank`` directions.

    Where that is not every direction, the first half of the draws choose them and the second half measure
    them: the same draws would overrate whatever they chose.
    """
    (size, count), mean = points.shape, points.mean(axis=1, keepdims=True)
    x, g = points - mean, gradients - gradients.mean(axis=1, keepdims=True)
    spread, steepness = _sd(x), _sd(g)
    with np.errstate(all="ignore"):
        scales = np.sqrt(spread / steepness)
    scales = np.where(np.isfinite(scales) & (scales > 0), scales, np.where(spread > 0, spread, 1.0))
    scales = np.minimum(scales, np.where(spread > 0, 2 * spread, np.inf))  # where the density is flat
    x, g = x / scales, g * scales

    if size <= min(rank, count // 3):
        basis, covariance, precision = None, _second_moment(x), _second_moment(g)
    elif each := min(rank // 2, count // 12):
        first, second = slice(count // 2), slice(count // 2, None)
        basis = np.linalg.qr(np.hstack([_leading(x[:, first], each, rng), _leading(g[:, first], each, rng)]))[
            0
        ]
        covariance, precision = _second_moment(basis.T @ x[:, second]), _second_moment(basis.T @ g[:, second])
    else:
        return Metric.diagonal(mean, scales)

    variances, directions = np.linalg.eigh(_geometric_mean(covariance, precision))
    variances = np.maximum(variances, _RIDGE)
    left = ((covariance @ directions) * directions).sum(axis=0) / variances
    kept = np.abs(np.log(variances)) > _WORTH_A_DIRECTION
    directions = directions[:, kept] if basis is None else basis @ directions[:, kept]
    metric = Metric(mean, scales, directions, variances[kept, None])
    widest = max(math.sqrt(left.max()), _sd(metric._power(x, -0.5)).max())
    return Metric(mean, scales, directions, metric.variances, widest)


def _sd(centred: Array) -> Array:
    return np.sqrt(np.einsum("ij,ij->i", centred, centred) / centred.shape[1])[:, None]


def _second_moment(x: Array) -> Array:
    moment = x @ x.T / x.shape[1]
    return moment + np.eye(len(x)) * (_RIDGE * np.trace(moment) / len(x) + 1e-6)


def _leading(x: Array, count: int, rng: np.random.Generator) -> Array:
    """Return a basis near the directions of most variance (Halko, Martinsson and Tropp, 2011)."""
    sketch = x @ (x.T @ (x @ rng.standard_normal((x.shape[1], count))))
    return sketch / np.maximum(np.linalg.norm(sketch, axis=0), 1e-300)


def _geometric_mean(covariance: Array, precision: Array) -> Array:
    """Solve ``Σ precision Σ = covariance``."""
    root = np.linalg.cholesky(precision)
    values, vectors = np.linalg.eigh(root.T @ covariance @ root)
    half = np.linalg.solve(root.T, vectors * np.maximum(values, 0) ** 0.25)
    return half @ half.T

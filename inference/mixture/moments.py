"""What one hypothesis assumes and believes, and how the belief spreads as time passes."""

import math
from typing import NamedTuple

import numpy as np
from numba import njit
from numpy.typing import NDArray

from driftbayes.models import COVARIANCES, START_SPEED, Mixture

from ..numerics.arrays import Array
from . import constants as c

Codes = NDArray[np.int64]

SPHERICAL, DIAGONAL, POOLED, FULL = map(COVARIANCES.index, ("spherical", "diagonal", "pooled", "full"))

_OPTIONS = {"error_model": "numpy", "fastmath": {"contract", "reassoc"}, "no_cfunc_wrapper": True}
compiled = njit(cache=True, nogil=True, **_OPTIONS)
private = njit(no_cpython_wrapper=True, **_OPTIONS)
"""For functions that only compiled code may call. With no wrapper for Python, they compile sooner."""


class Shape(NamedTuple):
    """What a hypothesis assumes about the distribution of a component."""

    covariance: int  # a position in COVARIANCES
    tail_df: float
    ridge: float  # variance added in every direction, in standardised units


class Dynamics(NamedTuple):
    """What a hypothesis assumes about drift; see :func:`driftbayes.models.drifting_gaussians`."""

    mean_drift: float
    velocity_drift: float
    variance_drift: float
    share_drift: float
    common_drift: float


STILL = Dynamics(0.0, 0.0, 0.0, 0.0, 0.0)


class Moments(NamedTuple):
    """A posterior over K components in d features, in conjugate families.

    Means and velocities are jointly Gaussian with covariance ``spread ⊗ unit``. That one Kronecker product
    lets components share drift at the cost of a Kalman filter on 2K numbers, however many features there are.
    Covariances are inverse Wishart and weights are Dirichlet, each given by its centre and the rows it is
    worth.
    """

    owner: Codes  # (K,) each component's class
    weight: Array  # (K,)
    weight_rows: float
    motion: Array  # (2K, d) the means, then the velocities
    spread: Array  # (2K, 2K)
    unit: Array  # (d, d) the covariance in which drift is measured
    covariance: Array  # (K, d, d)
    covariance_rows: Array  # (K,)

    @property
    def mean(self) -> Array:
        return self.motion[: len(self.owner)]

    @classmethod
    def of(cls, mixture: Mixture, rows: Array, shape: Shape, unit: Array | None = None) -> "Moments":
        """Return the belief in a mixture whose components were estimated from so many ``rows``, at rest."""
        count, features = mixture.mean.shape
        ridge = shape.ridge * np.eye(features)
        covariance = mixture.covariance + ridge
        unit = mixture.average_covariance + ridge if unit is None else unit
        precision = np.einsum("kii->k", np.linalg.solve(covariance, unit[None])) / features
        return cls(
            owner=mixture.owner,
            weight=mixture.weight,
            weight_rows=float(rows.sum()),
            motion=np.vstack([mixture.mean, np.zeros_like(mixture.mean)]),
            spread=np.diag(np.append(1 / (rows * precision + 1), np.zeros(count))),
            unit=unit,
            covariance=covariance,
            covariance_rows=features + (np.full(count, rows.sum()) if shape.covariance == POOLED else rows),
        )

    def select(self, components: Codes) -> "Moments":
        """Return a copy with these components, which may repeat. Weights are left for the caller to set."""
        both = np.concatenate([components, components + len(self.owner)])
        return self._replace(
            owner=self.owner[components],
            weight=self.weight[components],
            motion=self.motion[both],
            spread=np.ascontiguousarray(self.spread[np.ix_(both, both)]),
            covariance=self.covariance[components],
            covariance_rows=self.covariance_rows[components],
        )

    def shifted(self, shift: Array) -> "Moments":
        """Return a copy with every mean moved alike."""
        return self._replace(motion=np.vstack([self.mean + shift, self.motion[len(self.owner) :]]))

    def frozen(self) -> "Moments":
        """Return a copy so certain that no batch moves it."""
        rows = np.full_like(self.covariance_rows, 1e9)
        return self._replace(spread=np.zeros_like(self.spread), covariance_rows=rows, weight_rows=1e9)

    def with_unknown_velocity(self, common: float, only: int | None = None) -> "Moments":
        """Return a copy in which velocities, or ``only`` one, are as uncertain as at a stream's start."""
        count = len(self.owner)
        which = np.ones(count) if only is None else np.eye(count)[only]
        spread = self.spread.copy()
        spread[count:, count:] += START_SPEED**2 * (
            common * np.outer(which, which) + (1 - common) * np.diag(which)
        )
        return self._replace(spread=spread)


@compiled
def covariance_parameters(shape: Shape, features: int) -> int:
    """Return the number of free entries in one covariance matrix."""
    if shape.covariance == SPHERICAL:
        return 1
    return features if shape.covariance == DIAGONAL else features * (features + 1) // 2


@compiled
def forecast(moments: Moments, shape: Shape, dynamics: Dynamics, dt: float) -> Moments:
    """Return the belief after ``dt`` with no rows: Kalman's prediction, and its analogues."""
    count, features = len(moments.owner), moments.motion.shape[1]
    motion, spread = moments.motion.copy(), moments.spread.copy()
    for k in range(count):
        for other in range(count):
            correlation = 1.0 if k == other else dynamics.common_drift
            spread[k, other] += correlation * dynamics.mean_drift**2 * dt
            spread[count + k, count + other] += correlation * dynamics.velocity_drift**2 * dt
    # The mean moves by the new velocity. Without velocity drift there is no velocity at all.
    keep = 1.0 if dynamics.velocity_drift > 0 else 0.0
    for k in range(count):
        for j in range(features):
            motion[count + k, j] *= keep
            motion[k, j] += dt * motion[count + k, j]
        for other in range(2 * count):
            spread[count + k, other] *= keep
            spread[k, other] += dt * spread[count + k, other]
    for k in range(count):
        for other in range(2 * count):
            spread[other, count + k] *= keep
            spread[other, k] += dt * spread[other, count + k]

    # A log-variance known from n rows has variance 2 / n, and one of K log shares has variance about K / n.
    covariance_rows, weight = moments.covariance_rows.copy(), moments.weight.copy()
    variances_per_row = features if shape.covariance == SPHERICAL else 1
    total = 0.0
    for k in range(count):
        blur = dynamics.variance_drift**2 * dt * variances_per_row / 2
        covariance_rows[k] = 1 / (1 / covariance_rows[k] + blur)
        weight[k] = max(weight[k], c.LEAST_WEIGHT) if dynamics.share_drift > 0 else weight[k]
        total += weight[k]
    for k in range(count):
        weight[k] /= total
    weight_rows = 1 / (1 / moments.weight_rows + dynamics.share_drift**2 * dt / count)
    return Moments(
        moments.owner, weight, weight_rows, motion, spread, moments.unit, moments.covariance, covariance_rows
    )


@compiled
def blurred_covariance(moments: Moments) -> Array:
    """Return each component's covariance, widened by the uncertainty in its mean."""
    blurred = moments.covariance.copy()
    for k in range(len(blurred)):
        for i in range(len(moments.unit)):
            for j in range(len(moments.unit)):
                blurred[k, i, j] += moments.spread[k, k] * moments.unit[i, j]
    return blurred


@compiled
def whiten(covariance: Array) -> tuple[Array, Array]:
    """For a stack of covariances, return lower-triangular ``W`` with ``W Σ W' = I``, and ``log det W``.

    Unlike LAPACK's, this factorisation has no overhead on 2 by 2 matrices, and survives one that rounding has
    made singular.
    """
    count, size, _ = covariance.shape
    inverse, log_determinant, row = np.zeros_like(covariance), np.zeros(count), np.empty(size)
    for k in range(count):
        whitening = inverse[k]
        for i in range(size):
            left = covariance[k, i, i]
            for j in range(i):  # row i of the Cholesky factor
                total = 0.0
                for m in range(j + 1):
                    total += whitening[j, m] * covariance[k, i, m]
                row[j] = total
                left -= total * total
            scale = 1 / math.sqrt(max(left, 1e-12 * covariance[k, i, i]))
            for j in range(i):
                for m in range(j + 1):
                    whitening[i, m] -= scale * row[j] * whitening[j, m]
            whitening[i, i] = scale
            log_determinant[k] += math.log(scale)
    return inverse, log_determinant


@compiled
def trace_against(whitening: Array, matrix: Array) -> float:
    """Return ``trace(Σ⁻¹ matrix)`` given the whitening of ``Σ``."""
    total = 0.0
    for i in range(len(matrix)):
        for j in range(i + 1):
            product = 0.0
            for m in range(i + 1):
                product += matrix[j, m] * whitening[i, m]
            total += whitening[i, j] * product
    return total

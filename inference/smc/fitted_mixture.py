"""A mixture fitted to parameter particles: a proposal for their moves, or a prior in place of old data."""

import math
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from ..numerics.arrays import Array

_MOST_COMPONENTS = 4
_POINTS_PER_NUMBER = 5  # that is fitted
_ITERATIONS = 12


@dataclass(frozen=True)
class FittedMixture:
    """Student-t components, or Gaussian ones if ``freedom`` is infinite. Points are (dimensions, count)."""

    weights: Array  # (components,)
    means: Array  # (components, dimensions)
    roots: Array  # (components, dimensions, dimensions), lower triangular
    freedom: float = math.inf

    @classmethod
    def fit(cls, points: Array, rng: np.random.Generator, most_components: int = _MOST_COMPONENTS) -> Self:
        """Fit Gaussians by expectation-maximisation, as many as the distinct points can support."""
        (size, count), distinct = points.shape, np.unique(points[0]).size
        components = int(
            np.clip(distinct // (_POINTS_PER_NUMBER * (size + 1) * (size + 2) // 2), 1, most_components)
        )
        variances = points.var(axis=1) + (1e-9 * np.abs(points).max(axis=1)) ** 2 + 1e-300
        white = (points - points.mean(axis=1, keepdims=True)) / np.sqrt(variances)[:, None]
        seeds = white[:, rng.choice(count, components, replace=False)]
        shares = np.eye(components)[((white[:, None] - seeds[:, :, None]) ** 2).sum(axis=0).argmin(axis=0)].T
        for _ in range(_ITERATIONS if components > 1 else 1):
            mass = shares.sum(axis=1) + 1e-9
            means = shares @ points.T / mass[:, None]
            centred = points - means[:, :, None]
            scatter = (centred * shares[:, None]) @ centred.mT / mass[:, None, None]
            # A component of few points leans on the overall spread, so that it cannot shrink on to copies.
            lean = (size + 1) / (size + 1 + mass * distinct / count)
            floor = np.where(components > 1, lean**2, 0.0)[:, None] * variances + 1e-10 * variances
            own = lean[:, None] * scatter.diagonal(axis1=1, axis2=2) * (distinct < 3 * size)
            fitted = cls(
                mass / mass.sum(), means, np.linalg.cholesky(scatter + (floor + own)[:, None] * np.eye(size))
            )
            heights = fitted._by_component(points)
            shares = np.exp(heights - np.logaddexp.reduce(heights, axis=0))
        return fitted

    def joined(self, other: "FittedMixture") -> "FittedMixture":
        """Return an even mixture of the two."""
        parts = (np.concatenate(pair) for pair in ((self.means, other.means), (self.roots, other.roots)))
        return FittedMixture(np.r_[self.weights, other.weights] / 2, *parts)  # type: ignore[arg-type]

    def distances(self, points: Array) -> Array:
        """Return how many SDs each point is from its nearest component."""
        white = np.linalg.inv(self.roots) @ (points - self.means[:, :, None])
        return np.sqrt((white**2).sum(axis=1).min(axis=0))

    def with_tails(self) -> "FittedMixture":
        """Return a proposal: heavy tails, though less so in many dimensions, where they cost more."""
        return replace(self, freedom=4.0 + self.means.shape[1])

    def draw(self, count: int, rng: np.random.Generator) -> Array:
        chosen = rng.choice(len(self.weights), count, p=self.weights)
        steps = np.einsum("pij,pj->pi", self.roots[chosen], rng.standard_normal((count, self.means.shape[1])))
        if math.isfinite(self.freedom):
            steps *= np.sqrt(self.freedom / rng.chisquare(self.freedom, (count, 1)))
        return (self.means[chosen] + steps).T

    def log_density(self, points: Array) -> Array:
        return np.logaddexp.reduce(self._by_component(points), axis=0)

    def _by_component(self, points: Array) -> Array:
        size, df = len(points), self.freedom
        distance = ((np.linalg.inv(self.roots) @ (points - self.means[:, :, None])) ** 2).sum(axis=1)
        if math.isfinite(df):
            constant = math.lgamma((df + size) / 2) - math.lgamma(df / 2) - size / 2 * math.log(df * math.pi)
            kernel = constant - (df + size) / 2 * np.log1p(distance / df)
        else:
            kernel = -(distance + size * math.log(2 * math.pi)) / 2
        return (
            kernel
            + (np.log(self.weights) - np.log(self.roots.diagonal(axis1=1, axis2=2)).sum(axis=1))[:, None]
        )

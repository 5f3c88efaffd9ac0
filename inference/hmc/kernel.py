"""One Hamiltonian move of many chains in step (Neal, 2011).

All chains take the same number of leapfrog steps, so that one call gives all their gradients. Each draws its
own step size, which varies the length of the path, and lets some moves into places that are too narrow for
the usual step.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from ..numerics.arrays import Array, Indices
from .metric import Metric

type LogDensity = Callable[[Array], tuple[Array, Array]]
"""From points of shape (size, particles) to their log densities and gradients."""

ACCEPTANCE = 0.8
MOST_LEAPS = 256
_JITTER = 0.3, 1.3
_DIVERGENCE = 1000.0  # of energy, as in Stan and PyMC


class Points(NamedTuple):
    """Positions, with the log density and its gradient. The last axis counts them."""

    position: Array
    log_density: Array
    gradient: Array

    @classmethod
    def at(cls, density: LogDensity, position: Array) -> "Points":
        """Evaluate ``density``. Where it or its gradient is not finite, the log density is ``-inf``."""
        with np.errstate(all="ignore"):
            log_density, gradient = density(position)
            is_valid = np.isfinite(log_density + gradient.sum(axis=0) + position.sum(axis=0))
        return cls(position, np.where(is_valid, log_density, -math.inf), gradient)

    def take(self, chosen: Indices) -> "Points":
        """Return the ``chosen`` points."""
        return Points(*(np.take(part, chosen, axis=-1) for part in self))


class Move(NamedTuple):
    """Where the chains are after a move, and for each its chance of acceptance and whether it diverged."""

    points: Points
    acceptance: Array
    diverged: Array
    rescaled: tuple[float, ...] = ()  # the mean acceptance of each move along a funnel that followed


@dataclass(frozen=True)
class Kernel:
    """A metric, and a step size in its units."""

    metric: Metric
    step: float
    most_leaps: int = MOST_LEAPS

    @property
    def leaps(self) -> int:
        """Enough, on average, for a quarter of the slowest period: that gives an independent draw."""
        wanted = math.pi / 2 * self.metric.widest / (self.step * sum(_JITTER) / 2)
        return int(np.clip(round(wanted), 2, self.most_leaps))

    @property
    def gradients(self) -> int:
        """How many a move computes for each chain."""
        return self.leaps

    def tuned(self, move: Move, gain: float) -> Self:
        """Take a Robbins-Monro step towards the wanted acceptance."""
        return replace(self, step=self.step * math.exp(gain * (move.acceptance.mean() - ACCEPTANCE)))

    def move(self, density: LogDensity, start: Points, rng: np.random.Generator) -> Move:
        """Make one move, which leaves ``density`` unchanged."""
        steps = self.step * rng.uniform(*_JITTER, len(start.log_density))
        return leapfrog(density, start, self.metric, steps, self.leaps, rng)


def leapfrog(
    density: LogDensity, start: Points, metric: Metric, steps: Array, leaps: int, rng: np.random.Generator
) -> Move:
    """Draw momenta, take ``leaps`` steps of each chain's own size, and accept or refuse the end."""
    noise = rng.standard_normal(start.position.shape)
    with np.errstate(all="ignore"):
        # Momenta are kept times the step, which saves a pass over the arrays.
        squares = steps**2
        push = metric.momentum(noise) * steps + squares / 2 * start.gradient
        position = start.position + metric.velocity(push)
        for _ in range(leaps - 1):
            push += squares * density(position)[1]
            position += metric.velocity(push)
        end = Points.at(density, position)
        push += squares / 2 * end.gradient
        kinetic = np.einsum("ij,ij->j", push, metric.velocity(push)) / squares
        gain = end.log_density - start.log_density - (kinetic - np.einsum("ij,ij->j", noise, noise)) / 2
    gain = np.where(np.isfinite(gain), gain, -math.inf)
    acceptance = np.exp(np.minimum(gain, 0.0))
    accepted = rng.random(len(gain)) < acceptance
    points = Points(*(np.where(accepted, new, old) for new, old in zip(end, start, strict=True)))
    return Move(points, acceptance, gain < -_DIVERGENCE)

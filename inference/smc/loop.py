"""The one filter loop: resample if need be, propagate, and reweight.

The loop never looks inside a state. A cloud of particles, a list of Gaussian beliefs and a population of
whole inner filters are all the same to it, so a sampler only says how its state moves and how it is copied.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, Self

import numpy as np

from ..numerics.arrays import Array, Indices
from ..numerics.counter_rng import fill_uniform
from ..numerics.resampling import SCHEMES
from ..numerics.weights import normalise, reweighted


class Kernel[Parameters, State, Data](Protocol):
    """How a weighted state moves. Static parameters ``theta`` are an input, and no part of the state."""

    def propagate(self, theta: Parameters, state: State, data: Data) -> tuple[State, Array]:
        """Return the next state, and each particle's incremental log weight."""

    def take(self, state: State, ancestors: Indices) -> State:
        """Return the state whose particle ``i`` is a copy of particle ``ancestors[i]``."""


class Weights(NamedTuple):
    """Importance weights. After a step, ``log_total`` is that step's log evidence."""

    log: Array  # (particles,) not normalised
    log_total: float
    ess: float

    @classmethod
    def equal(cls, particles: int) -> Self:
        return cls(np.zeros(particles), math.log(particles), float(particles))

    @property
    def normalised(self) -> Array:
        return normalise(self.log)[0]

    def times(self, log_factors: Array) -> "Weights":
        """Normalise, then multiply. A factor that is not finite gives a weight of zero."""
        return Weights(*reweighted(self.log, self.log_total, log_factors))


@dataclass(frozen=True)
class Resampling:
    """When and how to resample: below ``threshold`` times the particles, so never at 0 and always at 1."""

    scheme: str = "systematic"
    threshold: float = 0.5

    def is_due(self, ess: float, particles: int) -> bool:
        return ess < self.threshold * particles or self.threshold == 1

    def ancestors(self, weights: Array, key: int) -> Indices:
        """Return as many ancestors as there are ``weights``, in increasing order."""
        uniforms = np.empty(weights.size)
        fill_uniform(key, uniforms[:1] if self.scheme == "systematic" else uniforms)
        return SCHEMES[self.scheme](weights, uniforms)


NEVER = Resampling(threshold=0.0)


def resample[State](
    kernel: Kernel[Any, State, Any], state: State, weights: Weights, resampling: Resampling, key: int
) -> tuple[State, Weights, Indices | None]:
    """Resample if that is due. The ancestors are None if it was not."""
    if not resampling.is_due(weights.ess, weights.log.size):
        return state, weights, None
    ancestors = resampling.ancestors(weights.normalised, key)
    return kernel.take(state, ancestors), Weights.equal(ancestors.size), ancestors


def step[Parameters, State, Data](
    kernel: Kernel[Parameters, State, Data],
    theta: Parameters,
    state: State,
    weights: Weights,
    data: Data,
    resampling: Resampling,
    key: int,
) -> tuple[State, Weights, Indices | None]:
    """Absorb one step's data. ``key`` is for resampling: a kernel brings its own random numbers.

    If no particle can explain the data, the new weights have an ESS of zero.
    """
    state, weights, ancestors = resample(kernel, state, weights, resampling, key)
    state, log_factors = kernel.propagate(theta, state, data)
    return state, weights.times(log_factors), ancestors

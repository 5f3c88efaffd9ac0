"""Keep static parameters diverse, which resampling alone would reduce to one value.

This is Liu and West's (2001) shrunken Gaussian kernel, applied to what is left of the parameters after
regressing them on the state. It keeps the joint mean and covariance of parameters and state, and never moves
a path. Its bandwidth falls as particles are added, and its bias with it.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from ..numerics.arrays import Array
from ..state_space.stage import Stage


@dataclass(frozen=True)
class StaticsGivenState:
    """The Gaussian approximation to the static parameters' posterior, given the core of the state."""

    means: Array  # (statics, particles)
    axes: Array  # (statics, statics) its principal axes, each as long as its standard deviation

    @classmethod
    def fit(cls, stage: Stage, state: Array, weights: Array) -> Self:
        values = np.concatenate([state[: stage.static_size], state[stage.core_rows]])
        values[:, weights == 0] = values[:, weights.argmax(), None]  # dead particles may hold NaN
        centre = values @ weights
        values -= centre[:, None]
        covariance = (values * weights) @ values.T
        scale = np.sqrt(covariance.diagonal())
        scale[scale == 0] = 1.0
        correlation, k = covariance / np.outer(scale, scale), stage.static_size
        slopes = correlation[:k, k:] @ np.linalg.pinv(correlation[k:, k:], rtol=1e-10, hermitian=True)
        variances, directions = np.linalg.eigh(correlation[:k, :k] - slopes @ correlation[k:, :k])
        means = centre[:k, None] + (scale[:k, None] * slopes / scale[k:]) @ values[k:]
        return cls(means, scale[:k, None] * directions * np.sqrt(np.maximum(variances, 1e-8)))


def _kernel(statics: Array, means: Array, sample_size: float) -> tuple[Array, float]:
    """Return the centre of each particle's kernel, and Silverman's bandwidth for a sample of this size."""
    size = len(statics)
    bandwidth = min((4 / ((size + 2) * sample_size)) ** (1 / (size + 4)), 0.7)
    return means + np.sqrt(1 - bandwidth**2) * (statics - means), bandwidth


def rejuvenate(statics: Array, means: Array, axes: Array, ess: float, noise: Array) -> Array:
    """Move each particle's ``statics`` part of the way to a fresh draw about its conditional mean."""
    centres, bandwidth = _kernel(statics, means, ess)
    return centres + bandwidth * axes @ noise


def log_kernel(moved: Array, statics: Array, means: Array, axes: Array, ess: float) -> Array:
    """Return the log density, less a constant, that :func:`rejuvenate` takes ``statics`` to ``moved``."""
    centres, bandwidth = _kernel(statics, means, ess)
    return -((np.linalg.inv(bandwidth * axes) @ (moved - centres)) ** 2).sum(axis=0) / 2

"""One particle's Gaussian belief about the latent functions.

Each logit has a value at every inducing point, and last a level. Two classes need one logit, their
difference, so nothing is lost. With more, each class has its own, and correlations between classes are
dropped: the cost is then linear in the classes, where it would be cubic.
"""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from scipy.linalg.lapack import dpotrf, dtrtri

from ...numerics.arrays import Array
from ..covariance import IndefiniteKernelError, check_semidefinite
from .prior import Kernel, Walk
from .propagation import propagate


class Relocation(NamedTuple):
    """A change of inducing points."""

    transfer: Array  # from the old values and the level to the new ones' means
    residual: Array  # the covariance that is left over, for a function of the kernel's own size


class Basis:
    """Interpolation from the inducing ``points``, under one kernel."""

    def __init__(self, kernel: Kernel, points: Array) -> None:
        self.kernel, self.points = kernel, points
        self.covariance = kernel.among(points)
        root, failed = dpotrf(self.covariance, lower=True)
        if failed or not np.isfinite(root[-1, -1]):
            check_semidefinite(self.covariance)
            raise IndefiniteKernelError("The kernel matrix at the inducing points cannot be factorised.")
        whitening = dtrtri(root, lower=True)[0]
        self._precision = whitening.T @ whitening

    def at(self, X: Array) -> tuple[Array, Array]:
        """Return the rows' weights on the values and the level, and the variance that a unit step adds."""
        cross = self.kernel.between(X, self.points)
        weights = np.ones((len(X), len(self.points) + 1))
        np.matmul(cross, self._precision, out=weights[:, :-1])
        return weights, np.einsum("ij,ij->i", weights[:, :-1], cross)

    def relocation(self, kept: NDArray[np.int64], new: Array) -> Relocation:
        """Return the change to the ``kept`` points followed by the ``new`` ones."""
        old = len(self.points)
        joint = self.kernel.among(np.vstack([self.points, new]))[old:]
        weights = joint[:, :old] @ self._precision
        identity = np.eye(old + 1)
        transfer = np.vstack([identity[kept], weights @ identity[:-1], identity[-1]])
        unexplained = joint[:, old:] - weights @ joint[:, :old].T
        return Relocation(transfer, np.pad((unexplained + unexplained.T) / 2, (len(kept), 1)))


@dataclass(frozen=True)
class Belief:
    """Independent Gaussians, one for each logit."""

    mean: NDArray[np.float64]  # (logits, points + 1)
    covariance: NDArray[np.float64]  # (logits, points + 1, points + 1)

    @classmethod
    def zero(cls, classes: int, points: int) -> Self:
        """Return the origin of the random walk."""
        logits = 1 if classes == 2 else classes
        return cls(np.zeros((logits, points + 1)), np.zeros((logits, points + 1, points + 1)))

    @property
    def walks_per_logit(self) -> int:
        """How many classes' random walks each logit sums."""
        return 2 if len(self.mean) == 1 else 1

    def walked(self, basis: Basis, walk: Walk) -> "Belief":
        """Take a step of the random walk."""
        covariance = self.covariance.copy()
        covariance[:, :-1, :-1] += self.walks_per_logit * walk.value_variance * basis.covariance
        covariance[:, -1, -1] += self.walks_per_logit * walk.level_variance
        return Belief(walk.damping * self.mean, walk.damping**2 * covariance)

    def conditioned(self, weights: Array, labels: NDArray[np.int64], sweeps: int) -> tuple["Belief", float]:
        """Return the belief given the labels of rows with these ``weights``, and their log evidence."""
        mean, covariance = self.mean.copy(), self.covariance.copy()
        log_evidence = propagate(mean, covariance, weights, labels, sweeps)
        return Belief(mean, (covariance + covariance.mT) / 2), log_evidence

    def logits(self, weights: Array) -> tuple[Array, Array]:
        """Return the means and variances, of shape (rows, logits), for rows with these ``weights``."""
        variance = np.stack(
            [np.einsum("ij,ij->i", weights @ one, weights) for one in self.covariance], axis=1
        )
        return weights @ self.mean.T, np.maximum(variance, 0.0)

    def relocated(self, basis: Basis, change: Relocation) -> "Belief":
        """Marginalise out the points of ``basis`` that are dropped, and predict the values at the new ones.

        What the old values leave open about the new ones has the size that the functions have reached.
        """
        transfer, residual = change
        covariance = transfer @ self.covariance @ transfer.T + self._size(basis) * residual
        return Belief(self.mean @ transfer.T, covariance)

    def with_classes(self, classes: int, basis: Basis, level_sd: float) -> "Belief":
        """Add logits until there are ``classes``, each as uncertain as the others are large."""
        mean, covariance = self.mean, self.covariance
        if len(mean) == 1:
            mean, covariance = np.vstack([-mean, mean]) / 2, np.vstack([covariance, covariance]) / 2
        centre = mean.mean(axis=0)
        spread = covariance.mean(axis=0) + (mean - centre).T @ (mean - centre) / len(mean)
        spread[:-1, :-1] += self._size(basis) * basis.covariance
        spread[-1, -1] += level_sd**2
        added = classes - len(mean)
        return Belief(np.vstack([mean, [centre] * added]), np.vstack([covariance, [spread] * added]))

    def _size(self, basis: Basis) -> float:
        """Return the values' mean square, in units of the kernel's variance."""
        squares = np.square(self.mean) + self.covariance.diagonal(axis1=1, axis2=2)
        return float(squares[:, :-1].mean() / basis.covariance.diagonal().mean())

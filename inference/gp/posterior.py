"""The posterior of the latent functions, in the one form that every inference method produces."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import cholesky, solve_triangular
from scipy.special import expit

from ..numerics.arrays import Array
from .covariance import Covariance, Hyperparameters
from .inducing import row_blocks
from .softmax import softmax


@dataclass(frozen=True)
class Posterior:
    """Draws of the latent functions. Its methods take rows that hold only the kept columns.

    With L the Cholesky factor of the kernel matrix of ``points``, a draw is
    ``f(x) = b(x)' weights + s(x) noise``, where ``b(x) = L^-1 k(points, x)`` and
    ``s(x)^2 = k(x, x) - |b(x)|^2`` is what the points leave unexplained. The noise is stored, so a row's
    prediction is repeatable and does not depend on the rows beside it.

    Attributes
    ----------
    points : ndarray of shape (rank, n_kept)
    point_rows : ndarray of shape (rank,)
        Which training rows the points are. Empty for inducing points.
    hyperparameters : list of Hyperparameters
        Either one for all the draws, or one for each.
    weights : ndarray of shape (n_draws, rank, n_classes)
    noise : ndarray of shape (n_draws, n_classes)
    n_chains : int
        The draws lie chain after chain.
    jitter : float
        Relative to the mean of the kernel matrix's diagonal.
    one_vs_rest : bool
        Whether a latent value is a logit against all other classes.
    """

    points: NDArray[np.float64]
    point_rows: NDArray[np.int64]
    hyperparameters: list[Hyperparameters]
    weights: NDArray[np.float32]
    noise: NDArray[np.float32]
    n_chains: int
    jitter: float
    one_vs_rest: bool

    def probabilities(self, covariance: Covariance, X: Array) -> Array:
        """Return class probabilities averaged over the posterior, of shape (n_rows, n_classes)."""
        total = np.zeros((len(X), self.weights.shape[2]))
        for rows, draws, mean, variance in self._conditionals(covariance, X):
            latent = mean + np.sqrt(variance)[:, None, None] * self.noise[draws].T
            total[rows] += (expit(latent) if self.one_vs_rest else softmax(latent)).sum(axis=2)
        total += np.finfo(float).tiny
        return total / total.sum(axis=1, keepdims=True)

    def moments(self, covariance: Covariance, X: Array) -> tuple[Array, Array]:
        """Return the mean and standard deviation of the latent values, each of shape (n_rows, n_classes)."""
        first, second = np.zeros((2, len(X), self.weights.shape[2]))
        for rows, _, mean, variance in self._conditionals(covariance, X):
            first[rows] += mean.sum(axis=2) / len(self.weights)
            second[rows] += (np.square(mean) + variance[:, None, None]).sum(axis=2) / len(self.weights)
        return first, np.sqrt(np.maximum(second - np.square(first), 0))

    def at_training_rows(self, covariance: Covariance, X: Array) -> NDArray[np.float32]:
        """Return the latent values that were fitted, of shape (n_chains, n_draws, n_rows, n_classes)."""
        latent = np.empty((len(self.weights), len(X), self.weights.shape[2]), dtype=np.float32)
        for at, draws, factor in self._factors(covariance):
            # White noise ties a row to itself, which only the square matrix shows.
            exact = len(self.point_rows) > 0
            cross = (
                self._square(covariance, at, X)[self.point_rows] if exact else covariance(at, self.points, X)
            )
            latent[draws] = (
                solve_triangular(factor, cross, lower=True).T.astype(np.float32) @ self.weights[draws]
            )
        return latent.reshape(self.n_chains, -1, *latent.shape[1:])

    def _conditionals(self, covariance: Covariance, X: Array) -> Iterator[tuple[slice, slice, Array, Array]]:
        """Yield rows, draws, their means (n_rows, n_classes, n_draws) and the variance left (n_rows,)."""
        for at, draws, factor in self._factors(covariance):
            weights = np.ascontiguousarray(self.weights[draws].transpose(1, 2, 0), dtype=np.float64)
            for rows in row_blocks(len(X), max(len(factor), weights[0].size) // 2):
                cross = covariance(at, self.points, X[rows])
                basis = solve_triangular(factor, cross, lower=True, check_finite=False).T
                variance = covariance.diagonal(at, X[rows]) - np.square(basis).sum(axis=1)
                yield rows, draws, np.tensordot(basis, weights, 1), np.maximum(variance, 0)

    def _factors(self, covariance: Covariance) -> Iterator[tuple[Hyperparameters, slice, Array]]:
        shared = len(self.weights) // len(self.hyperparameters)
        for index, at in enumerate(self.hyperparameters):
            factor = cholesky(self._square(covariance, at, self.points), lower=True, check_finite=False)
            yield at, slice(index * shared, (index + 1) * shared), factor

    def _square(self, covariance: Covariance, at: Hyperparameters, X: Array) -> Array:
        matrix = covariance(at, X)
        return matrix + self.jitter * np.diag(matrix).mean() * np.eye(len(matrix)) if self.jitter else matrix

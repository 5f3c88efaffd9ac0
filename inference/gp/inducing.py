"""Laplace's approximation on a finite basis, such as that of inducing points: O(n_rows) in time and memory.

The latent values are ``basis @ weights`` with standard normal weights. Adding one function to every class
leaves the softmax as it was, so only ``n_classes - 1`` orthonormal contrasts between classes take part.
"""

from collections.abc import Iterator
from itertools import combinations_with_replacement

import numpy as np
from scipy.linalg import helmert

from ..numerics.arrays import Array
from .laplace import invert
from .softmax import (
    Operator,
    conjugate_gradients,
    curvature_noise,
    find_mode,
    log_determinant_slope,
    softmax,
    times_curvature,
)


def row_blocks(n_rows: int, row_size: int) -> Iterator[slice]:
    """Cut rows into blocks of about a million numbers, which keeps temporary arrays small."""
    step = max(1, 2**20 // max(row_size, 1))
    return (slice(start, start + step) for start in range(0, n_rows, step))


def weighted_gram(basis: Array, weights: Array) -> Array:
    """Return ``basis' diag(weights) basis``."""
    gram = np.zeros((basis.shape[1], basis.shape[1]))
    for sign in (1, -1):  # a product of a matrix with itself costs half as much as any other
        members = np.flatnonzero(sign * weights > 1e-12)
        for block in row_blocks(len(members), basis.shape[1]):
            scaled = basis[members[block]]
            scaled *= np.sqrt(sign * weights[members[block], None])
            gram += sign * (scaled.T @ scaled)
    return gram


class InducingLaplace:
    """The Gaussian at the mode of the weights on a basis.

    Parameters
    ----------
    basis : ndarray of shape (n_rows, rank)
    targets : ndarray of shape (n_rows, n_classes)
        One-hot, times each row's weight.
    start : ndarray of shape (rank, n_classes), optional
        The ``restart`` of a similar problem.

    Attributes
    ----------
    coefficients : ndarray of shape (rank, n_classes)
        The weights at the mode.
    probabilities : ndarray of shape (n_rows, n_classes)
    log_evidence : float
    """

    def __init__(self, basis: Array, targets: Array, start: Array | None = None) -> None:
        self._basis, self._targets = basis, targets
        self._totals = totals = targets.sum(axis=1, keepdims=True)
        n_classes = targets.shape[1]
        self._contrasts = helmert(n_classes)
        self._pairs = list(combinations_with_replacement(range(n_classes - 1), 2))
        recent: tuple[Array, Operator] | None = None

        def newton_step(weights: Array, probabilities: Array) -> Array:
            nonlocal recent
            # A preconditioner serves until the curvature has changed by about a third.
            if recent is None or np.abs(probabilities - recent[0]).sum() > _impurity(recent[0]).sum() / 3:
                recent = probabilities, self._preconditioner(probabilities)
            precondition = recent[1]
            return precondition(
                conjugate_gradients(
                    # BLAS multiplies by a tall matrix twice as fast from the left.
                    lambda _, image: (
                        image + ((totals * times_curvature(probabilities, basis @ image)).T @ basis).T
                    ),
                    precondition,
                    basis.T @ (targets - totals * probabilities) - weights,
                )
            )

        self.coefficients, latent, height = find_mode(
            targets,
            np.zeros((basis.shape[1], n_classes)) if start is None else start,
            basis.__matmul__,
            lambda weights, _: -0.5 * float(np.vdot(weights, weights)),
            newton_step,
        )
        self.probabilities, self.restart = softmax(latent), self.coefficients
        self._covariance, log_determinant = self._invert_hessian(self.probabilities)
        self.log_evidence = float(height - 0.5 * log_determinant)

    def gradient(self) -> Array:
        """Return the derivative of the log evidence in each entry of the basis, as the mode moves too."""
        basis, n_contrasts = self._basis, len(self._contrasts)
        gradient = np.zeros_like(basis)
        covariances = np.empty((len(basis), n_contrasts, n_contrasts))
        for a, b in self._pairs:
            block = self._covariance[a, :, b]
            product = basis @ (block + block.T)
            covariances[:, a, b] = covariances[:, b, a] = 0.5 * np.einsum("ij,ij->i", product, basis)
            gradient -= (
                product * ((0.5 if a == b else 1.0) * self._curvature(self.probabilities, a, b))[:, None]
            )

        slope = log_determinant_slope(self.probabilities, self._contrasts.T @ covariances @ self._contrasts)
        slope *= self._totals
        shift = self._times(self._covariance, (basis.T @ slope)[..., None])[..., 0]
        through_mode = slope - self._totals * times_curvature(self.probabilities, basis @ shift)
        residuals = self._targets - self._totals * self.probabilities
        return gradient + (residuals + through_mode) @ self.coefficients.T + residuals @ shift.T

    def draw_weights(self, basis: Array, n_pairs: int, rng: np.random.Generator) -> Array:
        """Draw antithetic pairs of weights on the fitted ``basis``, of shape (rank, n_classes, 2 n_pairs)."""
        noise = rng.standard_normal((*self.coefficients.shape, n_pairs))
        common = noise.mean(axis=1, keepdims=True)
        for rows in row_blocks(len(basis), noise[0].size):
            weighted = basis[rows] * np.sqrt(self._totals[rows])
            noise += np.tensordot(weighted.T, curvature_noise(self.probabilities[rows], n_pairs, rng), 1)
        noise = self._times(self._covariance, noise) + common
        return self.coefficients[..., None] + np.concatenate([noise, -noise], axis=2)

    def _preconditioner(self, probabilities: Array) -> Operator:
        """Return the Hessian's inverse or, where its many blocks cost too much, that of their average."""
        if len(self._contrasts) <= 3:
            covariance, _ = self._invert_hessian(probabilities)
            return lambda values: self._times(covariance, values[..., None])[..., 0]
        gram = weighted_gram(
            self._basis, self._totals[:, 0] * _impurity(probabilities) / len(self._contrasts)
        )
        return invert(np.eye(len(gram)) + gram)[0].__matmul__

    def _invert_hessian(self, probabilities: Array) -> tuple[Array, float]:
        """Return the inverse, of shape (contrast, rank, contrast, rank), and the log determinant."""
        n_contrasts, rank = len(self._contrasts), self._basis.shape[1]
        hessian = np.eye(n_contrasts * rank)
        blocks = hessian.reshape(n_contrasts, rank, n_contrasts, rank)
        for a, b in self._pairs:
            blocks[a, :, b] += weighted_gram(self._basis, self._curvature(probabilities, a, b))
            blocks[b, :, a] = blocks[a, :, b]
        covariance, log_determinant = invert(hessian)
        return covariance.reshape(blocks.shape), log_determinant

    def _curvature(self, probabilities: Array, a: int, b: int) -> Array:
        """Return each row's entry of W for the contrasts ``a`` and ``b``."""
        first, second = self._contrasts[a], self._contrasts[b]
        covariance = probabilities @ (first * second) - (probabilities @ first) * (probabilities @ second)
        return self._totals[:, 0] * covariance

    def _times(self, covariance: Array, values: Array) -> Array:
        """Multiply values of shape (rank, n_classes, n_vectors) by a covariance of the contrasts."""
        product = np.tensordot(covariance, (self._contrasts @ values).transpose(1, 0, 2), 2)
        return self._contrasts.T @ product.transpose(1, 0, 2)


def _impurity(probabilities: Array) -> Array:
    """Return the trace of each row's W."""
    return 1 - np.square(probabilities).sum(axis=1)

"""Laplace's approximation to the softmax GP with the full kernel matrix (Rasmussen and Williams, 3.5).

The classes share a kernel matrix K. With ``D_c`` the diagonal matrix of class c's probabilities, each
times its row's weight::

    E_c = (K + D_c^-1)^-1
    R   = (K + W^-1)^-1,  whose block (c, d) is  [c = d] E_c - E_c (sum E)^-1 E_d

so the cost is O(n_classes n_rows^3), not O((n_classes n_rows)^3).
"""

import numpy as np
from scipy.linalg import cho_solve, cholesky, lapack

from ..numerics.arrays import Array
from .softmax import (
    conjugate_gradients,
    curvature_noise,
    find_mode,
    log_determinant_slope,
    softmax,
    times_curvature,
)

_MANY_ROWS = 200

type Start = tuple[Array, Array]
"""The coefficients and the latent values at a mode."""


def invert(matrix: Array) -> tuple[Array, float]:
    """Return the inverse and the log determinant of a positive definite matrix, which is overwritten."""
    factor = cholesky(matrix.T, lower=True, overwrite_a=True, check_finite=False)
    log_determinant = 2 * np.log(np.diag(factor)).sum()
    inverse, _ = lapack.dpotri(factor, lower=True, overwrite_c=True)
    inverse = inverse + inverse.T
    inverse[np.diag_indices_from(inverse)] /= 2
    return inverse, log_determinant


def exact_mode(
    kernel_matrix: Array, targets: Array, start: Start | None = None
) -> tuple[Array, Array, float]:
    """Find the mode as ``kernel_matrix @ coefficients``, with no factorisation; see :func:`find_mode`."""
    totals = targets.sum(axis=1, keepdims=True)

    def solve(probabilities: Array, residual: Array) -> Array:
        return conjugate_gradients(
            lambda direction, image: direction + totals * times_curvature(probabilities, image),
            kernel_matrix.__matmul__,
            residual,
        )

    first = np.zeros_like(targets)
    if start is not None:
        # A new kernel moves the latent values less than their coefficients, so linearise at the old values.
        first, latent = start
        old = softmax(latent)
        first = first + solve(old, totals * times_curvature(old, latent - kernel_matrix @ first))

    return find_mode(
        targets,
        first,
        kernel_matrix.__matmul__,
        lambda coefficients, latent: -0.5 * float(np.vdot(coefficients, latent)),
        lambda coefficients, probabilities: solve(
            probabilities, targets - totals * probabilities - coefficients
        ),
        1e-7 if start is None else 1e-5,  # a search over hyperparameters needs fewer digits
    )


class ExactLaplace:
    """The Gaussian at the mode of the latent values.

    Parameters
    ----------
    kernel_matrix : ndarray of shape (n_rows, n_rows)
        Positive semi-definite; it may be singular.
    targets : ndarray of shape (n_rows, n_classes)
        One-hot, times each row's positive weight.
    start : tuple, optional
        The ``restart`` of a similar problem.

    Attributes
    ----------
    coefficients, probabilities : ndarray of shape (n_rows, n_classes)
        The mode is ``kernel_matrix @ coefficients``.
    log_evidence : float
    """

    def __init__(self, kernel_matrix: Array, targets: Array, start: Start | None = None) -> None:
        self._kernel, self._targets = kernel_matrix, targets
        self._totals = targets.sum(axis=1, keepdims=True)
        self.coefficients, latent, height = exact_mode(kernel_matrix, targets, start)
        self.probabilities, self.restart = softmax(latent), (self.coefficients, latent)

        n_rows, n_classes = targets.shape
        self._blocks = np.empty((n_classes, n_rows, n_rows))
        log_determinant = -np.log(self._totals).sum()
        for block, root in zip(self._blocks, np.sqrt(self._totals * self.probabilities).T, strict=True):
            outer = np.outer(root, root)
            balanced = outer * kernel_matrix
            balanced[np.diag_indices(n_rows)] += 1
            inverse, part = invert(balanced)
            np.multiply(inverse, outer, out=block)
            log_determinant += part
        self._coupling = cholesky(self._blocks.sum(axis=0), lower=True, check_finite=False)
        self.log_evidence = float(height - 0.5 * log_determinant - np.log(np.diag(self._coupling)).sum())

    def gradient(self) -> Array:
        """Return the log evidence's derivative in each entry of the kernel matrix, as the mode moves too."""
        kernel = self._kernel
        n_rows, n_classes = self._targets.shape
        # These products are most of a search's time. On a large problem it needs only their first digits.
        precision = np.float32 if n_rows >= _MANY_ROWS else np.float64
        rounded: Array = kernel.astype(precision)
        whitening = lapack.dtrtri(self._coupling, lower=True)[0].astype(precision)
        gradient = -0.5 * self._blocks.sum(axis=0)
        covariances = np.zeros((n_rows, n_classes, n_classes))
        coupled = np.empty((n_rows, n_classes, n_rows), dtype=precision)
        for label, exact_block in enumerate(self._blocks):
            block: Array = exact_block.astype(precision)
            whitened = whitening @ block
            gradient += 0.5 * (whitened.T @ whitened)
            coupled[:, label] = rounded @ whitened.T
            covariances[:, label, label] = np.diag(kernel) - np.einsum("ij,ij->i", rounded @ block, kernel)
        covariances += coupled @ coupled.transpose(0, 2, 1)

        slope = self._totals * log_determinant_slope(self.probabilities, covariances)
        through_mode = slope - self._times_r((kernel @ slope)[..., None])[..., 0]
        residuals = self._targets - self._totals * self.probabilities
        return gradient + (0.5 * residuals + through_mode) @ residuals.T

    def draw_weights(self, basis: Array, n_pairs: int, rng: np.random.Generator) -> Array:
        """Draw antithetic pairs of weights on a ``basis`` (n_rows, rank) whose Gram matrix is the kernel's.

        The result has shape (rank, n_classes, 2 n_pairs), and its mean is exactly the mode.
        """
        # If z ~ N(0, H) for the Hessian H = I + basis' W basis, then H^-1 z ~ N(0, H^-1).
        noise = np.tensordot(
            (basis * np.sqrt(self._totals)).T, curvature_noise(self.probabilities, n_pairs, rng), 1
        )
        noise += rng.standard_normal(noise.shape)
        noise -= np.tensordot(basis.T, self._times_r(np.tensordot(basis, noise, 1)), 1)
        return (basis.T @ self.coefficients)[..., None] + np.concatenate([noise, -noise], axis=2)

    def _times_r(self, values: Array) -> Array:
        """Multiply values of shape (n_rows, n_classes, n_vectors) by R."""
        separate = self._blocks @ np.ascontiguousarray(values.transpose(1, 0, 2))
        shared = cho_solve((self._coupling, True), separate.sum(axis=0), check_finite=False)
        return (separate - self._blocks @ shared).transpose(1, 0, 2)

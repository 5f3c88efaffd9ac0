"""Hamiltonian Monte Carlo for the latent values, which corrects Laplace's approximation.

Where classes separate well, the posterior is a prior cut off by the boundary. The Gaussian at its mode sits
too near zero and spills across, so its averaged probabilities are under-confident. Here many short chains
start from that Gaussian and advance together, which makes each leapfrog step two matrix products.
"""

import numpy as np
from numpy.typing import NDArray

from .inducing import row_blocks, weighted_gram
from .softmax import Array, log_likelihood

_TARGET_ACCEPTANCE = 0.75
_MOST_STEPS = 24


def sample_weights(
    basis: Array,
    targets: Array,
    probabilities: Array,
    start: Array,
    n_warmup: int,
    n_draws: int,
    rng: np.random.Generator,
) -> NDArray[np.float32]:
    """Sample standard normal weights on ``basis`` under the softmax likelihood.

    Parameters
    ----------
    basis : ndarray of shape (n_rows, rank)
    targets, probabilities : ndarray of shape (n_rows, n_classes)
        One-hot labels, and the probabilities at the mode, which set the mass matrix.
    start : ndarray of shape (rank, n_classes, n_chains)
    n_warmup, n_draws : int
        For each chain.
    rng : numpy.random.Generator

    Returns
    -------
    ndarray of shape (n_chains, n_draws, rank, n_classes)
    """
    n_classes = targets.shape[1]
    # Turn the basis so that the curvature, averaged over classes, is diagonal. The prior does not notice.
    curvature = probabilities * (1 - probabilities)
    _, rotation = np.linalg.eigh(weighted_gram(basis, curvature.mean(axis=1)))
    turned = np.empty(basis.shape, dtype=np.float32)
    mass = np.ones((basis.shape[1], n_classes))
    for rows in row_blocks(*basis.shape):
        turned[rows] = basis[rows] @ rotation
        mass += np.square(turned[rows]).T @ curvature[rows]
    scale = (mass[..., None] ** -0.5).astype(np.float32)
    one_hot = targets.astype(np.float32)

    def to_latent(weights: Array) -> Array:
        return (turned @ weights.reshape(len(weights), -1)).reshape(len(turned), *weights.shape[1:])

    def force(weights: Array) -> Array:
        latent = to_latent(weights)
        # Probabilities below single precision's normal range would slow the next product a hundredfold.
        odds = np.exp(np.maximum(latent - latent.max(axis=1, keepdims=True), -40))
        residuals = (one_hot[..., None] - odds / odds.sum(axis=1, keepdims=True)).reshape(len(turned), -1)
        return scale * ((turned.T @ residuals).reshape(weights.shape) - weights)

    def half_square(values: Array) -> Array:
        return 0.5 * np.square(values).sum(axis=(0, 1), dtype=np.float64)

    def log_density(weights: Array) -> Array:
        return log_likelihood(to_latent(weights), one_hot) - half_square(weights)

    weights = np.tensordot(rotation.T, start, 1).astype(np.float32)
    density, pull = log_density(weights), force(weights)
    step_size = 0.1
    draws = np.empty((start.shape[2], n_draws, *start.shape[:2]), dtype=np.float32)
    for iteration in range(n_warmup + n_draws):
        momentum = rng.standard_normal(weights.shape, dtype=np.float32)
        before = density - half_square(momentum)
        # Each chain varies its step, so that none resonates or stays stuck where the curvature is high.
        step = step_size * (0.4 + 0.9 * rng.random(start.shape[2], dtype=np.float32))
        moved, moved_pull = weights, pull
        for _ in range(min(int(np.ceil(2.5 / step_size)), _MOST_STEPS)):
            momentum += 0.5 * step * moved_pull
            moved = moved + step * scale * momentum
            moved_pull = force(moved)
            momentum += 0.5 * step * moved_pull
        moved_density = log_density(moved)
        chance = np.exp(np.minimum(moved_density - half_square(momentum) - before, 0))
        accept = rng.random(len(chance)) < chance
        weights, pull = np.where(accept, moved, weights), np.where(accept, moved_pull, pull)
        density = np.where(accept, moved_density, density)
        if iteration < n_warmup:
            step_size *= float(np.exp(2 * (chance.mean() - _TARGET_ACCEPTANCE) / np.sqrt(1 + iteration / 4)))
        else:
            draws[:, iteration - n_warmup] = weights.transpose(2, 0, 1)
    turned_back = np.tensordot(draws, rotation.astype(np.float32), (2, 1))
    return turned_back.transpose(0, 1, 3, 2)

"""Hamiltonian Monte Carlo for the latent values, which corrects Laplace's approximation.

Where classes separate well, the posterior is a prior cut off by the boundary. The Gaussian at its mode sits
too near zero and spills across, so its averaged probabilities are under-confident. Here many short chains
start from that Gaussian and advance together, which makes each leapfrog step two matrix products.
"""

import numpy as np
from numpy.typing import NDArray

from ..numerics.arrays import Array
from .inducing import row_blocks, weighted_gram

_TARGET_ACCEPTANCE = 0.75
_MOST_STEPS = 24
_LARGE = 2e6  # rows x rank x classes; a larger problem takes at most half as many steps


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
        One-hot labels times each row's weight, and the probabilities at the mode, which set the mass matrix.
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
    totals = targets.sum(axis=1).astype(np.float32)
    curvature = totals[:, None] * probabilities * (1 - probabilities)
    _, rotation = np.linalg.eigh(weighted_gram(basis, curvature.mean(axis=1)))
    turned = np.empty(basis.shape, dtype=np.float32)
    mass = np.ones((basis.shape[1], n_classes))
    for rows in row_blocks(*basis.shape):
        turned[rows] = basis[rows] @ rotation
        mass += np.square(turned[rows]).T @ curvature[rows]
    # Weights are (class, chain, rank) and latent values (class, chain, row): NumPy likes a long last axis.
    scale = (mass.T[:, None] ** -0.5).astype(np.float32)
    one_hot = np.ascontiguousarray(targets.T[:, None], dtype=np.float32)
    n_chains = start.shape[2]

    def shifted_latent(weights: Array) -> Array:
        latent = (weights.reshape(n_classes * n_chains, -1) @ turned.T).reshape(n_classes, n_chains, -1)
        latent -= latent.max(axis=0)
        return latent

    def odds(latent: Array) -> Array:
        # Probabilities below single precision's normal range would slow the next product a hundredfold.
        return np.exp(np.maximum(latent, -40))

    def force(weights: Array, latent: Array) -> Array:
        unscaled = odds(latent)
        residuals = (one_hot - unscaled * (totals / unscaled.sum(axis=0))).reshape(n_classes * n_chains, -1)
        return scale * ((residuals @ turned).reshape(weights.shape) - weights)

    def half_square(values: Array) -> Array:
        return 0.5 * np.square(values).sum(axis=(0, 2), dtype=np.float64)

    def log_density(weights: Array, latent: Array) -> Array:
        per_row = (one_hot * latent).sum(axis=0) - totals * np.log(odds(latent).sum(axis=0))
        return per_row.sum(axis=1, dtype=np.float64) - half_square(weights)

    weights: Array = np.tensordot(start, rotation, (0, 0)).astype(np.float32)
    latent = shifted_latent(weights)
    density, pull = log_density(weights, latent), force(weights, latent)
    step_size = 0.1
    most_steps = _MOST_STEPS if basis.size * n_classes < _LARGE else _MOST_STEPS // 2
    draws = np.empty((n_chains, n_draws, n_classes, len(rotation)), dtype=np.float32)
    for iteration in range(n_warmup + n_draws):
        momentum = rng.standard_normal(weights.shape, dtype=np.float32)
        before = density - half_square(momentum)
        # Each chain varies its step, so that none resonates or stays stuck where the curvature is high.
        step = step_size * (0.4 + 0.9 * rng.random((n_chains, 1), dtype=np.float32))
        moved, moved_pull = weights, pull
        for _ in range(min(int(np.ceil(2.5 / step_size)), most_steps)):
            momentum += 0.5 * step * moved_pull
            moved = moved + step * scale * momentum
            latent = shifted_latent(moved)
            moved_pull = force(moved, latent)
            momentum += 0.5 * step * moved_pull
        moved_density = log_density(moved, latent)
        chance = np.exp(np.minimum(moved_density - half_square(momentum) - before, 0))
        accept = rng.random(n_chains) < chance
        weights = np.where(accept[:, None], moved, weights)
        pull = np.where(accept[:, None], moved_pull, pull)
        density = np.where(accept, moved_density, density)
        if iteration < n_warmup:
            step_size *= float(np.exp(2 * (chance.mean() - _TARGET_ACCEPTANCE) / np.sqrt(1 + iteration / 4)))
        else:
            draws[:, iteration - n_warmup] = weights.transpose(1, 0, 2)
    return np.tensordot(draws, rotation.astype(np.float32), (3, 1)).transpose(0, 1, 3, 2)

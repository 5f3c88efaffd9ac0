"""Importance weights, kept as logarithms until they are needed."""

import math

import numpy as np
from numba import njit
from numpy.typing import NDArray

from .vector_math import largest_finite, vector_exp

_compiled = njit(cache=True, nogil=True, error_model="numpy", fastmath={"reassoc", "contract"})


@_compiled
def normalise(log_weights: NDArray[np.float64]) -> tuple[NDArray[np.float64], float, float]:
    """Turn log weights into weights that sum to one.

    Parameters
    ----------
    log_weights : ndarray of shape (particles,)
        A particle whose entry is not finite gets a weight of zero.

    Returns
    -------
    weights : ndarray of shape (particles,)
    log_total : float
        The logarithm of the sum of the weights as given: ``-inf`` if all are zero.
    ess : float
        Kish's effective sample size, ``1 / sum(weights**2)``: 0 if all are zero.

    Examples
    --------
    >>> normalise(np.log([2.0, 2.0]))[2]
    2.0
    """
    largest = largest_finite(log_weights)
    weights = np.zeros(log_weights.size)
    if largest == -math.inf:
        return weights, -math.inf, 0.0
    total = squares = 0.0
    for index in range(weights.size):
        weight = vector_exp(log_weights[index] - largest)
        weight = weight if weight <= 1.0 else 0.0
        weights[index] = weight
        total += weight
        squares += weight * weight
    weights *= 1.0 / total
    return weights, largest + math.log(total), total * total / squares


@_compiled
def block_sums(log_weights: NDArray[np.float64], out: NDArray[np.float64]) -> None:
    """Write a block's largest log weight, and its sums of weights and squares relative to that."""
    largest, total, squares = largest_finite(log_weights), 0.0, 0.0
    for index in range(log_weights.size):
        weight = vector_exp(log_weights[index] - largest)
        weight = weight if weight <= 1.0 else 0.0
        total += weight
        squares += weight * weight
    out[0], out[1], out[2] = largest, total, squares


@_compiled
def combine_blocks(sums: NDArray[np.float64]) -> tuple[float, float]:
    """Return the log total and the ESS from :func:`block_sums` of every block, of shape (blocks, 3)."""
    largest, total, squares = largest_finite(sums[:, 0]), 0.0, 0.0
    if largest == -math.inf:
        return -math.inf, 0.0
    for block in range(len(sums)):
        scale = math.exp(sums[block, 0] - largest)
        total += scale * sums[block, 1]
        squares += scale * scale * sums[block, 2]
    return largest + math.log(total), total * total / squares


@_compiled
def reweighted(
    log_weights: NDArray[np.float64], log_total: float, log_factors: NDArray[np.float64]
) -> tuple[NDArray[np.float64], float, float]:
    """Normalise weights by their ``log_total``, and multiply them. Also return the new log total and ESS."""
    new = np.empty(log_weights.size)
    for index in range(new.size):
        new[index] = log_weights[index] - log_total + log_factors[index]
    largest, total, squares = largest_finite(new), 0.0, 0.0
    if largest == -math.inf:
        return new, -math.inf, 0.0
    for index in range(new.size):
        weight = vector_exp(new[index] - largest)
        weight = weight if weight <= 1.0 else 0.0
        total += weight
        squares += weight * weight
    return new, largest + math.log(total), total * total / squares

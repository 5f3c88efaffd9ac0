"""Importance weights, kept as logarithms until they are needed."""

import math
from typing import Any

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


def moments(values: NDArray[Any], weights: NDArray[np.float64]) -> tuple[NDArray[Any], NDArray[Any]]:
    """Return the weighted mean and standard deviation along the last axis."""
    flat = np.ascontiguousarray(values, float).reshape(1, -1, weights.size)
    (mean, sd), no_draws = np.empty((2, *flat.shape[:2])), np.empty((*flat.shape[:2], 0))
    summarise(flat, weights[None], np.empty((1, 0), np.int64), mean, sd, no_draws)
    return mean.reshape(values.shape[:-1])[()], sd.reshape(values.shape[:-1])[()]


@_compiled
def summarise(
    values: NDArray[Any],
    weights: NDArray[np.float64],
    chosen: NDArray[np.int64],
    means: NDArray[np.float64],
    sds: NDArray[np.float64],
    draws: NDArray[Any],
) -> None:
    """Fill in the moments and the ``chosen`` draws of ``values``, of shape (steps, entries, particles).

    A particle of no weight is passed over, since it may hold NaN.
    """
    for step in range(len(values)):
        for entry in range(values.shape[1]):
            row, mass, mean, variance = values[step, entry], weights[step], 0.0, 0.0
            for index in range(row.size):
                mean += mass[index] * (row[index] if mass[index] > 0 else 0.0)
            for index in range(row.size):
                gap = row[index] - mean if mass[index] > 0 else 0.0
                variance += mass[index] * gap * gap
            means[step, entry], sds[step, entry] = mean, math.sqrt(variance)
            for slot in range(chosen.shape[1]):
                draws[step, entry, slot] = row[np.uint64(chosen[step, slot])]

"""Importance weights, kept as logarithms until they are needed."""

import math

import numpy as np
from numba import njit
from numpy.typing import NDArray

from .vector_math import vector_exp


@njit(cache=True, nogil=True, error_model="numpy", fastmath={"reassoc", "contract"})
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
    largest = -math.inf
    for log_weight in log_weights:
        if largest < log_weight < math.inf:
            largest = log_weight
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

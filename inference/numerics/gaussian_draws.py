"""Conditional draws from many Gaussians, whose covariances may be singular."""

import math

import numpy as np
from numba import njit

from .arrays import Array

DETERMINED = 1e-12
"""An entry whose variance has fallen to this share of what it was is a function of those before it."""


@njit(cache=True, nogil=True, error_model="numpy")
def draw_in_turn(size: int, given: int, operands: Array) -> Array:
    """Draw each entry given those before it, by the factors ``L D L'`` of the covariance.

    A column of ``operands`` holds a mean, the rows of a covariance's lower triangle, the values of the first
    ``given`` entries, and standard normal noise for the others. Return those others, a column for each.
    """
    end = size + size * (size + 1) // 2
    drawn = np.empty((size - given, operands.shape[1]))
    slopes, variances, innovations = np.zeros((size, size)), np.zeros(size), np.zeros(size)
    columns = np.ascontiguousarray(operands.T)
    for lane, column in enumerate(columns):
        if lane == 0 or not np.array_equal(column[size:end], columns[lane - 1, size:end]):
            _factor(column[size:end], slopes, variances)
        for j in range(size):
            expected = column[j]
            for k in range(j):
                expected += slopes[j, k] * innovations[k]
            if j < given:
                innovations[j] = column[end + j] - expected
            else:
                innovations[j] = math.sqrt(variances[j]) * column[end + j]
                drawn[j - given, lane] = expected + innovations[j]
    return drawn


@njit(cache=True, nogil=True, error_model="numpy", fastmath={"reassoc", "contract"})
def _factor(lower: Array, slopes: Array, variances: Array) -> None:
    scaled = np.empty(len(variances))  # a row of L D
    for i in range(len(variances)):
        row = lower[i * (i + 1) // 2 :]
        for j in range(i + 1):
            left = row[j]
            for k in range(j):
                left -= scaled[k] * slopes[j, k]
            if j == i:
                variances[i] = left if left > max(DETERMINED * row[i], 1e-290) else 0.0
            else:
                scaled[j] = left
                slopes[i, j] = left / variances[j] if variances[j] else 0.0

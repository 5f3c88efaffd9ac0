"""Expectation propagation over a batch of labels, for logits that are linear in Gaussian coefficients.

Laplace's approximation would be simpler, but its probabilities are far too timid where classes separate well.
"""

import numpy as np
from numba import njit
from numpy.typing import NDArray

from ..gp.softmax import Array
from .softmax import softmax_moments

_compiled = njit(cache=True, nogil=True, error_model="numpy", fastmath={"reassoc", "contract"})
_NEGLIGIBLE = 1e-4  # a relative change in a logit's variance that is not worth a pass over the covariance


@_compiled
def propagate(mean: Array, covariance: Array, basis: Array, labels: NDArray[np.int64], sweeps: int) -> float:
    """Condition ``mean`` and ``covariance`` on the labels, in place, and return their log evidence.

    The first sweep is assumed-density filtering, whose one-row predictions multiply to give the evidence.
    Later sweeps revisit each label in the light of all the others.

    Parameters
    ----------
    mean : ndarray of shape (logits, coefficients)
    covariance : ndarray of shape (logits, coefficients, coefficients)
    basis : ndarray of shape (rows, coefficients)
    labels : ndarray of shape (rows,)
    sweeps : int
    """
    logits, size = mean.shape
    site_precision, site_shift = np.zeros((len(basis), logits)), np.zeros((len(basis), logits))
    gain, work = np.empty((logits, size)), np.empty((3, logits))
    centre, spread = np.empty(logits), np.empty(logits)
    cavity_mean, cavity_variance = np.empty(logits), np.empty(logits)
    log_evidence = 0.0
    for sweep in range(sweeps):
        for row in range(len(basis)):
            precision, shift = site_precision[row], site_shift[row]
            for logit in range(logits):
                _multiply(covariance[logit], basis[row], gain[logit])
                centre[logit] = _dot(mean[logit], basis[row])
                spread[logit] = max(_dot(gain[logit], basis[row]), 0.0)
                left = max(1 - precision[logit] * spread[logit], 1e-9)
                cavity_mean[logit] = (centre[logit] - spread[logit] * shift[logit]) / left
                cavity_variance[logit] = spread[logit] / left

            log_mass = softmax_moments(cavity_mean, cavity_variance, labels[row], work)
            log_evidence += log_mass if sweep == 0 else 0.0

            for logit in range(logits):
                slope, curvature = work[0, logit], work[1, logit]
                added = curvature / max(1 - curvature * cavity_variance[logit], 1e-3) - precision[logit]
                if abs(added) * spread[logit] < _NEGLIGIBLE:
                    added = 0.0
                precision[logit] += added
                matched = cavity_mean[logit] + cavity_variance[logit] * slope
                pushed = slope + precision[logit] * matched - shift[logit]
                shift[logit] += pushed
                damping = 1 / max(1 + added * spread[logit], 1e-9)
                _add(mean[logit], (pushed - added * centre[logit]) * damping, gain[logit])
                if added:
                    _add_outer(covariance[logit], -added * damping, gain[logit])
    return log_evidence


@_compiled
def _dot(left: Array, right: Array) -> float:
    total = 0.0
    for index in range(left.size):
        total += left[index] * right[index]
    return total


@_compiled
def _add(target: Array, factor: float, vector: Array) -> None:
    for index in range(target.size):
        target[index] += factor * vector[index]


@_compiled
def _multiply(matrix: Array, vector: Array, out: Array) -> None:
    np.dot(matrix, vector, out)


@_compiled
def _add_outer(matrix: Array, factor: float, vector: Array) -> None:
    for row in range(vector.size):
        scaled = factor * vector[row]
        for column in range(vector.size):
            matrix[row, column] += scaled * vector[column]

"""Expectation propagation over a batch of labels, for logits that are linear in Gaussian coefficients.

Laplace's approximation would be simpler, but its probabilities are far too timid where classes separate well.
"""

import numpy as np
from numba import njit
from numpy.typing import NDArray

from ...numerics.arrays import Array
from .softmax import softmax_moments

_compiled = njit(cache=True, nogil=True, error_model="numpy", fastmath={"reassoc", "contract"})
_BLOCK = 16  # rows whose changes to the covariance are gathered into one matrix product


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
    site_precision, site_shift = np.zeros((len(basis), len(mean))), np.zeros((len(basis), len(mean)))
    log_evidence = 0.0
    for sweep in range(sweeps):
        for first in range(0, len(basis), _BLOCK):
            rows = slice(first, first + _BLOCK)
            log_mass = _visit(
                mean, covariance, basis[rows], labels[rows], site_precision[rows], site_shift[rows]
            )
            log_evidence += log_mass if sweep == 0 else 0.0
    return log_evidence


@_compiled
def _visit(
    mean: Array, covariance: Array, basis: Array, labels: NDArray[np.int64], precision: Array, shift: Array
) -> float:
    """Refit, in turn, the Gaussian sites (``precision``, ``shift``) that stand for a few rows' labels."""
    logits, size = mean.shape
    gain, change = np.empty((logits, len(basis), size)), np.empty((logits, len(basis), size))
    for logit in range(logits):
        np.dot(basis, covariance[logit], gain[logit])
    centre, spread, work = np.empty(logits), np.empty(logits), np.empty((3, logits))
    cavity_mean, cavity_variance = np.empty(logits), np.empty(logits)

    log_mass = 0.0
    for row in range(len(basis)):
        for logit in range(logits):
            own = gain[logit, row]
            for earlier in range(row):  # the covariance still lacks their terms, change' gain
                overlap = _dot(change[logit, earlier], basis[row])
                for index in range(size):
                    own[index] += overlap * gain[logit, earlier, index]
            centre[logit], spread[logit] = _dot(mean[logit], basis[row]), max(_dot(own, basis[row]), 0.0)
            left = max(1 - precision[row, logit] * spread[logit], 1e-9)
            cavity_mean[logit] = (centre[logit] - spread[logit] * shift[row, logit]) / left
            cavity_variance[logit] = spread[logit] / left

        log_mass += softmax_moments(cavity_mean, cavity_variance, labels[row], work)

        for logit in range(logits):
            slope, curvature = work[0, logit], work[1, logit]
            new_precision = curvature / max(1 - curvature * cavity_variance[logit], 1e-3)
            new_shift = slope + new_precision * (cavity_mean[logit] + cavity_variance[logit] * slope)
            added, pushed = new_precision - precision[row, logit], new_shift - shift[row, logit]
            precision[row, logit], shift[row, logit] = new_precision, new_shift
            damping = 1 / max(1 + added * spread[logit], 1e-9)
            step, shrink = (pushed - added * centre[logit]) * damping, -added * damping
            for index in range(size):
                mean[logit, index] += step * gain[logit, row, index]
                change[logit, row, index] = shrink * gain[logit, row, index]

    for logit in range(logits):
        total, term = covariance[logit].ravel(), (change[logit].T @ gain[logit]).ravel()
        for index in range(total.size):
            total[index] += term[index]
    return log_mass


@_compiled
def _dot(left: Array, right: Array) -> float:
    total = 0.0
    for index in range(left.size):
        total += left[index] * right[index]
    return total

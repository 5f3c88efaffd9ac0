"""The softmax of independent Gaussian logits: its expectation, and that expectation's derivatives.

Add the rivals of class y to a running log-sum-exp, ``leader``, that starts at ``f[y]``. Then::

    softmax(f)[y] = product over rivals k of sigmoid(leader before k - f[k])

Each factor is a one-dimensional integral with a closed form, and the leader is kept Gaussian by matching
moments. This is exact for two classes and for logits with no variance, and takes one pass over the classes.
"""

import math

import numpy as np
from numba import njit

from ...numerics.arrays import Array

_compiled = njit(cache=True, nogil=True, error_model="numpy")

# The logistic distribution as a scale mixture of normals, fitted by least squares with the tails emphasised.
_SHARES = (0.2659275, 0.5208448, 0.1987087, 0.0145190)
_VARIANCES = (1.256724, 2.909315, 6.305131, 12.917433)
_UNDERFLOW = -30.0  # standard deviations


@_compiled
def sigmoid_moments(mean: float, variance: float) -> tuple[float, float, float]:
    """Return ``log E sigmoid(d)`` for a Gaussian ``d``, its slope in the mean, and minus its curvature."""
    # sigmoid(d) = exp(d) sigmoid(-d) turns the far left tail, where the mixture is too light, into the right.
    reflected = mean < -variance / 2
    centre = -mean - variance if reflected else mean
    widest = variance + _VARIANCES[-1]
    if centre < _UNDERFLOW * math.sqrt(widest):
        slope, curvature = -centre / widest - 1 / centre, 1 / widest - 1 / centre**2
        log_mass = -(centre**2) / (2 * widest) - math.log(slope * math.sqrt(2 * math.pi * widest))
    else:
        mass = first = second = 0.0
        for part in range(len(_SHARES)):
            precision = 1 / (variance + _VARIANCES[part])
            z = centre * math.sqrt(precision)
            density = _SHARES[part] * math.exp(-z * z / 2) * math.sqrt(precision / (2 * math.pi))
            mass += _SHARES[part] * math.erfc(-z / math.sqrt(2)) / 2
            first += density
            second += density * centre * precision
        log_mass, slope = math.log(mass), first / mass
        curvature = max(slope**2 + second / mass, 0.0)
    if reflected:
        return mean + variance / 2 + log_mass, 1 - slope, curvature
    return log_mass, slope, curvature


@_compiled
def softmax_moments(mean: Array, variance: Array, label: int, work: Array) -> float:
    """Return ``log E softmax(f)[label]``, with its slopes and minus its curvatures left in ``work[:2]``.

    ``work`` has shape (3, logits). A single logit stands for the second of two classes against the first.
    """
    slopes, curvatures, shares = work[0], work[1], work[2]
    if mean.size == 1:
        sign = 2.0 * label - 1.0
        total, slope, curvatures[0] = sigmoid_moments(sign * mean[0], variance[0])
        slopes[0] = sign * slope
        return total

    total, leader, spread = 0.0, mean[label], variance[label]
    for rival in range(mean.size):
        if rival == label:
            continue
        gap, gap_variance = leader - mean[rival], spread + variance[rival]
        log_mass, slope, curvature = sigmoid_moments(gap, gap_variance)
        total += log_mass
        # Given the factor, the rival's expected share of the new leader is the slope.
        with_gap = (1 - slope) * spread - slope * variance[rival]
        slopes[rival], curvatures[rival], shares[rival] = slope, curvature, slope + curvature * with_gap
        leader += spread * slope + max(-math.log1p(-min(slope, 0.999)), -gap - gap_variance * slope)
        spread = (1 - slope) ** 2 * spread + slope**2 * variance[rival] - curvature * with_gap**2

    # The later factors' slope and curvature in the leader, passed back along the chain.
    pull = stiffness = 0.0
    for rival in range(mean.size - 1, -1, -1):
        if rival == label:
            continue
        slope, share, own = slopes[rival], shares[rival], curvatures[rival] * max(1 - pull, 0.0)
        slopes[rival], curvatures[rival] = share * pull - slope, own + share**2 * stiffness
        pull, stiffness = slope + (1 - share) * pull, own + (1 - share) ** 2 * stiffness
    slopes[label], curvatures[label] = pull, stiffness
    return total


@_compiled
def expected_softmax(mean: Array, variance: Array) -> Array:
    """Return class probabilities for logits of shape (rows, logits). One logit gives two classes."""
    rows, logits = mean.shape
    result, work = np.empty((rows, max(logits, 2))), np.empty((3, logits))
    for row in range(rows):
        if logits == 1:
            unlikely = math.exp(sigmoid_moments(-abs(mean[row, 0]), variance[row, 0])[0])
            likely = int(mean[row, 0] > 0)
            result[row, likely], result[row, 1 - likely] = 1 - unlikely, unlikely
            continue
        for label in range(logits):
            result[row, label] = math.exp(softmax_moments(mean[row], variance[row], label, work))
        result[row] /= result[row].sum()
    return result

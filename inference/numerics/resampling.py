"""Unbiased resampling: each scheme gives particle ``i`` an expected ``n * weights[i]`` offspring.

All take ``weights`` of shape (particles,), which need not sum to one, and ``uniforms`` of shape (n,), and
return ``n`` ancestors in increasing order. A particle of weight zero is never chosen.
"""

import math

import numpy as np
from numba import njit
from numpy.typing import NDArray

type Vector = NDArray[np.float64]
type Ancestors = NDArray[np.int64]

_compiled = njit(cache=True, nogil=True, error_model="numpy", fastmath={"reassoc"})


@_compiled
def _total_and_last(weights: Vector) -> tuple[float, int]:
    """Return the sum of the weights and the last particle that has any."""
    total = 0.0
    for index in range(weights.size):
        total += weights[index]
    last = weights.size - 1
    while last > 0 and not weights[last] > 0:
        last -= 1
    return total, last


@_compiled
def _one_per_stratum(weights: Vector, uniforms: Vector, shared: bool) -> Ancestors:
    """Invert the weights' distribution function at ``(j + uniforms[j]) / n``, with no search."""
    n = uniforms.size
    total, last = _total_and_last(weights)
    # ancestors[j] first counts the particles whose offspring end just before slot j.
    ancestors = np.zeros(n + 1, dtype=np.int64)
    if n == 0:
        return ancestors[:0]
    cumulative, scale = 0.0, n / total
    for index in range(last):
        cumulative += weights[index]
        reach = cumulative * scale
        stratum = min(np.uint64(reach), np.uint64(n - 1))
        uniform = uniforms[0] if shared else uniforms[stratum]
        ancestors[stratum + np.uint64(uniform < reach - stratum)] += 1
    running = 0
    for slot in range(n):
        running += ancestors[slot]
        ancestors[slot] = running
    return ancestors[:n]


@_compiled
def systematic(weights: Vector, uniforms: Vector) -> Ancestors:
    """Draw at evenly spaced points, all shifted by ``uniforms[0]``.

    Examples
    --------
    >>> systematic(np.array([0.75, 0.0, 0.25]), np.full(4, 0.5))
    array([0, 0, 0, 2])
    """
    return _one_per_stratum(weights, uniforms, True)


@_compiled
def stratified(weights: Vector, uniforms: Vector) -> Ancestors:
    """Draw one point independently in each of ``n`` equal strata."""
    return _one_per_stratum(weights, uniforms, False)


@_compiled
def multinomial(weights: Vector, uniforms: Vector) -> Ancestors:
    """Draw ``n`` points independently."""
    total, last = _total_and_last(weights)
    ancestors = np.empty(uniforms.size, dtype=np.int64)
    index, cumulative, log_above = 0, weights[0], 0.0
    for slot in range(uniforms.size):
        # Each point is the least of those still to come, so they arrive in order without a sort.
        log_above += math.log1p(-uniforms[slot]) / (uniforms.size - slot)
        point = -math.expm1(log_above) * total
        while cumulative <= point and index < last:
            index += 1
            cumulative += weights[index]
        ancestors[slot] = index
    return ancestors


@_compiled
def residual(weights: Vector, uniforms: Vector) -> Ancestors:
    """Give each particle the whole part of its expected offspring, and draw the rest independently."""
    expected = weights * (uniforms.size / _total_and_last(weights)[0])
    offspring = expected.astype(np.int64)
    for index in multinomial(expected - offspring, uniforms[offspring.sum() :]):
        offspring[index] += 1
    return np.repeat(np.arange(weights.size), offspring)


@_compiled
def systematic_rows(weights: Vector, uniforms: Vector, order: Ancestors) -> Ancestors:
    """Draw ``len(order)`` ancestors from each row of ``weights``, shifted by its uniform, in that order."""
    chosen, shift = np.empty((len(weights), order.size), np.int64), np.empty(order.size)
    for row in range(len(weights)):
        shift[0] = uniforms[row]
        ancestors = systematic(weights[row], shift)
        for slot in range(order.size):
            chosen[row, slot] = ancestors[order[slot]]
    return chosen


def equal_weight(weights: Vector, draws: int, rng: np.random.Generator) -> Ancestors:
    """Choose particles in proportion to their weights, in random order."""
    return rng.permutation(systematic(weights, np.full(draws, rng.random())))


SCHEMES = {
    "systematic": systematic,
    "stratified": stratified,
    "residual": residual,
    "multinomial": multinomial,
}

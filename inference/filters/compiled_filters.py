"""The filter loop, compiled: many particle filters, each through many steps while it is cached."""

import math

import numpy as np
from numba import njit

from ..graph.machine import copy, execute, fill_keys, header, new_registers
from ..numerics.arrays import Array, Indices
from ..numerics.counter_rng import derive_key, open_unit, random_bits
from ..numerics.resampling import systematic
from ..numerics.vector_math import largest_finite, vector_exp

RESAMPLE_BELOW = 0.6
_compiled = njit(cache=True, nogil=True, error_model="numpy", fastmath={"reassoc", "contract"})


@_compiled
def _reweigh(weights: Array, log_factors: Array) -> float:
    """Multiply and normalise the weights in place, and return the log of their total."""
    for i in range(weights.size):
        log_factors[i] = log_factors[i] if weights[i] > 0.0 else -math.inf
    largest, total = largest_finite(log_factors), 0.0
    for i in range(weights.size):
        factor = vector_exp(log_factors[i] - largest)
        weights[i] *= factor if factor <= 1.0 else 0.0
        total += weights[i]
    if not total > 0.0:
        return -math.inf
    scale = 1.0 / total
    for i in range(weights.size):
        weights[i] *= scale
    return largest + math.log(total)


@_compiled
def _sum_of_squares(weights: Array) -> float:
    total = 0.0
    for i in range(weights.size):
        total += weights[i] * weights[i]
    return total


@njit(cache=True, nogil=True, error_model="numpy")
def run_filters(
    code: Indices,
    theta: Array,
    before: Array,
    after: Array,
    log_likelihood: Array,
    values: Array,
    starts: Indices,
    keys: Indices,
    step: int,
    trail: Array,
    parents: Array,
    first: int,
    last: int,
) -> None:
    """Take the filters ``first`` to ``last`` through the steps whose data begin at ``starts``.

    ``before`` and ``after`` have shape (slots + 1, filters, particles), with normalised weights last. Unless
    they are empty, ``trail`` (filters, steps, slots, particles) and ``parents`` get every step's particles.
    """
    parameters, reads, writes, registers, width, setup, end = header(code)
    count, slots, written = before.shape[2], writes - 1, parameters + reads
    r, own = new_registers(registers, width), np.empty(width, np.int64)
    old, new = np.empty((max(reads, slots), count)), np.empty((max(reads, slots), count))
    weights, log_factors, uniforms, unmoved = (
        np.empty(count),
        np.empty(count),
        np.empty(count),
        np.arange(count),
    )
    for which in range(first, last):
        for row in range(parameters):
            r[row, 0] = theta[row, which]
        execute(code, 1, setup, r, width, values, 0, own)
        for row in range(reads):
            copy(old[row], before[row, which], count)
        copy(weights, before[-1, which], count)
        total = 0.0
        for now in range(starts.size):
            key, ancestors = derive_key(keys[which], step + now), unmoved
            resampled = _sum_of_squares(weights) * RESAMPLE_BELOW * count > 1.0
            if resampled:
                uniforms[0] = open_unit(random_bits(key, 0))
                ancestors = systematic(weights, uniforms)
                weights[:] = 1.0 / count
            for low in range(0, count, width):
                lanes, picked = min(width, count - low), ancestors[low:]
                for row in range(reads):
                    target, source = r[parameters + row], old[row]
                    if resampled:
                        for lane in range(lanes):
                            target[lane] = source[np.uint64(picked[lane])]
                    else:
                        copy(target, source[low:], lanes)
                fill_keys(own, key, low)
                execute(code, setup, end, r, lanes, values, starts[now], own)
                for row in range(slots):
                    copy(new[row, low:], r[written + row], lanes)
                copy(log_factors[low:], r[written + slots], lanes)
            old, new = new, old
            total += _reweigh(weights, log_factors)
            if trail.size or parents.size:
                for row in range(slots):
                    copy(trail[which, now, row], old[row], count)
                copy(parents[which, now], ancestors, count)
            if total == -math.inf:
                weights[:] = 1.0 / count
                break
        log_likelihood[which] += total
        for row in range(slots):
            copy(after[row, which], old[row], count)
        copy(after[-1, which], weights, count)


@njit(cache=True, nogil=True)
def pick_particles(weights: Array, owners: Indices, uniforms: Array) -> Indices:
    """Draw a particle from each of ``owners``, which are rows of ``weights``, in increasing order."""
    picked, cumulative, summed = np.empty(owners.size, np.int64), np.empty(weights.shape[1]), -1
    for slot in range(owners.size):
        if owners[slot] != summed:
            summed, running = owners[slot], 0.0
            for index in range(cumulative.size):
                running += weights[summed, index]
                cumulative[index] = running
        picked[slot] = min(np.searchsorted(cumulative, uniforms[slot] * cumulative[-1]), cumulative.size - 1)
    return picked


@njit(cache=True, nogil=True)
def follow_parents(trail: Array, parents: Array, owners: Indices, chosen: Indices) -> tuple[Array, Indices]:
    """Return the ``chosen`` particles' ancestors, of shape (steps, slots, draws), and the first's parents."""
    found, chosen = np.empty((trail.shape[1], trail.shape[2], owners.size)), chosen.copy()
    for draw in range(owners.size):
        for now in range(trail.shape[1] - 1, -1, -1):
            for row in range(trail.shape[2]):
                found[now, row, draw] = trail[owners[draw], now, row, chosen[draw]]
            chosen[draw] = parents[owners[draw], now, chosen[draw]]
    return found, chosen

"""Random numbers as a function of a key and a position.

Nothing is carried from one draw to the next, so loops vectorise, any thread may fill any part of an array
with the same result, and a filter's whole random state is its seed and its step number. The bits are
SplitMix64's (Steele, Lea and Flood, 2014), whose n-th output needs no earlier one.
"""

import math

import numpy as np
from numba import njit
from numpy.typing import NDArray

from .vector_math import float_of, inlined, log_of_normal_float, polynomial

BLOCK = 1024
"""Particles are moved in blocks of this many, which fit the cache and are shared among threads."""

_GOLDEN_GAMMA = np.uint64(0x9E3779B97F4A7C15)
_BITS_OF_ONE = np.float64(1.0).view(np.uint64)
_SINE_SERIES = tuple((-1) ** k / math.factorial(2 * k + 1) for k in range(7, -1, -1))
_COSINE_SERIES = tuple((-1) ** k / math.factorial(2 * k) for k in range(8, -1, -1))


@inlined
def random_bits(key: int, position: int) -> np.uint64:
    """Return the 64 bits at one position of a stream."""
    bits = np.uint64(key) + (np.uint64(position) + np.uint64(1)) * _GOLDEN_GAMMA
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))


@inlined
def open_unit(bits: np.uint64) -> float:
    """Turn random bits into a number strictly between 0 and 1."""
    return float_of(bits >> np.uint64(12) | _BITS_OF_ONE) - (1.0 - 2.0**-53)


@njit(cache=True, nogil=True)
def derive_key(key: int, position: int) -> np.int64:
    """Return the key of an independent stream, such as one step's. Keys are 64-bit signed integers."""
    return np.int64(random_bits(np.int64(random_bits(key, -1)), position))


@njit(cache=True, nogil=True)
def fill_uniform(key: int, out: NDArray[np.float64]) -> None:
    """Fill the vector ``out`` with uniform draws, strictly between 0 and 1."""
    for position in range(out.size):
        out[position] = open_unit(random_bits(key, position))


@inlined
def normal_pair(key: int, pair: int) -> tuple[float, float]:
    """Box and Muller's transform. The series need a small angle, so spare bits turn it round the circle."""
    radius = math.sqrt(-2.0 * log_of_normal_float(open_unit(random_bits(key, 2 * pair))))
    bits = random_bits(key, 2 * pair + 1)
    angle = (open_unit(bits) - 0.5) * (math.pi / 2)
    radius = -radius if bits & np.uint64(1) else radius
    sine = radius * angle * polynomial(angle * angle, _SINE_SERIES)
    cosine = radius * polynomial(angle * angle, _COSINE_SERIES)
    swap = bits & np.uint64(2)
    return (sine if swap else cosine), (cosine if swap else sine)


@njit(cache=True, nogil=True, error_model="numpy")
def fill_normal(key: int, out: NDArray[np.float64]) -> None:
    """Fill the contiguous vector ``out`` with standard normal draws."""
    pairs = out.size // 2
    first, second = out[:pairs], out[pairs:]
    for pair in range(pairs):
        first[pair], second[pair] = normal_pair(key, pair)
    if out.size % 2:
        second[pairs] = normal_pair(key, pairs)[0]


@njit(cache=True, nogil=True)
def normal_noise(key: int, size: int, particles: int) -> NDArray[np.float64]:
    """Return standard normal draws of shape (size, particles), each block from its own stream."""
    noise = np.empty((size, particles))
    for start in range(0, particles, BLOCK):
        count = min(BLOCK, particles - start)
        block = np.empty(size * count)
        fill_normal(derive_key(key, start // BLOCK), block)
        for row in range(size):
            for index in range(count):
                noise[row, start + index] = block[row * count + index]
    return noise


@njit(cache=True, nogil=True)
def derive_keys(keys: NDArray[np.int64], position: int) -> NDArray[np.int64]:
    """Apply :func:`derive_key` to each of a vector of keys."""
    derived = np.empty_like(keys)
    for index in range(keys.size):
        derived[index] = derive_key(keys[index], position)
    return derived


@njit(cache=True, nogil=True, error_model="numpy")
def keyed_normals(keys: NDArray[np.int64], size: int) -> NDArray[np.float64]:
    """Return standard normal draws of shape (size, keys), where each column follows from its key alone."""
    noise = np.empty((size + size % 2, keys.size))
    for pair in range(len(noise) // 2):
        first, second = noise[2 * pair], noise[2 * pair + 1]
        for index in range(keys.size):
            first[index], second[index] = normal_pair(keys[index], pair)
    return noise[:size]


def generator(key: int) -> np.random.Generator:
    """Return NumPy's generator for a key, which may be negative."""
    return np.random.default_rng(int(key) % 2**64)

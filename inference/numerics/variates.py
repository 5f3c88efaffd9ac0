"""Gamma, beta, Poisson and binomial draws, each a function of a key. An invalid parameter gives NaN."""

import math

import numpy as np
from numba import njit

from .arrays import Array, Indices
from .counter_rng import derive_key, normal_pair, open_unit, random_bits
from .vector_math import vector_exp, vector_log1p

__all__ = ["betas", "binomials", "gammas", "poissons", "stream_keys"]

_compiled = njit(cache=True, nogil=True, error_model="numpy")
_SMALL_MEAN = 60.0  # below this, searching the distribution function beats rejection
# Past this variance, or below this chance, a limit is closer than a difference of lgammas would be.
_NEARLY_NORMAL, _NEARLY_POISSON = 1e7, 1e-5
_SEARCHED_TOGETHER = 32  # lanes; the search goes on until the largest of their counts


@_compiled
def _uniform(key: int, position: int) -> float:
    return float(open_unit(random_bits(key, position)))


@_compiled
def gamma(key: int, shape: float) -> float:
    """Draw with a scale of 1, by Marsaglia and Tsang's (2000) rejection from a cubed normal."""
    if not 0 < shape < math.inf:
        return 0.0 if shape == 0 else math.nan
    shrink = _uniform(key, -2) ** (1 / shape) if shape < 1 else 1.0
    centre = (shape + 1 if shape < 1 else shape) - 1 / 3
    attempt = 0
    while True:
        z = normal_pair(key, 2 * attempt)[0]
        cube, u = (1 + z / math.sqrt(9 * centre)) ** 3, _uniform(key, 4 * attempt + 2)
        if cube > 0 and (
            u < 1 - 0.0331 * z**4 or math.log(u) < z * z / 2 + centre * (1 - cube + math.log(cube))
        ):
            return centre * cube * shrink
        attempt += 1


@_compiled
def _log_gamma(key: int, shape: float) -> float:
    """Draw the log of a gamma variate, as that of ``Gamma(shape + 1) U^(1 / shape)``, which may underflow."""
    return math.log(gamma(key, shape + 1)) + math.log(_uniform(key, -2)) / shape


@_compiled
def beta(key: int, a: float, b: float) -> float:
    """Draw as the first's share of two gamma variates."""
    if not (a >= 0 and b >= 0):
        return math.nan
    other = derive_key(key, 1)
    if max(a, b) < 1:
        return 1 / (1 + math.exp(_log_gamma(other, b) - _log_gamma(key, a)))
    first = gamma(key, a)
    return first / (first + gamma(other, b))


@_compiled
def _large_poisson(key: int, mean: float) -> float:
    """Draw by Hörmann's (1993) transformed rejection."""
    if not 0 <= mean < 1e15:
        return math.nan
    if mean > _NEARLY_NORMAL:
        return np.rint(mean + math.sqrt(mean) * normal_pair(key, 0)[0])
    b = 0.931 + 2.53 * math.sqrt(mean)
    a, attempt = 0.02483 * b - 0.059, 0
    while True:
        u, v = _uniform(key, 2 * attempt) - 0.5, _uniform(key, 2 * attempt + 1)
        edge = 0.5 - abs(u)
        count = float(math.floor((2 * a / edge + b) * u + mean + 0.43))
        if edge >= 0.07 and v <= 0.9277 - 3.6224 / (b - 2):
            return count
        height = v * (1.1239 + 1.1328 / (b - 3.4)) / (a / edge**2 + b)
        if count >= 0 and math.log(height) <= count * math.log(mean) - mean - math.lgamma(count + 1):
            return count
        attempt += 1


@_compiled
def _large_binomial(key: int, trials: float, chance: float) -> float:
    """Draw by Hörmann's (1993) transformed rejection, for a chance of at most a half."""
    mean, odds = trials * chance, chance / (1 - chance)
    sd, mode = math.sqrt(mean * (1 - chance)), float(math.floor((trials + 1) * chance))
    if sd * sd > _NEARLY_NORMAL:
        return np.rint(mean + sd * normal_pair(key, 0)[0])
    if chance < _NEARLY_POISSON:
        return _large_poisson(key, mean)
    b = 1.15 + 2.53 * sd
    a, attempt = 0.0248 * b + 0.01 * chance - 0.0873, 0
    while True:
        u, v = _uniform(key, 2 * attempt) - 0.5, _uniform(key, 2 * attempt + 1)
        edge, attempt = 0.5 - abs(u), attempt + 1
        count = float(math.floor((2 * a / edge + b) * u + mean + 0.5))
        if not 0 <= count <= trials:
            continue
        if edge >= 0.07 and v <= 0.92 - 4.2 / b:
            return count
        log_ratio = math.lgamma(mode + 1) + math.lgamma(trials - mode + 1) + (count - mode) * math.log(odds)
        log_ratio -= math.lgamma(count + 1) + math.lgamma(trials - count + 1)
        if math.log(v * (2.83 + 5.1 / b) * sd / (a / edge**2 + b)) <= log_ratio:
            return count


@_compiled
def _invert(keys: Indices, mass: Array, rate: Array, fall: Array, counts: Array) -> None:
    """Search distribution functions side by side, in SIMD lanes.

    Each has ``p(0) = mass``, which is used up, and ``p(k + 1) = p(k) (rate - k fall) / (k + 1)``.
    """
    left = np.empty(keys.size)
    for i in range(keys.size):
        left[i] = open_unit(random_bits(keys[i], 0))
        counts[i] = 0.0
    for low in range(0, keys.size, _SEARCHED_TOGETHER):
        first, last = np.uint64(low), np.uint64(min(low + _SEARCHED_TOGETHER, keys.size))
        k, going = 0.0, 1
        while going:
            going, inverse = 0, 1.0 / (k + 1.0)
            for i in range(first, last):
                here, rest = mass[i], left[i] - mass[i]
                following = here * (rate[i] - k * fall[i]) * inverse
                goes_on = (rest > 0.0) & (following > 0.0)
                counts[i] += 1.0 if goes_on else 0.0
                left[i] = rest
                mass[i] = following if goes_on else 0.0
                going += goes_on
            k += 1.0


@_compiled
def stream_keys(keys: Indices, stream: int) -> Indices:
    """Return each lane's key for one draw of a step."""
    own = np.empty_like(keys)
    for i in range(keys.size):
        own[i] = np.int64(random_bits(keys[i], 2 * stream))
    return own


@_compiled
def gammas(keys: Indices, shapes: Array, out: Array) -> None:
    """Fill ``out`` with a draw for each of ``keys``, as the next three do too."""
    for i in range(keys.size):
        out[i] = gamma(keys[i], shapes[i])


@_compiled
def betas(keys: Indices, a: Array, b: Array, out: Array) -> None:
    for i in range(keys.size):
        out[i] = beta(keys[i], a[i], b[i])


@_compiled
def poissons(keys: Indices, means: Array, out: Array) -> None:
    mass = np.empty(keys.size)
    for i in range(keys.size):
        mass[i] = vector_exp(-means[i]) if (means[i] >= 0) & (means[i] < _SMALL_MEAN) else 0.0
    _invert(keys, mass, means, np.zeros(keys.size), out)
    for i in range(keys.size):
        if not 0 <= means[i] < _SMALL_MEAN:
            out[i] = _large_poisson(keys[i], means[i])


@_compiled
def binomials(keys: Indices, trials: Array, chances: Array, out: Array) -> None:
    mass, rate, odds = np.empty(keys.size), np.empty(keys.size), np.empty(keys.size)
    for i in range(keys.size):
        rare = min(chances[i], 1 - chances[i])
        odds[i] = rare / (1 - rare)
        rate[i] = trials[i] * odds[i]
        is_small = (rare >= 0) & (trials[i] >= 0) & (trials[i] * rare < _SMALL_MEAN)
        mass[i] = vector_exp(trials[i] * vector_log1p(-rare)) if is_small else 0.0
    _invert(keys, mass, rate, odds, out)
    for i in range(keys.size):
        rare, count = min(chances[i], 1 - chances[i]), out[i]
        if not (0 <= trials[i] < 1e15 and 0 <= chances[i] <= 1):
            count = math.nan
        elif trials[i] * rare >= _SMALL_MEAN:
            count = _large_binomial(keys[i], trials[i], rare)
        out[i] = count if chances[i] <= 0.5 else trials[i] - count

"""Gamma, beta, Poisson and binomial draws, each a function of a key. An invalid parameter gives NaN."""

import math

from numba import njit

from .counter_rng import derive_key, normal_pair, open_unit, random_bits

_compiled = njit(cache=True, nogil=True, error_model="numpy")
_SMALL_MEAN = 30.0  # below this, searching the distribution function beats rejection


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
def poisson(key: int, mean: float) -> float:
    """Draw by inversion, or for a large mean by Hörmann's (1993) transformed rejection."""
    if not 0 <= mean < 1e15:
        return math.nan
    if mean < _SMALL_MEAN:
        count, mass, left = 0.0, math.exp(-mean), _uniform(key, 0)
        while left > mass > 0:
            left -= mass
            count += 1
            mass *= mean / count
        return count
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
def binomial(key: int, trials: float, chance: float) -> float:
    """Draw by inversion, or for a large mean by Hörmann's (1993) transformed rejection."""
    if not (0 <= trials < 1e15 and 0 <= chance <= 1):
        return math.nan
    rare = min(chance, 1 - chance)
    count, mean, odds = 0.0, trials * rare, rare / (1 - rare)
    if 0 < mean < _SMALL_MEAN:
        mass, left = math.exp(trials * math.log1p(-rare)), _uniform(key, 0)
        while left > mass > 0 and count < trials:
            left -= mass
            count += 1
            mass *= odds * (trials - count + 1) / count
    elif mean > 0:
        sd, mode = math.sqrt(mean * (1 - rare)), float(math.floor((trials + 1) * rare))
        b = 1.15 + 2.53 * sd
        a, attempt = 0.0248 * b + 0.01 * rare - 0.0873, 0
        while True:
            u, v = _uniform(key, 2 * attempt) - 0.5, _uniform(key, 2 * attempt + 1)
            edge, attempt = 0.5 - abs(u), attempt + 1
            count = float(math.floor((2 * a / edge + b) * u + mean + 0.5))
            if not 0 <= count <= trials:
                continue
            if edge >= 0.07 and v <= 0.92 - 4.2 / b:
                break
            log_ratio = (
                math.lgamma(mode + 1) + math.lgamma(trials - mode + 1) + (count - mode) * math.log(odds)
            )
            log_ratio -= math.lgamma(count + 1) + math.lgamma(trials - count + 1)
            if math.log(v * (2.83 + 5.1 / b) * sd / (a / edge**2 + b)) <= log_ratio:
                break
    return count if chance <= 0.5 else trials - count

"""``exp`` and ``log`` that the compiler can vectorise.

A call into the C library forces a compiled loop to take one element at a time. These versions are
straight-line arithmetic, good to a few units in the last place, so a loop that calls them runs on whole SIMD
registers.
"""

import math
from typing import Any

import numpy as np
from numba import njit, types
from numba.extending import intrinsic
from numpy.typing import NDArray

inlined = njit(cache=True, nogil=True, forceinline=True, error_model="numpy", fastmath={"contract"})
"""Compiles a scalar function to be merged into its callers' loops."""

# log 2 in two parts, the first with enough trailing zeros that its product with an exponent is exact.
_LOG2_HIGH, _LOG2_LOW = 6.93147180369123816490e-01, 1.90821492927058770002e-10
_ROUNDER = 1.5 * 2.0**52  # adding this leaves the nearest integer in a float's low bits
_EXP_SERIES = tuple(1 / math.factorial(power) for power in range(12, -1, -1))
_ATANH_SERIES = tuple(2 / power for power in range(19, 0, -2))
_ALL_BUT_SIGN = 2**63 - 1
_SQRT_HALF_BITS = int(np.float64(math.sqrt(0.5)).view(np.int64))


@intrinsic
def bits_of(_: Any, value: Any) -> Any:
    return types.int64(types.float64), _reinterpret


@intrinsic
def float_of(_: Any, bits: Any) -> Any:
    return types.float64(bits), _reinterpret


def _reinterpret(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    return builder.bitcast(arguments[0], context.get_value_type(signature.return_type))


@inlined
def polynomial(x: float, coefficients: tuple[float, ...]) -> float:
    """Evaluate, highest power first, as two chains of Horner's rule that the processor runs side by side."""
    square, last = x * x, len(coefficients) - 1
    even = coefficients[(last + 1) % 2]
    for index in range((last + 1) % 2 + 2, last, 2):
        even = even * square + coefficients[index]
    odd = coefficients[last % 2]
    for index in range(last % 2 + 2, last, 2):
        odd = odd * square + coefficients[index]
    return (odd * x + even) * x + coefficients[last]


@inlined
def vector_exp(x: float) -> float:
    """Return ``exp(x)`` for one float."""
    x = -750.0 if x < -750.0 else x
    x = 710.0 if x > 710.0 else x
    # exp(x) = 2**k exp(r), with |r| <= log(2) / 2
    shifted = x * (1 / math.log(2)) + _ROUNDER
    k = shifted - _ROUNDER
    series = polynomial(x - k * _LOG2_HIGH - k * _LOG2_LOW, _EXP_SERIES)
    # 2**k is applied in two halves, so that results near overflow and underflow come out right.
    exponent = bits_of(shifted) - bits_of(_ROUNDER)
    half = exponent >> 1
    return series * float_of((half + 1023) << 52) * float_of((exponent - half + 1023) << 52)


@inlined
def log_of_normal_float(x: float) -> float:
    """Return ``log(x)`` where ``x`` is known to be positive, finite and not subnormal."""
    # log(x) = k log 2 + 2 atanh((m - 1) / (m + 1)), with m between sqrt(1/2) and sqrt(2)
    exponent = (bits_of(x) - _SQRT_HALF_BITS) >> 52
    mantissa = float_of(bits_of(x) - (exponent << 52))
    ratio = (mantissa - 1.0) / (mantissa + 1.0)
    k = float_of(exponent + bits_of(_ROUNDER)) - _ROUNDER
    return k * _LOG2_HIGH + (ratio * polynomial(ratio * ratio, _ATANH_SERIES) + k * _LOG2_LOW)


@inlined
def vector_log(x: float) -> float:
    """Return ``log(x)`` for one float: ``-inf`` at zero and NaN below it."""
    tiny = x < 2.0**-1000
    result = log_of_normal_float(x * 2.0**100 if tiny else x) - (100 * math.log(2) if tiny else 0.0)
    result = x if x == math.inf else result
    result = -math.inf if x == 0.0 else result
    return result if x >= 0.0 else math.nan


@inlined
def vector_log1p(x: float) -> float:
    """Return ``log(1 + x)`` for one float, with the rounding error of the sum put back."""
    total = 1.0 + x
    return vector_log(total) + ((x - (total - 1.0)) / total if 0.0 < total < 1e15 else 0.0)


@njit(cache=True, nogil=True, fastmath=False)
def largest_finite(values: NDArray[np.float64]) -> float:
    """Return the largest finite entry, or ``-inf``."""
    # A maximum of integers vectorises where one of floats does not. Flipping a negative float's other bits
    # puts the two kinds in the same order.
    best = bits_of(-math.inf) ^ _ALL_BUT_SIGN
    for index in range(values.size):
        bits = bits_of(values[index] if values[index] < math.inf else -math.inf)
        best = max(best, bits ^ ((bits >> 63) & _ALL_BUT_SIGN))
    return float_of(best ^ ((best >> 63) & _ALL_BUT_SIGN))

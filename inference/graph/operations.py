"""The compiler's scalar operations. To teach it one, add a line here.

Each has a formula in its operands ``a``, ``b`` and ``c``. Its kernel, and the folding of
constants, both come from that formula. All values are floats: truth is 1 or 0, and integers are whole.
"""

import math
from collections.abc import Callable
from functools import cache

import numpy as np
from scipy import special

FORMULAS = {
    # By the name of PyTensor's scalar operation
    "Add": "a + b",
    "Sub": "a - b",
    "Mul": "a * b",
    "TrueDiv": "a / b",
    "IntDiv": "a // b",
    "Mod": "a % b",
    "Pow": "a**b",
    "Neg": "-a",
    "Abs": "abs(a)",
    "Sqr": "a * a",
    "Sqrt": "np.sqrt(a)",
    "Exp": "exp(a)",
    "Log": "log(a)",
    "Log1p": "log1p(a)",
    "Expm1": "np.expm1(a)",
    "Sigmoid": "1.0 / (1.0 + exp(-a))",
    "Softplus": "(a if a > 0.0 else 0.0) + log1p(exp(-abs(a)))",
    "Sin": "np.sin(a)",
    "Cos": "np.cos(a)",
    "Tan": "np.tan(a)",
    "Tanh": "np.tanh(a)",
    "Cosh": "np.cosh(a)",
    "ArcTan2": "np.arctan2(a, b)",
    "Erf": "erf(a)",
    "Erfc": "erfc(a)",
    "Erfcx": "erfcx(a)",
    "Erfcinv": "erfcinv(a)",
    "GammaLn": "lgamma(a)",
    "Floor": "np.floor(a)",
    "Trunc": "np.trunc(a)",
    "RoundHalfToEven": "np.rint(a)",
    "Maximum": "a if a > b or a != a else b",
    "LT": "1.0 if a < b else 0.0",
    "LE": "1.0 if a <= b else 0.0",
    "EQ": "1.0 if a == b else 0.0",
    "NEQ": "1.0 if a != b else 0.0",
    "AND": "float(np.int64(a) & np.int64(b))",
    "Switch": "b if a != 0.0 else c",
    # The compiler's own
    "Copy": "a",
    "Both": "b if a != 0.0 else 0.0",
    "UnlessNaN": "b if a == a else -np.inf",
    "MulAdd": "a * b + c",
    "MulSub": "c - a * b",
}

DRAWS = {
    "Gamma": "gammas(key, a, out)",
    "Beta": "betas(key, a, b, out)",
    "Poisson": "poissons(key, a, out)",
    "Binomial": "binomials(key, a, b, out)",
}
"""Random operations, which also take a stream, and fill all the lanes. So do ``Normal`` and ``Uniform``."""

RANDOM = {"Normal", "Uniform", *DRAWS}


@cache
def operands(formula: str) -> tuple[str, ...]:
    """Return the names of the operands that a formula uses."""
    return tuple(name for name in "abc" if name in compile(formula, "", "eval").co_names)


def erfcx(x: float) -> float:
    """Return ``exp(x²) erfc(x)``, by its asymptotic series where the product would underflow."""
    if x < 25.0:
        return math.exp(min(x * x, 709.0)) * math.erfc(x)
    small = 0.5 / (x * x)
    return (1.0 - small * (1.0 - 3.0 * small * (1.0 - 5.0 * small * (1.0 - 7.0 * small)))) / (
        x * math.pi**0.5
    )


def erfcinv(y: float) -> float:
    """Invert ``erfc`` by Newton's method on its logarithm, which is concave, from above the root."""
    tail = min(y, 2.0 - y)
    if not tail > 1e-300:
        return math.copysign(math.inf, 1.0 - y) if tail >= 0 else math.nan
    x = math.sqrt(-math.log(tail))
    for _ in range(6):
        x += math.log(math.erfc(x) / tail) * math.erfc(x) * math.exp(x * x) * math.pi**0.5 / 2
    return math.copysign(x, 1.0 - y)


@cache
def on_numbers(operation: str) -> Callable[..., float]:
    """Return an operation as a function of NumPy's floats."""
    formula = FORMULAS[operation]
    functions = {"exp": np.exp, "log": np.log, "log1p": np.log1p, "lgamma": special.gammaln}
    functions |= {"np": np, "erf": special.erf, "erfc": special.erfc, "erfcx": special.erfcx}
    functions["erfcinv"] = special.erfcinv
    return eval(f"lambda {', '.join(operands(formula))}: {formula}", functions)

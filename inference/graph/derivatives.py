"""The compiler's operations on whole vectors: their values, and the chain rule through them."""

import math
import re
from collections.abc import Callable
from typing import Any

import numpy as np
from numba import njit

from ..numerics import vector_math
from . import operations
from .operations import FORMULAS, operands

_ROOT_PI = math.sqrt(math.pi)

PARTIALS = {
    "TrueDiv": ("1.0 / b", "-v / b"),
    "Mod": ("1.0", "-np.rint((a - v) / b)"),
    "Pow": ("b * a ** (b - 1.0)", "v * log(a) if v != 0.0 else 0.0"),
    "Abs": ("1.0 if a > 0.0 else -1.0",),
    "Sqrt": ("0.5 / v",),
    "Exp": ("v",),
    "Log": ("1.0 / a",),
    "Log1p": ("1.0 / (1.0 + a)",),
    "Expm1": ("v + 1.0",),
    "Sigmoid": ("v / (1.0 + exp(a))",),
    "Softplus": ("1.0 / (1.0 + exp(-a))",),
    "Sin": ("np.cos(a)",),
    "Cos": ("-np.sin(a)",),
    "Tan": ("1.0 + v * v",),
    "Tanh": ("1.0 - v * v",),
    "Cosh": ("np.sinh(a)",),
    "ArcTan2": ("b / (a * a + b * b)", "-a / (a * a + b * b)"),
    "Erf": (f"{2 / _ROOT_PI} * exp(-a * a)",),
    "Erfc": (f"{-2 / _ROOT_PI} * exp(-a * a)",),
    "Erfcx": (f"2.0 * a * v - {2 / _ROOT_PI}",),
    "Erfcinv": (f"{-_ROOT_PI / 2} * exp(v * v)",),
    "GammaLn": ("digamma(a)",),
    "Maximum": ("1.0 if a > b else 0.0", "0.0 if a > b else 1.0"),
    "Switch": ("0.0", "1.0 if a != 0.0 else 0.0", "0.0 if a != 0.0 else 1.0"),
    "Both": ("0.0", "1.0 if a != 0.0 else 0.0"),
}
"""The derivative of an operation's value ``v`` by each of its operands ``a``, ``b`` and ``c``."""

_STEPWISE = ("IntDiv", "Floor", "Trunc", "RoundHalfToEven", "LT", "LE", "EQ", "NEQ", "AND")

CODES = {name: code for code, name in enumerate([*PARTIALS, *_STEPWISE])}
"""The operations other than sums and products. Those with derivatives come first."""

_DIGAMMA_SERIES = (1 / 132, -1 / 240, 1 / 252, -1 / 120, 1 / 12)


@vector_math.inlined
def digamma(x: float) -> float:
    """Return ψ(x) for x > 0: eight steps of ψ(x) = ψ(x + 1) - 1/x, and then the asymptotic series."""
    total = 0.0
    for step in range(8):
        total -= 1.0 / (x + step)
    inverse = 1.0 / (x + 8.0)
    square = inverse * inverse
    series = square * vector_math.polynomial(square, _DIGAMMA_SERIES)
    return total + vector_math.vector_log(x + 8.0) - 0.5 * inverse - series


def _compiled(signature: str, bodies: dict[str, list[str]]) -> Callable[..., None]:
    """Return a function that runs the lines of one operation for each ``i`` below ``n``."""
    source = [f"def {signature}:"]
    for name, lines in bodies.items():
        source.append(f"    if code == {CODES[name]}:")
        for line in lines:
            source += ["        for i in range(n):", f"            {line}"]
        source.append("        return")
    namespace: dict[str, Any] = {
        "__name__": __name__,
        "np": np,
        "exp": vector_math.vector_exp,
        "log": vector_math.vector_log,
        "log1p": vector_math.vector_log1p,
        "digamma": digamma,
        "erfcx": njit(error_model="numpy")(operations.erfcx),
        "erfcinv": njit(error_model="numpy")(operations.erfcinv),
        "erf": math.erf,
        "erfc": math.erfc,
        "lgamma": math.lgamma,
    }
    exec(compile("\n".join(source), __file__, "exec"), namespace)  # under this file's name, for Numba's cache
    options = {"cache": True, "nogil": True, "error_model": "numpy", "fastmath": {"contract"}}
    return njit(**options)(namespace[signature.partition("(")[0]])


def _entrywise(formula: str) -> str:
    """Return a formula in terms of entry ``i`` of the operands ``x`` and of the values."""
    formula = re.sub(r"\b[abc]\b", lambda name: f"x[{'abc'.index(name[0])}, i]", formula)
    return re.sub(r"\bv\b", "values[first + i]", formula)


ARITY = np.array([len(operands(FORMULAS[name])) for name in CODES])

evaluate = _compiled(
    "evaluate(code, n, x, values, first)",
    {name: [f"values[first + i] = {_entrywise(FORMULAS[name])}"] for name in CODES},
)
"""Set ``n`` of ``values``, from ``first`` on, to an operation on the rows of ``x``."""

pull_back = _compiled(
    "pull_back(code, n, x, values, adjoints, first, pulled)",
    {
        # A branch that is switched off has an adjoint of zero, and may have a derivative that is NaN.
        name: [
            f"g = adjoints[first + i]; d = {_entrywise(partial)}; pulled[{k}, i] = g * d if g != 0.0 else 0.0"
            for k, partial in enumerate(partials)
        ]
        for name, partials in PARTIALS.items()
    },
)
"""Set each row of ``pulled`` to the ``adjoints`` times the derivative by that row of ``x``."""

"""Write a PyTensor graph out as scalar formulas, by interpreting it on arrays of symbols.

Whatever has no scalar form raises ``NotImplementedError``, and its caller keeps to the interpreter.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np
import pytensor.scalar as ps
from pytensor.raise_op import CheckAndRaise
from pytensor.scan.op import Scan
from pytensor.tensor.elemwise import CAReduce, Elemwise
from pytensor.tensor.random.op import RandomVariable

from ..numerics.arrays import Array
from .interpreter import BatchedFunction, Plan
from .operations import FORMULAS
from .rules import Rule, gather, numpy_rule
from .scalars import Scalar, Tape

_LARGEST_ARRAY = 50_000


def _both(a: Scalar, b: Scalar) -> Scalar:
    return a.tape.apply("Both", a, b)


def _unequal(a: Scalar, b: Any) -> Scalar:
    return a.tape.apply("NEQ", a, b)


_COMPOSED: dict[str, Callable[..., Scalar]] = {
    "Identity": lambda a: a,
    "Second": lambda a, b: b,
    "GT": lambda a, b: b.below(a),
    "GE": lambda a, b: a.tape.apply("LE", b, a),
    "Minimum": lambda a, b: -(-a).at_least(-b),
    "Clip": lambda a, low, high: a.below(low).choose(low, high.below(a).choose(high, a)),
    "Sign": lambda a: (-a).below(0) - a.below(0),
    "Ceil": lambda a: -a.tape.apply("Floor", -a),
    "Reciprocal": lambda a: 1.0 / a,
    "Log2": lambda a: a.log() / math.log(2),
    "Log10": lambda a: a.log() / math.log(10),
    "Log1mexp": lambda a: a.below(-0.7).choose(
        a.tape.apply("Log1p", -a.exp()), (-a.tape.apply("Expm1", a)).log()
    ),
    "Erfinv": lambda a: a.tape.apply("Erfcinv", 1 - a),
    "ArcTan": lambda a: a.tape.apply("ArcTan2", a, 1.0),
    "Sinh": lambda a: a.tape.apply("Tanh", a) * a.tape.apply("Cosh", a),
    "IsNan": lambda a: _unequal(a, a),
    "IsInf": lambda a: a.tape.apply("Abs", a).matches(math.inf),
    "OR": lambda a, b: a + b - a.tape.apply("AND", a, b),
    "XOR": lambda a, b: a + b - 2 * a.tape.apply("AND", a, b),
    "Invert": lambda a: -1 - a,
}
"""PyTensor's operations that are written in terms of the compiler's."""

_ON_TRUTH: dict[str, Callable[..., Scalar]] = {
    **dict.fromkeys(["AND", "Mul"], _both),
    **dict.fromkeys(["OR", "Add"], lambda a, b: a.choose(1.0, b)),
    "XOR": _unequal,
    "Invert": lambda a: a.matches(0.0),
}
"""Those that mean something else where the result is a boolean."""


def _choice(t: Tape, *masses: Scalar) -> Scalar:
    """Keep the masses beside the draw, so that it can be summed out."""
    valid = reduce(_both, [t.apply("LE", 0.0, mass) for mass in masses])
    return t.apply("Choice", valid.choose(t.choice(masses, t.draw("Uniform")), math.nan), *masses)


_DRAWS: dict[str, Callable[..., Scalar]] = {
    "normal": lambda t, mean, sd: mean + sd * t.draw("Normal"),
    "halfnormal": lambda t, low, sd: low + sd * t.apply("Abs", t.draw("Normal")),
    "lognormal": lambda t, mean, sd: (mean + sd * t.draw("Normal")).exp(),
    "t": lambda t, df, mean, sd: mean + sd * t.draw("Normal") * (0.5 * df / t.draw("Gamma", 0.5 * df)).sqrt(),
    "uniform": lambda t, low, high: low + (high - low) * t.draw("Uniform"),
    "exponential": lambda t, scale: -scale * t.draw("Uniform").log(),
    "gamma": lambda t, shape, scale: scale * t.draw("Gamma", shape),
    "invgamma": lambda t, shape, scale: scale / t.draw("Gamma", shape),
    "beta": lambda t, a, b: t.draw("Beta", a, b),
    "bernoulli": lambda t, p: _choice(t, 1 - p, p),
    "categorical": _choice,
    "poisson": lambda t, mean: t.draw("Poisson", mean),
    "binomial": lambda t, n, p: t.draw("Binomial", n, p),
    "negative_binomial": lambda t, n, p: t.draw("Poisson", t.draw("Gamma", n) * (1 - p) / p),
    "beta_binomial": lambda t, n, a, b: t.draw("Binomial", n, t.draw("Beta", a, b)),
}
"""By the name of PyTensor's random variable."""


def scalar_function(tape: Any, scalar_op: Any, dtype: str) -> Callable[..., Any] | None:
    """Return what records one of PyTensor's scalar operations on ``tape``, if the compiler knows it."""
    name = type(scalar_op).__name__.removeprefix("Scalar")
    if isinstance(scalar_op, ps.Cast):
        kind = np.dtype(dtype).kind
        return lambda a: _unequal(a, 0.0) if kind == "b" else a if kind == "f" else a.tape.apply("Trunc", a)
    if dtype == "bool" and name in _ON_TRUTH:
        return _ON_TRUTH[name]
    return partial(tape.apply, name) if name in FORMULAS else _COMPOSED.get(name)


def trace(tape: Tape, function: BatchedFunction, *arguments: Any) -> list[Array]:
    """Return the outputs of ``function`` as arrays of scalars. Its arguments have no particle axis."""
    try:
        inputs = [*function.particle_inputs, *function.data_inputs]
        plan = _Tracer(tape, inputs, function.stable_outputs)
        with np.errstate(all="ignore"):
            results = plan.run([plan.lift(np.asarray(x, dtype=object))[..., None] for x in arguments], 1)
            return [plan.lift(result)[..., 0] for result in results]
    except (TypeError, IndexError, ValueError) as error:  # a symbol where NumPy needs a number, as in a shape
        raise NotImplementedError(f"it has an array whose shape depends on a value ({error})") from error


class _Tracer(Plan):
    def __init__(self, tape: Tape, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        self._tape = tape
        super().__init__(inputs, [], outputs)

    def lift(self, values: Any) -> Array:
        """Return an array in which every number has become a constant."""
        if np.size(values) > _LARGEST_ARRAY:
            raise NotImplementedError("it has an array too large to write out")
        lifted = _each(lambda x: x if isinstance(x, Scalar) else self._tape.constant(x), 1)(values)
        return np.asarray(lifted, dtype=object)

    def call(self, node: Any, batched: list[bool]) -> Rule:
        if isinstance(node.op, Scan):
            return self.slow_call(node, batched)
        if isinstance(node.op, RandomVariable):
            return partial(self._draw, node, batched)
        return super().call(node, batched)

    def slow_call(self, node: Any, batched: list[bool]) -> Rule:
        raise NotImplementedError(f"the compiler does not know {node.op}")

    def rule(self, node: Any) -> Rule | None:
        op = node.op
        if isinstance(op, CheckAndRaise):
            if not node.outputs[0].type.dtype.startswith("float"):
                return lambda x, *_: x
            invalid = -math.inf if getattr(op, "can_be_replaced_by_ninf", False) else math.nan
            guard = _each(lambda x, condition: condition.choose(x, invalid), 2)
            return lambda *inputs: reduce(guard, map(self.lift, inputs))
        if not isinstance(op, Elemwise | CAReduce):
            rule = numpy_rule(node)
            return rule and (lambda *inputs: rule(*(self.lift(x) if _is_float(x) else x for x in inputs)))
        function = scalar_function(self._tape, op.scalar_op, node.outputs[0].dtype)
        if function is None or len(node.outputs) > 1:
            return None
        if isinstance(op, CAReduce):
            axes = tuple(range(node.inputs[0].ndim)) if op.axis is None else op.axis
            return lambda x: self._reduce(function, self.lift(x), axes, op.scalar_op.identity)
        if op.scalar_op.nin == -1:  # any number of operands
            return lambda *inputs: reduce(_each(function, 2), map(self.lift, inputs))
        return lambda *inputs: _each(function, len(inputs))(*map(self.lift, inputs))

    def gather(self, x: Array, indices: tuple[Any, ...]) -> Array:
        """Add up every entry that an index could pick, each switched on where it does."""
        x = self.lift(x)
        axes = [axis for axis, index in enumerate(indices) if _is_symbolic(index)]
        start = tuple(np.zeros(i.shape, np.int64) if axis in axes else i for axis, i in enumerate(indices))
        places = gather(np.arange(x.size).reshape(x.shape), start)
        # Gathering an index's own positions shows which of its entries each entry of the result goes by.
        picks = [self._aligned(x, indices, axis) for axis in axes]
        strides = [math.prod(x.shape[axis + 1 :]) for axis in axes]

        def look_up(place: int, *chosen: Scalar) -> Scalar:
            if not chosen:
                return x.flat[place]
            level = len(axes) - len(chosen)
            length, index = x.shape[axes[level]], chosen[0]
            index = index.below(0).choose(index + length, index)
            terms = [
                _both(index.matches(k), look_up(place + k * strides[level], *chosen[1:]))
                for k in range(length)
            ]
            return self._tape.sum(terms) + _both((-1 - index).below(0), index.below(length)).choose(
                0.0, math.nan
            )

        return _each(look_up, 1 + len(axes))(places, *picks)

    def _aligned(self, x: Array, indices: tuple[Any, ...], axis: int) -> Array:
        index = self.lift(indices[axis])
        shape = (*x.shape[:axis], index.size, *x.shape[axis + 1 :])
        table = np.broadcast_to(index.reshape(-1, *[1] * (x.ndim - axis - 1)), shape)
        own = [np.zeros(i.shape, np.int64) if _is_symbolic(i) else i for i in indices]
        own[axis] = np.arange(index.size).reshape(index.shape)
        return gather(table, tuple(own))

    def _reduce(self, function: Callable[..., Scalar], x: Array, axes: tuple[int, ...], empty: Any) -> Array:
        kept = [length for axis, length in enumerate(x.shape) if axis not in axes]
        if not x.size:
            return self.lift(np.full(kept, empty))
        return reduce(_each(function, 2), np.moveaxis(x, axes, range(len(axes))).reshape(-1, *kept))

    def _draw(self, node: Any, batched: list[bool], _: int, rng: Any, size: Any, *given: Any) -> list[Any]:
        op = node.op
        if op.name not in _DRAWS:
            raise NotImplementedError(f"the compiler cannot draw from {op.name}")
        parameters = [self.lift(x[..., 0] if b else x) for x, b in zip(given, batched[2:], strict=True)]
        if op.ndims_params[0]:  # a vector of masses
            parameters = [parameters[0][..., k] for k in range(parameters[0].shape[-1])]
        shape = np.broadcast_shapes(*(x.shape for x in parameters)) if size is None else tuple(size)
        spread = [np.broadcast_to(x, shape)[..., None] for x in parameters]
        drawn = [_DRAWS[op.name](self._tape, *entry) for entry in zip(*(x.flat for x in spread), strict=True)]
        return [rng, np.array(drawn, dtype=object).reshape(*shape, 1)]


def _each(function: Callable[..., Any], operands: int) -> Any:
    return np.frompyfunc(function, operands, 1)


def _is_float(x: Any) -> bool:
    return isinstance(x, np.ndarray) and x.dtype.kind == "f"


def _is_symbolic(index: Any) -> bool:
    return isinstance(index, np.ndarray) and index.dtype == object

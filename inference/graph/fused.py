"""A small model's whole bootstrap step as one compiled loop.

The step's graphs are run once on arrays of symbols in place of numbers, which writes out every scalar
operation. Numba then compiles the noise, the transition, the likelihood and the weights into a loop that
keeps a block of particles in the cache and uses SIMD throughout. The source is kept beside PyTensor's own
compiled code, under its hash; it holds none of the model's numbers, so models of the same form share it.
"""

import hashlib
import importlib.util
import inspect
import math
import os
import sys
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial, reduce
from itertools import pairwise
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Any

import numpy as np
import pytensor
import pytensor.scalar as ps
from numpy.typing import NDArray
from pytensor.raise_op import CheckAndRaise
from pytensor.tensor.elemwise import CAReduce, Elemwise

from ..numerics import counter_rng, vector_math, weights
from ..numerics.arrays import Array
from ..numerics.counter_rng import BLOCK
from .interpreter import BatchedFunction, Program, Rule, numpy_rule

LONGEST_LOOP = 400
"""Scalar operations. Past this, compiling costs more than it is likely to save."""

BLOCKS_PER_THREAD = 24
"""Below this, waking a thread costs more than it saves."""

_CODE = {
    **{op: f"{{}} {sign} {{}}" for op, sign in [
        (ps.Add, "+"), (ps.Sub, "-"), (ps.Mul, "*"), (ps.TrueDiv, "/"), (ps.Pow, "**"),
        (ps.AND, "&"), (ps.OR, "|"),
        (ps.LT, "<"), (ps.LE, "<="), (ps.GT, ">"), (ps.GE, ">="), (ps.EQ, "=="), (ps.NEQ, "!="),
    ]},
    **{op: f"{function}({{}})" for op, function in [
        (ps.Exp, "vector_exp"), (ps.Log, "vector_log"), (ps.Sqrt, "math.sqrt"), (ps.Abs, "abs"),
        (ps.Log1p, "math.log1p"), (ps.Expm1, "math.expm1"), (ps.Sin, "math.sin"), (ps.Cos, "math.cos"),
        (ps.Tanh, "math.tanh"), (ps.Erf, "math.erf"), (ps.Erfc, "math.erfc"), (ps.GammaLn, "math.lgamma"),
        (ps.IsNan, "math.isnan"), (ps.IsInf, "math.isinf"), (ps.Sign, "np.sign"), (ps.Identity, ""),
    ]},
    ps.Neg: "-{}",
    ps.Maximum: "np.maximum({}, {})",
    ps.Minimum: "np.minimum({}, {})",
    ps.Sqr: "{0} * {0}",
    ps.Reciprocal: "1.0 / {}",
    ps.Second: "{1}",
    ps.Switch: "{1} if {0} else {2}",
    ps.Clip: "{1} if {0} < {1} else {2} if {0} > {2} else {0}",
    ps.Sigmoid: "1.0 / (1.0 + vector_exp(-{}))",
    ps.Softplus: "max({0}, 0.0) + math.log1p(vector_exp(-abs({0})))",
}  # fmt: skip

_SOURCE = """\
# Written by driftbayes for primitives {version}.
import math

import numpy as np
from numba import njit

from {package}.counter_rng import BLOCK, derive_key, fill_normal
from {package}.vector_math import vector_exp, vector_log
from {package}.weights import block_sums


@njit(cache=True, nogil=True, error_model="numpy", fastmath={{"contract", "arcp"}})
def move(previous, log_weights, log_total, data, constants, key, state, new_log_weights, sums, first, last):
    {before}
    buffer = np.empty({noise_size} * BLOCK)
    for block in range(first, last):
        start, stop = block * BLOCK, min((block + 1) * BLOCK, log_weights.size)
        count = stop - start
        fill_normal(derive_key(key, block), buffer[: {noise_size} * count])
        old, new = log_weights[start:stop], new_log_weights[start:stop]
        {views}
        for i in range(count):
            {inside}
        block_sums(new, sums[block])
"""


@dataclass(frozen=True)
class FusedStep:
    """Moves particles by the prior and weights them by the likelihood."""

    move: Callable[..., None]
    constants: Array
    scalar_data: bool

    def __call__(
        self,
        previous: Array,
        log_weights: Array,
        log_total: float,
        arguments: Sequence[Any],
        key: int,
        threads: int,
    ) -> tuple[Array, Array, float, float]:
        """Return the new state, its log weights, their log total and their ESS."""
        data = np.array(arguments) if self.scalar_data else np.concatenate([np.ravel(x) for x in arguments])
        blocks = -(-log_weights.size // BLOCK)
        state, new_log_weights, sums = (
            np.empty(previous.shape),
            np.empty(log_weights.size),
            np.empty((blocks, 3)),
        )
        shared = (previous, log_weights, log_total, data, self.constants, key, state, new_log_weights, sums)
        if threads == 1 or blocks < 2 * BLOCKS_PER_THREAD:
            self.move(*shared, 0, blocks)
        else:
            _share(partial(self.move, *shared), blocks, min(threads, blocks // BLOCKS_PER_THREAD))
        new_log_total, ess = weights.combine_blocks(sums)
        return state, new_log_weights, new_log_total, ess


def _share(move: Callable[[int, int], None], blocks: int, threads: int) -> None:
    """Let threads take parts as they come free, so that one with no core to run on holds nothing up."""
    parts = deque(pairwise(blocks * part // (4 * threads) for part in range(4 * threads + 1)))

    def work() -> None:
        with suppress(IndexError):
            while True:
                move(*parts.popleft())

    others = [_pool(os.getpid()).submit(work) for _ in range(threads - 1)]
    work()
    for other in others:
        if not other.cancel():
            other.result()


@cache
def _pool(process: int) -> ThreadPoolExecutor:
    """One for each process, because a forked child inherits a pool without its threads."""
    return ThreadPoolExecutor(thread_name_prefix="driftbayes")


def fuse(advance: BatchedFunction, likelihood: BatchedFunction, noise_size: int) -> FusedStep | None:
    """Compile a step that keeps the state's width, or return None if it cannot be written as a short loop."""
    shapes = [data.type.shape for data in advance.data_inputs]
    width = advance.particle_inputs[0].type.shape[0]
    if any(None in shape for shape in shapes) or width != likelihood.particle_inputs[0].type.shape[0]:
        return None
    writer, data, position = _Writer(), [], 0
    try:
        for shape in shapes:
            entries = [f"data[{position + k}]" for k in range(math.prod(shape))]
            data.append(writer.inputs(entries, varies=False).reshape(*shape, 1))
            position += len(entries)
        previous = writer.inputs([f"previous_{row}[i]" for row in range(width)], varies=True)
        noise = writer.inputs([f"noise_{row}[i]" for row in range(noise_size)], varies=True)
        state = writer.run(advance, previous, noise, *data)
        log_likelihood = writer.run(likelihood, state, *data)
    except (NotImplementedError, TypeError, IndexError):  # an operation, draw or index with no scalar form
        return None
    writer.inside += [f"state_{row}[i] = {writer.name(value)}" for row, value in enumerate(state[:, 0])]
    writer.inside.append(f"new[i] = old[i] - log_total + {writer.name(log_likelihood[0])}")
    views = [
        f"{array}_{row} = {array}[{row}, start:stop]"
        for array in ("previous", "state")
        for row in range(width)
    ]
    views += [f"noise_{row} = buffer[{row} * count : {row + 1} * count]" for row in range(noise_size)]
    source = _SOURCE.format(
        version=_primitives_version(),
        package=counter_rng.__package__,
        noise_size=noise_size,
        before="\n    ".join(writer.before),
        views="\n        ".join(views),
        inside="\n            ".join(writer.inside),
    )
    return FusedStep(_load(source), np.array(writer.constants, dtype=float), not any(shapes))


class _Symbol:
    """The name of a scalar in the loop. Its arithmetic lets NumPy run matrix code on arrays of these."""

    def __init__(self, writer: "_Writer", name: str, varies: bool) -> None:
        self.writer, self.name, self.varies = writer, name, varies

    @staticmethod
    def _operator(op: type, order: int = 1) -> Any:
        return lambda *operands: operands[0].writer.emit(_CODE[op], *operands[::order])

    __add__, __sub__, __mul__, __truediv__, sqrt = map(
        _operator, (ps.Add, ps.Sub, ps.Mul, ps.TrueDiv, ps.Sqrt)
    )
    __radd__, __rsub__, __rmul__, __rtruediv__ = map(
        _operator, (ps.Add, ps.Sub, ps.Mul, ps.TrueDiv), [-1] * 4
    )


class _Writer:
    """Collects lines of code, and keeps those that are the same for all particles outside the loop."""

    def __init__(self) -> None:
        self.before: list[str] = []
        self.inside: list[str] = []
        self.constants: list[float] = []
        self._seen: dict[str, _Symbol] = {}

    def _line(self, code: str, varies: bool) -> _Symbol:
        if code not in self._seen:
            if len(self._seen) > LONGEST_LOOP:
                raise NotImplementedError
            self._seen[code] = _Symbol(self, f"v{len(self._seen)}", varies)
            (self.inside if varies else self.before).append(f"{self._seen[code].name} = {code}")
        return self._seen[code]

    def inputs(self, entries: list[str], varies: bool) -> NDArray[Any]:
        return np.array([self._line(entry, varies) for entry in entries], dtype=object).reshape(-1, 1)

    def name(self, value: Any) -> str:
        if isinstance(value, _Symbol):
            return value.name
        if isinstance(value, bool | np.bool_):
            return str(bool(value))
        self.constants.append(float(value))
        return self._line(f"constants[{len(self.constants) - 1}]", varies=False).name

    def emit(self, template: str, *operands: Any) -> _Symbol:
        if template == _CODE[ps.Pow] and not isinstance(operands[1], _Symbol) and operands[1] == 2:
            template, operands = _CODE[ps.Sqr], operands[:1]
        varies = any(isinstance(operand, _Symbol) and operand.varies for operand in operands)
        return self._line(template.format(*map(self.name, operands)), varies)

    def run(self, function: BatchedFunction, *arguments: NDArray[Any]) -> NDArray[Any]:
        program = Program(
            [*function.particle_inputs, *function.data_inputs], [], function.outputs, self._rule
        )
        if program.draws:
            raise NotImplementedError
        return program.run(arguments, seed=0)[0]

    def _elementwise(self, template: str, count: int) -> Any:
        return np.frompyfunc(lambda *operands: self.emit(template, *operands), count, 1)

    def _rule(self, node: Any) -> Rule:
        op, dtype = node.op, np.dtype(node.outputs[0].type.dtype)
        if isinstance(op, CheckAndRaise):
            guard = self._elementwise("{} if {} else math.nan", 2)
            return lambda x, *conditions: reduce(guard, conditions, x)
        if not isinstance(op, Elemwise | CAReduce):
            if rule := numpy_rule(node):
                return rule
        elif isinstance(op.scalar_op, ps.Cast):
            return self._elementwise(
                {"b": "{} != 0", "f": "1.0 * {}"}.get(dtype.kind, "np.trunc(1.0 * {})"), 1
            )
        elif template := _CODE.get(type(op.scalar_op)):
            if isinstance(op, CAReduce):
                axes = tuple(range(node.inputs[0].ndim)) if op.axis is None else op.axis
                pair = self._elementwise(template, 2)
                return lambda x: reduce(
                    lambda y, axis: pair.reduce(y, axis=axis), sorted(axes, reverse=True), x
                )
            if op.scalar_op.nin == -1:  # any number of operands
                return lambda *operands: reduce(self._elementwise(template, 2), operands)
            return self._elementwise(template, len(node.inputs))
        raise NotImplementedError


@cache
def _primitives_version() -> str:
    """Numba's cache does not notice a change to a function in another file, so the source must."""
    sources = (inspect.getsource(module) for module in (counter_rng, vector_math, weights))
    return hashlib.sha256("".join(sources).encode()).hexdigest()[:16]


@cache
def _load(source: str) -> Callable[..., None]:
    name = f"driftbayes_step_{hashlib.sha256(source.encode()).hexdigest()[:24]}"
    path = Path(pytensor.config.base_compiledir, "driftbayes", f"{name}.py")
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with NamedTemporaryFile("w", dir=path.parent, delete=False) as draft:
            draft.write(source)
        Path(draft.name).replace(path)
    spec: Any = importlib.util.spec_from_file_location(name, path)
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module.move

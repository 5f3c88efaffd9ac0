"""Evaluate a graph written for one particle on all particles at once, with nothing compiled.

A value that differs between particles gets one extra axis, *last*. Indexing and reductions then mean what
they meant before, and NumPy's inner loops run along the particles however small the model's own axes are.
"""

from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache, reduce
from typing import Any

import numpy as np
import pytensor.scalar as ps
from pytensor.compile.ops import ViewOp
from pytensor.graph.basic import Constant
from pytensor.graph.traversal import toposort
from pytensor.raise_op import CheckAndRaise
from pytensor.tensor import basic, subtensor
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.elemwise import CAReduce, DimShuffle, Elemwise
from pytensor.tensor.extra_ops import CumOp
from pytensor.tensor.linalg.decomposition.cholesky import Cholesky
from pytensor.tensor.linalg.solvers.triangular import SolveTriangular
from pytensor.tensor.math import Dot
from pytensor.tensor.random.op import RandomVariable
from pytensor.tensor.random.type import RandomType
from pytensor.tensor.shape import Reshape, Shape, Shape_i, SpecifyShape
from pytensor.tensor.utils import import_func_from_string

from ..numerics.arrays import Array
from .concrete import Variable, can_inline, perform

type Rule = Callable[..., Any]


class BatchedFunction:
    """A function of one particle's arrays and of data common to all.

    Parameters
    ----------
    particle_inputs, data_inputs, outputs : sequences of variables
        Arguments for ``particle_inputs``, and all results, have particles on an extra last axis.
    """

    def __init__(
        self,
        particle_inputs: Sequence[Variable],
        data_inputs: Sequence[Variable],
        outputs: Sequence[Variable],
    ) -> None:
        self.particle_inputs, self.data_inputs = list(particle_inputs), list(data_inputs)
        self.outputs = list(outputs)

    def __reduce__(self) -> Any:
        return BatchedFunction, (self.particle_inputs, self.data_inputs, self.outputs)

    @cached_property
    def _program(self) -> "Program":
        return Program(self.particle_inputs, self.data_inputs, self.outputs, numpy_rule)

    @property
    def draws(self) -> bool:
        """Whether the result depends on the seed."""
        return self._program.draws

    def __call__(self, *arguments: Any, seed: int = 0) -> list[Array]:
        """Evaluate. ``seed`` is for any random variables in the graph."""
        with np.errstate(all="ignore"):
            return self._program.run(arguments, seed)


class Program:
    """A graph as a list of calls. ``find_rule(node)`` gives that of a node that varies by particle."""

    def __init__(
        self,
        particle_inputs: Sequence[Variable],
        data_inputs: Sequence[Variable],
        outputs: Sequence[Variable],
        find_rule: Callable[[Any], Rule | None],
    ) -> None:
        self._inputs = [*particle_inputs, *data_inputs]
        self._outputs = _inline_composites(outputs)
        self._batched = set(particle_inputs)
        self._constants: dict[Variable, Any] = {}
        self._generators: set[Variable] = set()
        self._calls: list[tuple[Any, Rule]] = []
        for node in toposort(self._outputs):
            self._add(node, find_rule)
        # Draws that depend on no input can be slow, as an LKJ prior's are, and the guide asks for them often.
        reached = set(self._inputs)
        for node, _ in self._calls:
            if not reached.isdisjoint(node.inputs):
                reached.update(node.outputs)
        self._first = [(node, call) for node, call in self._calls if node.outputs[0] not in reached]
        self._calls = [(node, call) for node, call in self._calls if node.outputs[0] in reached]
        self._start = lru_cache(maxsize=2)(self._start_afresh)
        self._constants |= {output: output.data for output in self._outputs if isinstance(output, Constant)}

    def _add(self, node: Any, find_rule: Callable[[Any], Rule | None]) -> None:
        self._constants |= {parent: parent.data for parent in node.inputs if isinstance(parent, Constant)}
        generators = {parent for parent in node.inputs if isinstance(parent.type, RandomType)}
        self._generators |= generators
        batched = [parent in self._batched for parent in node.inputs]
        if isinstance(node.op, Shape | Shape_i) and batched[0]:
            part = getattr(node.op, "i", slice(None))
            self._calls.append((node, lambda _, x: [np.array(x.shape[:-1], dtype=np.int64)[part, ...]]))
        elif generators or any(batched):
            self._batched.update(output for output in node.outputs if not isinstance(output.type, RandomType))
            self._calls.append((node, _batched_call(node, batched, find_rule)))
        elif all(parent in self._constants for parent in node.inputs):
            with np.errstate(all="ignore"):
                values = _plain_call(node)(1, *(self._constants[parent] for parent in node.inputs))
            self._constants.update(zip(node.outputs, values, strict=True))
        else:  # PyTensor's own Python code is too slow to run at every step
            self._calls.append((node, _plain_call(node, also=(Elemwise, CAReduce, DimShuffle))))

    @property
    def draws(self) -> bool:
        """Whether the graph has random variables."""
        return bool(self._generators)

    def _perform(
        self, calls: list[tuple[Any, Rule]], values: dict[Variable, Any], count: int, seed: Any
    ) -> None:
        if self._generators:
            values |= dict.fromkeys(self._generators, np.random.default_rng(seed))
        for node, call in calls:
            values.update(zip(node.outputs, call(count, *[values[x] for x in node.inputs]), strict=True))

    def _start_afresh(self, count: int, seed: int) -> dict[Variable, Any]:
        values = dict(self._constants)
        self._perform(self._first, values, count, [seed % 2**64, 1])
        return values

    def run(self, arguments: Sequence[Any], seed: int) -> list[Array]:
        count = arguments[0].shape[-1]
        values = self._start(count, seed) if self._first else self._constants
        values = values | dict(zip(self._inputs, map(np.asarray, arguments), strict=True))
        self._perform(self._calls, values, count, seed % 2**64)
        results = [
            values[x] if x in self._batched else np.asarray(values[x])[..., None] for x in self._outputs
        ]
        return [_spread(result, count) for result in results]


def _inline_composites(outputs: Sequence[Variable]) -> list[Variable]:
    done: dict[Variable, Variable] = {}
    for node in toposort(outputs):
        inputs = [done.get(parent, parent) for parent in node.inputs]
        if can_inline(node.op):
            done.update(zip(node.outputs, _inline_composites(node.op.fgraph.bind(inputs)), strict=True))
        elif any(new is not old for new, old in zip(inputs, node.inputs, strict=True)):
            done.update(
                zip(node.outputs, node.clone_with_new_inputs(inputs, strict=False).outputs, strict=True)
            )
    return [done.get(output, output) for output in outputs]


def _spread(x: Array, count: int) -> Array:
    return x if x.shape[-1] == count else np.broadcast_to(x, (*x.shape[:-1], count))


def _plain_call(node: Any, also: tuple[type, ...] = ()) -> Rule:
    """Return the call for a node that is the same in every particle. ``also`` adds to those run by NumPy."""
    if isinstance(node.op, (CheckAndRaise, Blockwise, *also)) and (rule := numpy_rule(node)):
        return lambda _, *inputs: [rule(*(np.asarray(x)[..., None] for x in inputs))[..., 0]]
    return lambda _, *inputs: perform(node, list(inputs))


def _batched_call(node: Any, batched: list[bool], find_rule: Callable[[Any], Rule | None]) -> Rule:
    if isinstance(node.op, RandomVariable):
        return lambda count, *inputs: _draw(node, batched, count, *inputs)
    # Indices and shapes stay as they are. Every other input gets a particle axis, of length 1 if need be.
    operands = _OPERANDS.get(type(node.op), len(batched))
    rule = find_rule(node)
    if rule is None or any(batched[operands:]):
        return lambda count, *inputs: _one_by_one(node, batched, count, inputs)
    pad = [not differs for differs in batched[:operands]] + [False] * (len(batched) - operands)
    if not any(pad):
        return lambda _, *inputs: [rule(*inputs)]
    return lambda _, *inputs: [
        rule(*[np.asarray(x)[..., None] if p else x for x, p in zip(inputs, pad, strict=True)])
    ]


_OPERANDS = {
    **dict.fromkeys(
        [subtensor.Subtensor, subtensor.AdvancedSubtensor, basic.Alloc, Reshape, SpecifyShape], 1
    ),
    **dict.fromkeys([subtensor.IncSubtensor, subtensor.AdvancedIncSubtensor], 2),
}


def _one_by_one(node: Any, batched: list[bool], count: int, inputs: Sequence[Any]) -> list[Any]:
    """The slow way, which serves for any operation."""
    if isinstance(node.op, subtensor.AdvancedSubtensor) and _only_arrays(node):
        # A table looked up by a discrete state: the particle axis is one more index.
        x, *indices = (
            x if differs else np.asarray(x)[..., None] for x, differs in zip(inputs, batched, strict=True)
        )
        picked = np.moveaxis(x, -1, len(indices))[(*indices, np.arange(x.shape[-1]))]
        return [np.moveaxis(picked, max(index.ndim for index in indices) - 1, -1)]
    results = []
    for particle in range(count):
        own = [
            _spread(x, count)[..., particle]
            if differs
            else x.spawn(1)[0]
            if isinstance(x, np.random.Generator)
            else x
            for x, differs in zip(inputs, batched, strict=True)
        ]
        results.append(perform(node, own))
    return [
        column[0] if isinstance(output.type, RandomType) else np.stack(column, axis=-1)
        for output, column in zip(node.outputs, zip(*results, strict=True), strict=True)
    ]


def _only_arrays(node: Any) -> bool:
    slices = any(isinstance(entry, slice) for entry in node.op.idx_list)
    return not slices and all(index.dtype != "bool" for index in node.inputs[1:])


def _draw(node: Any, batched: list[bool], count: int, rng: Any, size: Any, *parameters: Any) -> list[Any]:
    op = node.op
    first = [
        np.moveaxis(x, -1, 0) if differs else x[None]
        for x, differs in zip(parameters, batched[2:], strict=True)
    ]
    if size is None:
        shapes = [x.shape[1 : x.ndim - core] for x, core in zip(first, op.ndims_params, strict=True)]
        size = np.broadcast_shapes(*shapes)

    def sample(among: slice) -> Array:
        # NumPy refuses the whole call if one particle has an invalid parameter. Halving finds which.
        length = among.stop - among.start
        try:
            return op.rng_fn(rng, *(x[among] if len(x) > 1 else x for x in first), (length, *size))
        except (ValueError, np.linalg.LinAlgError):
            if length == 1 or not any(batched):
                support = node.outputs[1].type.shape[len(size) :]
                if None in support or not any(batched):
                    raise
                return np.full((1, *size, *support), np.nan)
            middle = among.start + length // 2
            return np.concatenate([sample(slice(among.start, middle)), sample(slice(middle, among.stop))])

    return [rng, np.moveaxis(np.asarray(sample(slice(0, count))), 0, -1)]


def structural_rule(node: Any) -> Rule | None:
    """Return the rule for an operation that only moves entries about."""
    op = node.op
    match op:
        case DimShuffle():
            order = (*op.shuffle, *op.drop, node.inputs[0].ndim)
            index = (*(None if a == "x" else slice(None) for a in op.new_order), *(0 for _ in op.drop))
            return lambda x: x.transpose(order)[index]
        case SpecifyShape() | ViewOp() | basic.ScalarFromTensor() | basic.TensorFromScalar():
            return lambda x, *_: x
        case subtensor.Subtensor() | subtensor.AdvancedSubtensor():
            return lambda x, *indices: x[subtensor.unflatten_index_variables(indices, op.idx_list)]
        case subtensor.IncSubtensor() | subtensor.AdvancedIncSubtensor() if op.set_instead_of_inc:
            return lambda *inputs: _assign(op, np.ndarray.__setitem__, *inputs)
        case basic.Alloc():
            return lambda x, *shape: np.broadcast_to(x, (*shape, x.shape[-1]))
        case Reshape():
            return lambda x, shape: x.reshape(*shape, x.shape[-1])
        case basic.Join() | basic.MakeVector():
            join = np.concatenate if isinstance(op, basic.Join) else np.stack
            axis = getattr(op, "axis", 0)
            return lambda *xs: join([_spread(x, max(y.shape[-1] for y in xs)) for x in xs], axis=axis)
        case basic.ExtractDiag():
            return lambda x: x.diagonal(op.offset, op.axis1, op.axis2).swapaxes(-1, -2)
    return None


def _assign(op: Any, write: Rule, x: Array, y: Array, *indices: Any) -> Array:
    result = _spread(x, max(x.shape[-1], y.shape[-1])).astype(np.result_type(x, y))
    write(result, subtensor.unflatten_index_variables(indices, op.idx_list), y)
    return result


_SCALAR_FUNCTIONS: dict[type, Rule] = {
    ps.Switch: np.where,
    ps.Second: lambda x, y: np.broadcast_to(y, np.broadcast_shapes(x.shape, y.shape)),
    ps.Identity: lambda x: x,
    ps.Clip: np.clip,
    ps.Reciprocal: lambda x: 1 / x,
    ps.Softplus: lambda x: np.logaddexp(0, x),
    ps.Log1mexp: lambda x: np.where(x < -np.log(2), np.log1p(-np.exp(x)), np.log(-np.expm1(x))),
}


def numpy_rule(node: Any) -> Rule | None:
    """Return NumPy code for a node, or None to go particle by particle."""
    op = node.op
    core = op.core_op if isinstance(op, Blockwise) else op
    match core:
        case Elemwise() if core is op and len(node.outputs) == 1:
            return _elementwise(node)
        case CAReduce() if core is op:
            axis = tuple(range(node.inputs[0].ndim)) if op.axis is None else op.axis
            ufunc = import_func_from_string(op.scalar_op.nfunc_spec[0]) if op.scalar_op.nfunc_spec else None
            return ufunc and (lambda x: ufunc.reduce(x.astype(node.outputs[0].dtype, copy=False), axis=axis))
        case CheckAndRaise() if core is op:
            invalid = -np.inf if getattr(op, "can_be_replaced_by_ninf", False) else np.nan
            if node.outputs[0].dtype.startswith("float"):
                return lambda x, *conditions: np.where(reduce(np.logical_and, conditions), x, invalid)
            return lambda x, *_: x
        case CumOp() if core is op:
            return lambda x: (np.cumsum if op.mode == "add" else np.cumprod)(x, axis=op.axis or 0)
        case subtensor.IncSubtensor() | subtensor.AdvancedIncSubtensor() if (
            core is op and not op.set_instead_of_inc
        ):
            return lambda *inputs: _assign(op, np.add.at, *inputs)
        case Dot():
            return _matrix_product
        case Cholesky():
            return _cholesky if core.lower else lambda x: _cholesky(x).swapaxes(-2, -3)
        case SolveTriangular():
            return lambda a, b: _solve_triangular(core, a, b)
    return structural_rule(node)


def _elementwise(node: Any) -> Rule:
    scalar_op, dtype = node.op.scalar_op, np.dtype(node.outputs[0].dtype)
    if isinstance(scalar_op, ps.Cast):
        return lambda x: x.astype(dtype)
    spec = getattr(scalar_op, "nfunc_spec", None)
    function = _SCALAR_FUNCTIONS.get(type(scalar_op)) or (spec and import_func_from_string(spec[0]))
    function = function or np.vectorize(scalar_op.impl, otypes=[dtype])
    if isinstance(scalar_op, ps.Add | ps.Mul):  # smallest first, so that few passes are over large arrays
        return lambda *xs: reduce(function, sorted((x.astype(dtype, copy=False) for x in xs), key=np.size))
    if isinstance(scalar_op, ps.Switch):
        return _switch
    if dtype.kind == "f" and any(parent.dtype != "float64" for parent in node.inputs):
        return lambda *xs: function(*(x.astype(float, copy=False) for x in xs))
    if spec and len(node.inputs) > spec[1]:
        return lambda *xs: reduce(function, xs)
    return function


def _switch(condition: Array, x: Array, y: Array) -> Array:
    if (
        condition.shape[-1] == 1 and (all_true := condition.all()) == condition.any()
    ):  # as when nothing is missing
        chosen = (x if all_true else y).astype(np.result_type(x, y), copy=False)
        return np.broadcast_to(chosen, np.broadcast_shapes(condition.shape, x.shape, y.shape))
    return np.where(condition, x, y)


def _matrix_product(a: Array, b: Array) -> Array:
    if a.shape[-1] == 1:  # one matrix for all particles is a single large product
        product = a[..., 0] @ b.reshape(*b.shape[:-2], -1)
        return product.reshape(*product.shape[:-1], *b.shape[-2:])
    if b.shape[-1] == 1:
        return _matrix_product(b.swapaxes(-2, -3), a.swapaxes(-2, -3)).swapaxes(-2, -3)
    return np.einsum("...ijp,...jkp->...ikp", a, b)


def _cholesky(a: Array) -> Array:
    """Column by column, so that a matrix that is not positive definite gives NaN in its own particle only."""
    root = np.zeros(a.shape, dtype=np.result_type(a, float))
    for j in range(a.shape[-2]):
        column = a[..., j:, j, :] - (root[..., j:, :j, :] * root[..., j : j + 1, :j, :]).sum(axis=-2)
        root[..., j:, j, :] = column / np.sqrt(column[..., :1, :])
    return root


def _solve_triangular(op: Any, a: Array, b: Array) -> Array:
    b = b[..., None, :] if op.b_ndim == 1 else b
    size = a.shape[-2]
    solution = np.zeros(np.broadcast_shapes(a[..., :1, :].shape, b.shape), dtype=np.result_type(a, b, float))
    for i in range(size) if op.lower else reversed(range(size)):
        solved = slice(0, i) if op.lower else slice(i + 1, size)
        rest = b[..., i, :, :] - (a[..., i, solved, None, :] * solution[..., solved, :, :]).sum(axis=-3)
        solution[..., i, :, :] = rest if op.unit_diagonal else rest / a[..., i, i, None, :]
    return solution[..., 0, :] if op.b_ndim == 1 else solution

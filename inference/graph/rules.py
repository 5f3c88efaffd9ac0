"""NumPy code for PyTensor's operations, on arrays that have particles on an extra last axis.

Indexing and reductions then mean what they meant before, and NumPy's inner loops run along the particles
however small the model's own axes are. The rules that only add, multiply and move entries also serve the
compiler, which runs them on arrays of symbols.
"""

from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np
import pytensor.scalar as ps
from pytensor.compile.ops import ViewOp
from pytensor.raise_op import CheckAndRaise
from pytensor.tensor import basic, subtensor
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.elemwise import CAReduce, DimShuffle, Elemwise
from pytensor.tensor.extra_ops import CumOp
from pytensor.tensor.linalg.constructors import BlockDiagonal
from pytensor.tensor.linalg.decomposition.cholesky import Cholesky
from pytensor.tensor.linalg.solvers.general import Solve
from pytensor.tensor.linalg.solvers.psd import CholeskySolve
from pytensor.tensor.linalg.solvers.triangular import SolveTriangular
from pytensor.tensor.math import Dot, Sum
from pytensor.tensor.shape import Reshape, SpecifyShape
from pytensor.tensor.utils import import_func_from_string
from scipy import special

from ..numerics.arrays import Array

type Rule = Callable[..., Any]

_SMALLEST_SHARE = 1e-300


def spread(x: Array, count: int) -> Array:
    """Return ``x`` with ``count`` particles, where it may have had one for all."""
    return x if x.shape[-1] == count else np.broadcast_to(x, (*x.shape[:-1], count))


def _structural_rule(node: Any) -> Rule | None:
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
            return lambda *xs: join([spread(x, max(y.shape[-1] for y in xs)) for x in xs], axis=axis)
        case basic.ExtractDiag():
            return lambda x: x.diagonal(op.offset, op.axis1, op.axis2).swapaxes(-1, -2)
    return None


def _assign(op: Any, write: Rule, x: Array, y: Array, *indices: Any) -> Array:
    result = spread(x, max(x.shape[-1], y.shape[-1])).astype(np.result_type(x, y))
    write(result, subtensor.unflatten_index_variables(indices, op.idx_list), y)
    return result


def _clip(x: Array, low: Array, high: Array) -> Array:
    """NumPy's differs from PyTensor's where the bounds cross."""
    return (
        np.clip(x, low, high) if np.all(low <= high) else np.where(x < low, low, np.where(x > high, high, x))
    )


_SCALAR_FUNCTIONS: dict[type, Rule] = {
    ps.Switch: np.where,
    ps.Second: lambda x, y: np.broadcast_to(y, np.broadcast_shapes(x.shape, y.shape)),
    ps.Identity: lambda x: x,
    ps.Clip: _clip,
    ps.Reciprocal: lambda x: 1 / x,
    ps.Softplus: lambda x: np.logaddexp(0, x),
    ps.Log1mexp: lambda x: np.where(x < -np.log(2), np.log1p(-np.exp(x)), np.log(-np.expm1(x))),
}


def plain_rule(node: Any) -> Rule | None:
    """Return ``(count, *inputs) -> outputs`` for the commonest nodes, where they have no particle axis."""
    op, is_float = (
        node.op,
        all(getattr(x.type, "dtype", "") == "float64" for x in (*node.inputs, *node.outputs)),
    )
    if isinstance(op, DimShuffle) and not op.drop:
        expanded = tuple(None if axis == "x" else slice(None) for axis in op.new_order)
        return lambda _, x: [np.asarray(x).transpose(op.shuffle)[expanded]]
    if isinstance(op, Sum) and is_float:
        return lambda _, x: [np.add.reduce(x, axis=op.axis)]
    if isinstance(op, Elemwise) and is_float:
        function: Any = getattr(np, (getattr(op.scalar_op, "nfunc_spec", None) or [""])[0], None)
        if function in (np.add, np.multiply) and len(node.inputs) > 2:
            order = np.argsort([-sum(x.broadcastable) for x in node.inputs], kind="stable").tolist()
            return lambda _, *xs: [reduce(function, [xs[place] for place in order])]  # the smallest first
        if getattr(function, "nin", None) == len(node.inputs):
            return lambda _, *xs: [function(*xs)]
    return None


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
            return ufunc and (lambda x: ufunc.reduce(x.astype(_working_dtype(node), copy=False), axis=axis))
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
            add = _add_once if getattr(op, "ignore_duplicates", False) else np.add.at
            return lambda *inputs: _assign(op, add, *inputs)
        case Dot():
            return _matrix_product
        case Cholesky():
            return _cholesky if core.lower else lambda x: _cholesky(x.swapaxes(-2, -3)).swapaxes(-2, -3)
        case SolveTriangular():
            return lambda a, b: _solve_triangular(a, b, core.lower, core.b_ndim, core.unit_diagonal)
        case BlockDiagonal():
            return _block_diagonal
        case CholeskySolve():
            return lambda root, b: _solve_by_root(
                root if core.lower else root.swapaxes(-2, -3), b, core.b_ndim
            )
        case Solve() if core.assume_a == "pos":
            return lambda a, b: _solve_by_root(_cholesky(a), b, core.b_ndim)
    return _structural_rule(node)


def _working_dtype(node: Any) -> np.dtype[Any]:
    """Floats of any precision are computed in double, as they are by the compiler."""
    dtype = np.dtype(node.outputs[0].dtype)
    return np.dtype(float) if dtype.kind == "f" else dtype


def _elementwise(node: Any) -> Rule:
    scalar_op, dtype = node.op.scalar_op, _working_dtype(node)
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


def _solve_triangular(a: Array, b: Array, lower: bool, b_ndim: int, unit_diagonal: bool = False) -> Array:
    b = b[..., None, :] if b_ndim == 1 else b
    size = a.shape[-2]
    solution = np.zeros(np.broadcast_shapes(a[..., :1, :].shape, b.shape), dtype=np.result_type(a, b, float))
    for i in range(size) if lower else reversed(range(size)):
        solved = slice(0, i) if lower else slice(i + 1, size)
        rest = b[..., i, :, :] - (a[..., i, solved, None, :] * solution[..., solved, :, :]).sum(axis=-3)
        solution[..., i, :, :] = rest if unit_diagonal else rest / a[..., i, i, None, :]
    return solution[..., 0, :] if b_ndim == 1 else solution


def _block_diagonal(*blocks: Array) -> Array:
    rows, columns = (np.cumsum([0, *(block.shape[axis] for block in blocks)]) for axis in (-3, -2))
    *batch, count = np.broadcast_shapes(*((*block.shape[:-3], block.shape[-1]) for block in blocks))
    result = np.zeros((*batch, rows[-1], columns[-1], count), np.result_type(*blocks))
    for place, block in enumerate(blocks):
        result[..., rows[place] : rows[place + 1], columns[place] : columns[place + 1], :] = block
    return result


def _solve_by_root(root: Array, b: Array, b_ndim: int) -> Array:
    return _solve_triangular(root.swapaxes(-2, -3), _solve_triangular(root, b, True, b_ndim), False, b_ndim)


def _add_once(target: Array, indices: Any, values: Array) -> None:
    target[indices] += values


def gather(x: Array, indices: tuple[Any, ...]) -> Array:
    """Return ``x[indices]`` where the index arrays, too, have a last axis of particles."""
    indices += (slice(None),) * (x.ndim - 1 - len(indices))
    arrays = [axis for axis, index in enumerate(indices) if not isinstance(index, slice)]
    sliced = x[tuple(index if isinstance(index, slice) else slice(None) for index in indices)]
    front = np.moveaxis(sliced, [*arrays, -1], range(len(arrays) + 1))
    # A draw with an invalid parameter is NaN, and its particle is dead whatever it picks.
    chosen = [np.nan_to_num(indices[axis]).astype(np.int64, copy=False) for axis in arrays]
    depth = max(index.ndim for index in chosen) - 1
    picked = np.moveaxis(front[(*chosen, np.arange(x.shape[-1]))], depth, -1)
    place = arrays[0] if arrays[-1] - arrays[0] < len(arrays) else 0  # NumPy's rule
    return np.moveaxis(picked, range(depth), range(place, place + depth))


def _dirichlet(rng: Any, shapes: Array, size: tuple[int, ...]) -> Array:
    """Normalise gamma variates by their logs. NumPy's rounds small shares to 0, which has no density."""
    shapes = np.broadcast_to(np.where(shapes > 0, shapes, np.nan), (*size, shapes.shape[-1]))
    logs = np.log(rng.standard_gamma(shapes + 1)) - rng.standard_exponential(shapes.shape) / shapes
    return np.maximum(special.softmax(logs, axis=-1), _SMALLEST_SHARE)


def draw(node: Any, batched: list[bool], count: int, rng: Any, size: Any, *parameters: Any) -> list[Any]:
    """Draw from a random variable for each of ``count`` particles."""
    op = node.op
    first = [
        np.moveaxis(x, -1, 0) if differs else x[None]
        for x, differs in zip(parameters, batched[2:], strict=True)
    ]
    first = [
        x if parameter.dtype.startswith("float") else np.nan_to_num(x, nan=-1).astype(np.int64)
        for x, parameter in zip(first, node.inputs[2:], strict=True)
    ]
    if size is None:
        shapes = [x.shape[1 : x.ndim - core] for x, core in zip(first, op.ndims_params, strict=True)]
        size = np.broadcast_shapes(*shapes)

    sampler: Rule = _dirichlet if op.name == "dirichlet" else op.rng_fn

    def sample(among: slice) -> Array:
        # NumPy refuses the whole call if one particle has an invalid parameter. Halving finds which.
        length = among.stop - among.start
        try:
            return sampler(rng, *(x[among] if len(x) > 1 else x for x in first), (length, *size))
        except (ValueError, OverflowError, np.linalg.LinAlgError):
            if length == 1 or not any(batched):
                support = node.outputs[1].type.shape[len(size) :]
                if None in support or not any(batched):
                    raise
                return np.full((1, *size, *support), np.nan)
            middle = among.start + length // 2
            return np.concatenate([sample(slice(among.start, middle)), sample(slice(middle, among.stop))])

    return [rng, np.moveaxis(np.asarray(sample(slice(0, count))), 0, -1)]

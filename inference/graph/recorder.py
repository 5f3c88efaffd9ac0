"""Write a PyTensor graph into a recording, with its data as constants and its loops unrolled.

Whatever cannot be written so raises ``NotImplementedError``.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np
import pytensor.scalar as ps
from numpy.lib.stride_tricks import sliding_window_view
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.basic import Constant
from pytensor.graph.traversal import toposort
from pytensor.raise_op import CheckAndRaise
from pytensor.scan.op import Scan
from pytensor.tensor import basic, subtensor
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.elemwise import CAReduce, Elemwise
from pytensor.tensor.extra_ops import CumOp, Repeat
from pytensor.tensor.linalg.decomposition.cholesky import Cholesky
from pytensor.tensor.linalg.solvers.general import Solve
from pytensor.tensor.linalg.solvers.psd import CholeskySolve
from pytensor.tensor.linalg.solvers.triangular import SolveTriangular
from pytensor.tensor.math import Dot
from pytensor.tensor.random.op import RandomVariable
from pytensor.tensor.shape import Shape, Shape_i
from pytensor.tensor.signal.conv import Convolve1d

from .interpreter import inline_composites, plain_call
from .nodes import Variable, perform
from .recording import Recording, Symbols
from .rules import _structural_rule
from .tracing import scalar_function

_INCREMENTS = subtensor.IncSubtensor | subtensor.AdvancedIncSubtensor


class Recorder:
    """Records the graph of ``outputs``, as often as it is called. Values are arrays or symbols."""

    def __init__(self, tape: Recording, outputs: Sequence[Variable]) -> None:
        self._tape = tape
        self._outputs = inline_composites(outputs)
        self._nodes = list(toposort(self._outputs))
        self._fixed: dict[Variable, Any] = {}  # what no input reaches
        self._calls: dict[Any, Any] = {}
        self._bodies: dict[Any, tuple[list[Variable], Recorder]] = {}

    def __call__(self, given: Mapping[Variable, Any]) -> list[Any]:
        values = dict(given)

        def value_of(variable: Variable) -> Any:
            if variable in values:
                return values[variable]
            if variable not in self._fixed:
                self._fixed[variable] = _leaf(variable)
            return self._fixed[variable]

        with np.errstate(all="ignore"):
            for node in self._nodes:
                if node.outputs[0] in self._fixed:
                    continue
                inputs = [value_of(parent) for parent in node.inputs]
                draws = any(isinstance(x, np.random.Generator) for x in inputs)
                varies = draws or any(parent in values for parent in node.inputs)
                if draws or any(isinstance(x, Symbols) for x in inputs):
                    results = self._record(node, inputs)
                else:
                    results = self._compute(node, inputs)
                (values if varies else self._fixed).update(zip(node.outputs, results, strict=True))
        return [value_of(output) for output in self._outputs]

    def _compute(self, node: Any, inputs: list[Any]) -> list[Any]:
        if isinstance(node.op, basic.AllocEmpty):
            return [np.zeros(tuple(map(int, inputs)), node.outputs[0].dtype)]
        if node not in self._calls:
            self._calls[node] = plain_call(node)
        return self._calls[node](1, *inputs)

    def _record(self, node: Any, inputs: list[Any]) -> list[Any]:
        op, tape = node.op, self._tape
        match op:
            case Elemwise() if len(node.outputs) == 1:
                function = self._function(op.scalar_op, node)
                if isinstance(op.scalar_op, ps.Second):
                    shape = np.broadcast_shapes(*(x.shape for x in inputs))
                    return [Symbols(tape, np.broadcast_to(tape.lift(inputs[1]).numbers, shape))]
                if op.scalar_op.nin == -1 and len(inputs) > 2:  # the least varied first, to record least
                    return [reduce(function, sorted(map(tape.lift, inputs), key=_variety))]
                is_power = isinstance(op.scalar_op, ps.Pow)  # whose exponent may be a known number
                return [function(*(inputs if is_power else map(tape.lift, inputs)))]
            case ps.ScalarOp():
                return [self._function(op, node)(*map(tape.lift, inputs))]
            case CAReduce():
                return [self._reduce(node, inputs[0])]
            case Shape() | Shape_i():
                return [np.array(inputs[0].shape, np.int64)[getattr(op, "i", slice(None)), ...]]
            case CheckAndRaise():
                if not node.outputs[0].dtype.startswith("float"):
                    return inputs[:1]
                invalid = -math.inf if getattr(op, "can_be_replaced_by_ninf", False) else math.nan
                is_valid = reduce(partial(tape.apply, "Both"), inputs[1:])
                return [tape.apply("Switch", is_valid, 0.0, invalid) + inputs[0]]
            case CumOp():
                join = partial(tape.apply, "Add" if op.mode == "add" else "Mul")
                axis = op.axis or 0
                numbers = np.moveaxis(inputs[0].numbers, axis, 0).copy()
                for k in range(1, len(numbers)):
                    numbers[k] = join(Symbols(tape, numbers[k - 1]), Symbols(tape, numbers[k])).numbers
                return [Symbols(tape, np.moveaxis(numbers, 0, axis))]
            case Scan() if not (op.info.as_while or op.info.n_mit_mot):
                return self._unroll(node, inputs)
            case RandomVariable():
                raise NotImplementedError("it has a random draw")
        return self._algebra(node, inputs) or self._rearrange(node, inputs)

    def _function(self, scalar_op: Any, node: Any) -> Callable[..., Symbols]:
        function = scalar_function(self._tape, scalar_op, node.outputs[0].type.dtype)
        if function is None:
            raise NotImplementedError(f"the compiler does not know {scalar_op}")
        return function

    def _reduce(self, node: Any, x: Symbols) -> Symbols:
        op, tape = node.op, self._tape
        axes = tuple(range(len(x.shape))) if op.axis is None else op.axis
        kept = [length for axis, length in enumerate(x.shape) if axis not in axes]
        numbers = np.moveaxis(x.numbers, axes, range(-len(axes), 0))
        numbers = numbers.reshape(*kept, math.prod(x.shape[axis] for axis in axes))
        if isinstance(op.scalar_op, ps.Add):
            return tape.dot(Symbols(tape, numbers))
        if not numbers.shape[-1]:
            return tape.lift(np.full(kept, op.scalar_op.identity))
        join = self._function(op.scalar_op, node)
        while half := numbers.shape[-1] // 2:
            joined = join(Symbols(tape, numbers[..., :half]), Symbols(tape, numbers[..., half : 2 * half]))
            numbers = np.concatenate([joined.numbers, numbers[..., 2 * half :]], axis=-1)
        return Symbols(tape, numbers[..., 0])

    def _algebra(self, node: Any, inputs: list[Any]) -> list[Symbols]:
        """Record an operation on matrices, which may come in batches. Return nothing for any other."""
        op, tape = node.op.core_op if isinstance(node.op, Blockwise) else node.op, self._tape
        if not isinstance(op, Dot | Cholesky | SolveTriangular | CholeskySolve | Solve | Convolve1d):
            return []
        a, b = tape.lift(inputs[0]), tape.lift(inputs[min(1, len(inputs) - 1)])
        match op:
            case Dot():
                return [tape.dot(a[..., :, None, :], _transposed(b)[..., None, :, :])]
            case Cholesky():
                return [_cholesky(a) if op.lower else _transposed(_cholesky(_transposed(a)))]
            case Convolve1d():
                return [_convolution(a, b, is_full=bool(np.all(inputs[2])))]
        columns = b[..., None] if op.b_ndim == 1 else b
        if isinstance(op, SolveTriangular):
            solution = _solve_triangular(a, columns, op.lower, op.unit_diagonal)
        elif isinstance(op, CholeskySolve) or op.assume_a == "pos":
            root = _cholesky(a) if isinstance(op, Solve) else a if op.lower else _transposed(a)
            solution = _solve_triangular(_transposed(root), _solve_triangular(root, columns, True), False)
        else:
            return []
        return [solution[..., 0] if op.b_ndim == 1 else solution]

    def _rearrange(self, node: Any, inputs: list[Any]) -> list[Symbols]:
        """Record an operation that moves entries about, by doing it to the instructions' numbers."""
        op, tape = node.op, self._tape
        joins = isinstance(op, basic.Join | basic.MakeVector)
        count = len(inputs) if joins else 2 if isinstance(op, _INCREMENTS) else 1
        indices = inputs[count:]
        if any(isinstance(index, Symbols) for index in indices):
            raise NotImplementedError("it has an index or a shape that depends on a parameter")
        moved = [tape.lift(x).numbers for x in inputs[:count]]
        if isinstance(op, _INCREMENTS) and not op.set_instead_of_inc:
            return [self._increment(op, moved[0], moved[1], indices)]
        if isinstance(op, basic.Split | Repeat):
            return [Symbols(tape, part) for part in perform(node, [*moved, *indices])]
        if (rule := _structural_rule(node)) is None:
            raise NotImplementedError(f"the compiler does not know {op}")
        return [Symbols(tape, rule(*(x[..., None] for x in moved), *indices)[..., 0])]

    def _increment(self, op: Any, target: Any, added: Any, indices: list[Any]) -> Symbols:
        tape = self._tape
        places = np.arange(target.size).reshape(target.shape)
        places = places[subtensor.unflatten_index_variables(indices, op.idx_list)]
        added, places = np.broadcast_to(added, np.shape(places)).ravel()[::-1], np.ravel(places)[::-1]
        result = target.flatten()
        while places.size:  # each round adds to every place once
            distinct, first = np.unique(places, return_index=True)
            result[distinct] = (Symbols(tape, result[distinct]) + Symbols(tape, added[first])).numbers
            if getattr(op, "ignore_duplicates", False):
                break
            places, added = np.delete(places, first), np.delete(added, first)
        return Symbols(tape, result.reshape(target.shape))

    def _unroll(self, node: Any, inputs: list[Any]) -> list[Any]:
        op, tape = node.op, self._tape
        if node not in self._bodies:
            inner = [x.type() for x in op.inner_inputs]
            self._bodies[node] = inner, Recorder(tape, op.fgraph.bind(inner))
        inner, body = self._bodies[node]
        taps = [*op.info.mit_sot_in_slices, *op.info.sit_sot_in_slices]
        buffers = [
            [x[k] for k in range(x.shape[0])] for x in (*op.outer_mitsot(inputs), *op.outer_sitsot(inputs))
        ]
        carried = op.outer_untraced_sit_sot(inputs)
        others: list[list[Any]] = [[] for _ in range(op.info.n_nit_sot)]
        for now in range(int(inputs[0])):
            given = [sequence[now] for sequence in op.outer_seqs(inputs)]
            for buffer, lags in zip(buffers, taps, strict=True):
                given += [buffer[now - min(lags) + lag] for lag in lags]
            results = body(dict(zip(inner, [*given, *carried, *op.outer_non_seqs(inputs)], strict=True)))
            for buffer, lags, result in zip(buffers, taps, results, strict=False):
                buffer[now - min(lags)] = result
            for column, result in zip(others, results[len(taps) :], strict=False):
                column.append(result)
            carried = results[len(taps) + len(others) :]
        return [*map(self._stack, (*buffers, *others)), *carried]

    def _stack(self, parts: list[Any]) -> Any:
        if not any(isinstance(part, Symbols) for part in parts):
            return np.stack(parts)
        return Symbols(self._tape, np.stack([self._tape.lift(part).numbers for part in parts]))


def _variety(x: Symbols) -> int:
    return len(np.unique(x.numbers))


def _leaf(variable: Variable) -> Any:
    if isinstance(variable, Constant):
        return variable.data
    if isinstance(variable, SharedVariable):
        return variable.get_value(borrow=True)
    return np.random.default_rng(0)  # a generator's input, which only marks what is drawn


def _transposed(x: Symbols) -> Symbols:
    return Symbols(x.tape, x.numbers.swapaxes(-1, -2))


def _cholesky(a: Symbols) -> Symbols:
    """Column by column: ``L[i, j] = (A[i, j] - L[i, :j] · L[j, :j]) / L[j, j]``."""
    root = a.tape.lift(np.zeros(a.shape))
    for j in range(a.shape[-1]):
        column = a[..., j:, j] - a.tape.dot(root[..., j:, :j], root[..., j : j + 1, :j])
        root.numbers[..., j:, j] = (column / column[..., :1].sqrt()).numbers
    return root


def _solve_triangular(a: Symbols, b: Symbols, is_lower: bool, has_unit_diagonal: bool = False) -> Symbols:
    """Row by row: ``X[i] = (B[i] - A[i, solved] X[solved]) / A[i, i]``."""
    size = a.shape[-1]
    solution = a.tape.lift(np.zeros(np.broadcast_shapes(a[..., :1].shape, b.shape)))
    for i in range(size) if is_lower else reversed(range(size)):
        solved = slice(0, i) if is_lower else slice(i + 1, size)
        row = b[..., i, :] - a.tape.dot(a[..., i, None, solved], _transposed(solution[..., solved, :]))
        solution.numbers[..., i, :] = (row if has_unit_diagonal else row / a[..., i, i, None]).numbers
    return solution


def _convolution(a: Symbols, b: Symbols, is_full: bool) -> Symbols:
    short, long = sorted([a, b], key=lambda x: x.shape[-1])
    padding = [(0, 0)] * (len(long.shape) - 1) + [(short.shape[-1] - 1,) * 2 if is_full else (0, 0)]
    padded = np.pad(long.numbers, padding, constant_values=a.tape.lift(0.0).numbers)
    windows = sliding_window_view(padded, short.shape[-1], axis=-1)
    return a.tape.dot(Symbols(a.tape, windows), short[..., None, ::-1])

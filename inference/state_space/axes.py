"""How operations pass an axis from their inputs to their output, and so which axes run along time."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import pytensor.tensor as pt
from numpy.typing import NDArray
from pytensor.compile.builders import OpFromGraph
from pytensor.compile.ops import ViewOp
from pytensor.graph.basic import Constant
from pytensor.graph.traversal import ancestors
from pytensor.raise_op import CheckAndRaise
from pytensor.scalar import Cast
from pytensor.scan.op import Scan
from pytensor.tensor.basic import Alloc, ExtractDiag, Join
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.elemwise import CAReduce, DimShuffle, Elemwise
from pytensor.tensor.extra_ops import CumOp
from pytensor.tensor.math import Argmax, Dot
from pytensor.tensor.random.op import RandomVariable
from pytensor.tensor.shape import Reshape, SpecifyShape
from pytensor.tensor.special import LogSoftmax, LogSumExp, Softmax
from pytensor.tensor.subtensor import (
    AdvancedIncSubtensor,
    AdvancedSubtensor,
    IncSubtensor,
    Subtensor,
    unflatten_index_variables,
)

from ..graph.concrete import Concrete
from ..graph.nodes import Variable, is_tensor
from .expansions import expand

TIME = "time"
"""The clock of an axis with one entry for each step. An axis of rows has its time index as its clock."""


@dataclass(frozen=True)
class Indexing:
    """``x[indices]`` taken apart, with one index for each axis of ``x``.

    Each entry of ``result_axes`` is the axis of ``x`` that an axis of the result slices, or, counting back
    from -1, the axis of the index arrays that it runs along. A mask becomes the positions that it picks.
    """

    indices: tuple[Any, ...]
    result_axes: tuple[int, ...]

    @classmethod
    def of(cls, node: Any, concrete: Concrete) -> "Indexing":
        skip, indices = (
            2 if isinstance(node.op, IncSubtensor | AdvancedIncSubtensor) else 1,
            tuple[Any, ...](),
        )
        for index in unflatten_index_variables(node.inputs[skip:], node.op.idx_list):
            is_mask = getattr(index, "dtype", None) == "bool" and not concrete.is_random(index)
            indices += tuple(map(pt.constant, concrete.value(index).nonzero())) if is_mask else (index,)
        indices += (slice(None),) * (node.inputs[0].ndim - len(indices))
        sliced = [axis for axis, index in enumerate(indices) if isinstance(index, slice)]
        picked = [axis for axis in range(len(indices)) if axis not in sliced]
        depth = max((indices[axis].ndim for axis in picked), default=0)
        # NumPy puts the index arrays' axes in their place if they are neighbours, and first otherwise.
        place = picked[0] if picked and picked[-1] - picked[0] < len(picked) else 0
        return cls(indices, (*sliced[:place], *range(-depth, 0), *sliced[place:]))

    def varying(self, back: int) -> list[int]:
        """Return the axes of ``x`` whose index array varies along its axis ``back``."""
        return [
            axis
            for axis, index in enumerate(self.indices)
            if not isinstance(index, slice) and index.ndim >= -back and not index.type.broadcastable[back]
        ]


def bare(variable: Variable) -> Variable:
    """Return ``variable`` without casts and added axes."""
    while (node := variable.owner) is not None and (
        isinstance(node.op, DimShuffle | SpecifyShape | ViewOp)
        or isinstance(getattr(node.op, "scalar_op", None), Cast)
    ):
        variable = node.inputs[0]
    return variable


def viewed(variable: Variable) -> Variable:
    """Look through transposes and the like, to the random variable that has the same entries."""
    shapes = Concrete()
    while variable.owner and isinstance(variable.owner.op, DimShuffle | Subtensor | SpecifyShape | ViewOp):
        inner = variable.owner.inputs[0]
        if math.prod(shapes.shape(variable)) != math.prod(shapes.shape(inner)) or not shapes.is_random(inner):
            break
        variable = inner
    return variable


class Axes:
    """The axes of one model's graph, which has ``steps`` steps along ``time_dim``, declared or not."""

    def __init__(self, model: Any, time_dim: str, steps: int, concrete: Concrete) -> None:
        self.concrete, self.time_dim, self.steps = concrete, time_dim, steps
        self.fixed_indexes = False  # see StateSpace.from_model
        self._named_time = time_dim in model.dim_lengths
        self._indexes: dict[bytes, Variable] = {}
        self._indexings: dict[Any, Indexing] = {}
        self._expansions: dict[tuple[Variable, int], Variable | None] = {}
        self._recursions: dict[tuple[Variable, int], bool] = {}
        self.dims = {
            variable: tuple(model.named_vars_to_dims.get(name) or (None,) * variable.ndim)
            for name, variable in model.named_vars.items()
        }
        self._declared = {*model.free_RVs, *model.data_vars}
        self._clocks: dict[tuple[Variable, int], Any] = {}

    def indexing(self, node: Any) -> Indexing:
        """Take a look-up or an assignment apart, into the same variables each time."""
        if node not in self._indexings:
            self._indexings[node] = Indexing.of(node, self.concrete)
        return self._indexings[node]

    def sources(self, variable: Variable, axis: int) -> dict[int, int]:
        """Return ``{input position: its axis}`` for the inputs that vary along ``axis`` of the output.

        Raises NotImplementedError if an entry of the output depends on other positions along that axis.
        """
        inputs = variable.owner.inputs
        return {
            position: source
            for position, source in self._aligned(variable, axis).items()
            if source >= 0 and not inputs[position].type.broadcastable[source]
        }

    def _aligned(self, variable: Variable, axis: int) -> dict[int, int]:
        node, op, shape = variable.owner, variable.owner.op, self.concrete.shape
        match op:
            case Elemwise():
                return dict.fromkeys(range(len(node.inputs)), axis)
            case DimShuffle():
                return {} if op.new_order[axis] == "x" else {0: op.new_order[axis]}
            case CAReduce() | Argmax() | LogSumExp():
                return {0: [kept for kept in range(node.inputs[0].ndim) if kept not in op.axis][axis]}
            case Softmax() | LogSoftmax() | CumOp() | Join():
                if axis in np.atleast_1d(op.axis) % variable.ndim:
                    raise NotImplementedError(f"{op} mixes different times")
                return dict.fromkeys(range(len(node.inputs)), axis)
            case SpecifyShape() | CheckAndRaise() | ViewOp():
                return {0: axis}
            case Alloc():
                return {0: axis - variable.ndim + node.inputs[0].ndim}
            case Dot():
                return {axis: axis}
            case ExtractDiag() if axis < variable.ndim - 1:
                return {0: [a for a in range(variable.ndim + 1) if a not in (op.axis1, op.axis2)][axis]}
            case Subtensor():
                return {0: self.indexing(node).result_axes[axis]}
            case RandomVariable():
                if axis >= variable.ndim - op.ndim_supp:
                    raise NotImplementedError("its distribution ties all times together")
                return dict.fromkeys(range(2, len(node.inputs)), axis)
            case Blockwise():
                batch = op.batch_ndim(node)
                if axis < batch:
                    return dict.fromkeys(range(len(node.inputs)), axis)
                name = op.outputs_sig[variable.index][axis - batch]
                if any(core.count(name) > 1 for core in op.inputs_sig):
                    raise NotImplementedError(f"{op.core_op} mixes different times")
                return {i: batch + core.index(name) for i, core in enumerate(op.inputs_sig) if name in core}
            case Reshape():
                if (source := self.kept_axis(variable, axis)) is None:
                    raise NotImplementedError("a reshape mixes time with another axis")
                return {0: source}
        # For any other operation go by lengths. If that is wrong, the check of the joint density says so.
        length = shape(variable)[axis]
        return {
            position: shape(parent).index(length)
            for position, parent in enumerate(node.inputs)
            if is_tensor(parent) and length in shape(parent)
        }

    def kept_axis(self, reshaped: Variable, axis: int) -> int | None:
        """Return the axis of its input that a reshape leaves as it is, to be ``axis``."""
        new = self.concrete.shape(reshaped)
        old = self.concrete.shape(reshaped.owner.inputs[0])
        for source, length in enumerate(old):
            if length == new[axis] and math.prod(old[:source]) == math.prod(new[:axis]):
                return source
        return None

    def expanded(self, variable: Variable, axis: int) -> Variable | None:
        """Return an operation that mixes times along ``axis`` in slices and look-ups, the same each time."""
        if (variable, axis) not in self._expansions:
            self._expansions[variable, axis] = expand(variable, axis, self)
        return self._expansions[variable, axis]

    def is_timeless(self, variable: Variable) -> bool:
        """Whether nothing that the model names on the way to ``variable`` has a clock."""
        named = [v for v in ancestors([variable]) if v in self.dims]
        return not any(self.clock(v, axis) is not None for v in named for axis in range(v.ndim))

    def series_axis(self, variable: Variable, *, paths_only: bool = False) -> int | None:
        """Return the time axis of something made from a declared series, and not of one just as long."""
        declared = [v for v in ancestors([variable]) if v in self._declared]
        if not any(self.is_series(v) for v in declared if v.owner or not paths_only):
            return None
        return next((axis for axis, clock in self.clocks(variable) if clock is TIME), None)

    def reads_path(self, variable: Variable) -> bool:
        """Whether something is made from a free variable that was declared along time."""
        return any(v.owner and v in self._declared and self.is_series(v) for v in ancestors([variable]))

    def lags(self, index: Any) -> NDArray[np.int64] | None:
        """Return how far back each step reads, if ``index`` is a fixed step for each and none is later."""
        if not isinstance(index, Constant) or index.data.shape != (self.steps,):
            return None
        lags = np.arange(self.steps) - index.data
        return lags if min(lags.min(), index.data.min()) >= 0 else None

    def row_data(self, index: Variable) -> list[Variable]:
        """Return the ``pm.Data`` with an entry for each row that an index is computed from."""
        rows = (math.prod(self.concrete.shape(index)),)
        declared = [v for v in ancestors([index]) if v in self._declared and v.owner is None]
        return [data for data in declared if self.concrete.shape(data) == rows]

    def arrival(self, index: Variable) -> Variable:
        """Return the clock of rows that read a path at ``index``: for ``reported - late``, ``reported``."""
        sources = [] if self.fixed_indexes or self.concrete.is_random(index) else self.row_data(index)
        for data in sorted(sources, key=self._lateness, reverse=True) if len(sources) > 1 else ():
            steps = self.concrete.value(data)
            read = self.concrete.value(index).ravel()
            moves_along = np.array_equal(Concrete({data: steps + 1}).value(index).ravel(), read + 1)
            if moves_along and (read <= steps).all() and steps.max() < self.steps:
                return data
        return self.index(index)

    def counts_positions(self, index: Variable, length: int) -> bool:
        """Whether ``index`` is just ``arange(length)``, as in ``p[arange(n), label]``."""
        return (
            bare(index) not in self._declared
            and not self.concrete.is_random(index)
            and np.array_equal(self.concrete.value(index).ravel(), np.arange(length))
        )

    def index(self, variable: Variable) -> Variable:
        """Return the ``pm.Data`` behind an index, or else its values, where equal ones count as one."""
        data = bare(variable)
        if data in self._declared or self.concrete.is_random(data):
            return data
        values = self.concrete.value(data).astype(np.int64)
        if (key := values.tobytes()) not in self._indexes:
            self._indexes[key] = pt.constant(values) if data.owner else data
        return self._indexes[key]

    def positions(self, index: Any, length: int) -> NDArray[np.int64]:
        """Return the positions that a slice or a vector picks on an axis of this length."""
        if not isinstance(index, slice):
            return self.concrete.value(index).ravel() % length
        bounds = index.start, index.stop, index.step
        return np.arange(length)[slice(*(b if b is None else int(self.concrete.value(b)) for b in bounds))]

    def recurs(self, variable: Variable, axis: int) -> bool:
        """Whether a cumulative sum or a scan runs along this axis."""
        if (variable, axis) not in self._recursions:
            self._recursions[variable, axis] = variable.owner is not None and self._recurs(variable, axis)
        return self._recursions[variable, axis]

    def _recurs(self, variable: Variable, axis: int) -> bool:
        node = variable.owner
        if isinstance(node.op, Scan):
            return axis == 0 and not node.op.info.as_while
        if isinstance(node.op, CumOp) and (node.op.axis or 0) % variable.ndim == axis:
            return True
        if isinstance(node.op, OpFromGraph):
            return self.recurs(self.concrete.inline(variable), axis)
        if isinstance(node.op, Join):
            return any(self.recurs(piece, axis) for piece in node.inputs)
        try:
            return any(self.recurs(node.inputs[i], a) for i, a in self.sources(variable, axis).items())
        except NotImplementedError:
            return False

    def clocks(self, variable: Variable) -> list[tuple[int, Any]]:
        """Return the axes that have a clock, with it. If there are several, the likeliest is first."""
        found = [(a, clock) for a in range(variable.ndim) if (clock := self.clock(variable, a)) is not None]
        return sorted(found, key=lambda pair: not self.recurs(variable, pair[0])) if len(found) > 1 else found

    def is_series(self, variable: Variable) -> bool:
        """Whether a named variable was declared along time."""
        if self.time_dim in self.dims.get(variable, ()):
            return True
        unnamed = [] if self._named_time or self.steps < 2 else self.clocks(variable)
        return any(self.recurs(variable, axis) for axis, _ in unnamed)

    def forget(self) -> None:
        """Work clocks out afresh, after a change to ``dims``."""
        self._clocks.clear()

    def clock(self, variable: Variable, axis: int) -> Any:
        """Return ``TIME``, the time index that ties this axis's rows to steps, or None."""
        if (variable, axis) not in self._clocks:
            self._clocks[variable, axis] = self._find_clock(variable, axis)
        return self._clocks[variable, axis]

    def _find_clock(self, variable: Variable, axis: int) -> Any:
        node, dims = variable.owner, self.dims.get(variable)
        if dims and dims[axis] == self.time_dim:
            return TIME
        if variable in self._declared or node is None:
            unnamed = dims is not None and dims[axis] is None
            return TIME if unnamed and self.concrete.shape(variable)[axis] == self.steps else None
        along = isinstance(node.op, CumOp | Join) and (node.op.axis or 0) % variable.ndim == axis
        if along or (isinstance(node.op, Scan) and axis == 0):
            return TIME if self.concrete.shape(variable)[axis] >= self.steps - 1 else None
        if isinstance(node.op, OpFromGraph):
            return self.clock(self.concrete.inline(variable), axis)
        if (plain := self.expanded(variable, axis)) is not None:
            return self.clock(plain, axis)
        if isinstance(node.op, AdvancedSubtensor):
            found = self._indexed_clocks(node, axis)
        else:
            try:
                sources = self.sources(variable, axis)
            except NotImplementedError:
                return None
            found = [self.clock(node.inputs[position], source) for position, source in sources.items()]
            timed = [node.inputs[place] for place, clock in zip(sources, found, strict=True) if clock is TIME]
            if any(self.lags(clock) is not None for clock in found) and any(map(self.reads_path, timed)):
                found = [clock for clock in found if self.lags(clock) is None]
        indexes = [clock for clock in found if clock is not None and clock is not TIME]
        return max(indexes, key=self._lateness, default=TIME if TIME in found else None)

    def _lateness(self, index: Variable) -> float:
        """Rows that read a path at several steps, as in ``h[step] - h[step - 1]``, belong to the latest."""
        return np.inf if self.concrete.is_random(index) else self.concrete.value(index).sum()

    def _indexed_clocks(self, node: Any, axis: int) -> list[Any]:
        x, indexing = node.inputs[0], self.indexing(node)
        source = indexing.result_axes[axis]
        if source >= 0:
            return [self.clock(x, source)]
        clocks = []
        for picked in indexing.varying(source):
            index, clock = indexing.indices[picked], self.clock(x, picked)
            if self.counts_positions(index, self.concrete.shape(x)[picked]):
                clocks.append(clock)
            else:
                clocks.append(
                    self.arrival(index) if clock is TIME else self.clock(index, index.ndim + source)
                )
        return clocks

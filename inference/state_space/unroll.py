"""Rewrite variables that span all of time as their slices at one step.

``window(x, axis, at)`` returns a graph for ``x`` cut down to one time along ``axis``, by asking the same of
``x``'s inputs. Most operations just pass the question on. A cumulative sum or a scan also asks for its own
past, a random variable answers with a fresh draw, and ``pm.Data`` answers with an input to be fed at that
step. Nothing refers to the length of the series, so the answers go on past the model's own data.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np
import pytensor.tensor as pt
from pymc.distributions.custom import CustomSymbolicDistRV
from pymc.distributions.shape_utils import change_dist_size
from pymc.logprob.utils import CheckParameterValue
from pytensor.compile.builders import OpFromGraph
from pytensor.compile.ops import ViewOp
from pytensor.graph.basic import Constant
from pytensor.graph.traversal import ancestors
from pytensor.raise_op import CheckAndRaise
from pytensor.scalar import Add, Mul, Sub, TrueDiv
from pytensor.scan.op import Scan
from pytensor.tensor.basic import Alloc, ARange, Join, MakeVector, ScalarFromTensor
from pytensor.tensor.elemwise import DimShuffle, Elemwise
from pytensor.tensor.extra_ops import CumOp
from pytensor.tensor.math import All
from pytensor.tensor.random.op import RandomVariable
from pytensor.tensor.random.type import RandomType
from pytensor.tensor.shape import Reshape, SpecifyShape
from pytensor.tensor.special import LogSoftmax, LogSumExp, Softmax
from pytensor.tensor.subtensor import AdvancedIncSubtensor, AdvancedSubtensor, IncSubtensor, Subtensor

from ..errors import UnfilterableModelError
from ..graph.concrete import Variable, is_draw, is_tensor
from .axes import TIME, Axes, Indexing, bare
from .feeds import STEP_NUMBER, Feed


@dataclass(frozen=True)
class RowsAt:
    """The rows whose time index is ``step``. A window is at one of these, or at a whole number."""

    index: Variable
    step: int


type At = int | RowsAt


class Unroller:
    """Builds one graph for steps 0, 1, 2, ...; set ``step`` and ask for windows.

    Attributes
    ----------
    born : dict
        The step that first needed each window that a later step could not work out again.
    sites : dict
        The free variable that each fresh draw belongs to.
    paths : dict
        The windows of the free variables that unfold in time, by (variable, axis, position).
    statics : dict
        For each other free variable, the stand-in that windows use and its prior.
    feeds, reads : dict
        The data that steps take, and the input for each by (name, step).
    unsettled : int
        The last step that is known to differ from those that follow.
    """

    def __init__(self, model: Any, axes: Axes, data_names: dict[Variable, str]) -> None:
        self.axes, self.concrete = axes, axes.concrete
        self.step = self.unsettled = 0
        self.born: dict[Variable, int] = {}
        self.sites: dict[Variable, Variable] = {}
        self.paths: dict[tuple[Variable, int, int], Variable] = {}
        self.statics: dict[Variable, tuple[Variable, Variable]] = {}
        self.feeds: dict[str, Feed] = {}
        self.reads: dict[tuple[str, int], Variable] = {}
        self._free, self._observed = set(model.free_RVs), set(model.observed_RVs)
        self._data_names = data_names
        self._windows: dict[tuple[Variable, int, At], Variable] = {}
        self._wholes: dict[Variable, Variable] = {}
        self._iterations: dict[tuple[Any, int], list[Variable]] = {}
        self._static_priors: set[Variable] = set()
        self._inside: list[Any] = []

    @contextmanager
    def inside(self, variable: Any) -> Iterator[None]:
        """Within the block, blame ``variable`` (or a name) for whatever cannot be sliced."""
        self._inside.append(variable)
        try:
            yield
        except NotImplementedError as error:
            self.refuse(str(error))
        finally:
            self._inside.pop()

    def refuse(self, reason: str) -> NoReturn:
        name = getattr(self._inside[-1], "name", self._inside[-1])
        raise UnfilterableModelError(f"Cannot filter {name!r}: {reason}.")

    # What does not vary in time

    def whole(self, variable: Variable) -> Variable:
        """Return a variable that has no time axis, with its data and shapes folded into constants."""
        if isinstance(variable.type, RandomType):
            return pt.random.shared_rng(seed=None)
        if variable not in self._wholes:
            self._wholes[variable] = self._whole(variable)
        return self._wholes[variable]

    def _whole(self, variable: Variable) -> Variable:
        node = variable.owner
        if isinstance(variable, Constant):
            return variable
        if not self.concrete.is_random(variable):
            value = self.concrete.value(variable)
            return (
                pt.constant(value, dtype=variable.dtype)
                if is_tensor(variable)
                else variable.type.make_constant(value)
            )
        if variable in self._observed:
            self.refuse(f"it depends on the observed {variable.name!r}; pass those values as pm.Data instead")
        if self._is_series(variable) and variable in self._free:
            self.refuse(f"it depends on all of {variable.name!r} at once, not just on its present and past")
        if isinstance(node.op, Subtensor):
            indices = Indexing.of(node).indices
            for axis, index in enumerate(indices):
                if not isinstance(index, slice) and self.axes.clock(node.inputs[0], axis) is TIME:
                    if (position := self._integer(index)) < 0:
                        break
                    self.unsettled = max(self.unsettled, position)
                    picked = self._whole_indices(indices, axis, 0)
                    return self.window(node.inputs[0], axis, position)[picked]
        if variable in self._free:
            self._static_priors.add(variable)
            with self.inside(variable):
                prior = self._rebuild(variable, [self.whole(parent) for parent in node.inputs])
            stand_in = pt.tensor(variable.name, dtype=variable.dtype, shape=self.concrete.shape(variable))
            self.statics[variable] = stand_in, prior
            return stand_in
        result = self._rebuild(variable, [self.whole(parent) for parent in node.inputs])
        return self._note_site(result) if is_draw(result) else result

    def _is_series(self, variable: Variable) -> bool:
        return any(path is variable for path, _, _ in self.paths) or (
            self.axes.time_dim in self.axes.dims.get(variable, ())
        )

    def _is_timeless(self, variable: Variable) -> bool:
        named = [v for v in ancestors([variable]) if v in self.axes.dims]
        return not any(self.axes.clock(v, axis) is not None for v in named for axis in range(v.ndim))

    def _integer(self, variable: Variable) -> int:
        return int(self.concrete.value(variable))

    def _whole_indices(self, indices: tuple[Any, ...], axis: int | None = None, entry: Any = None) -> Any:
        def fold(index: Any) -> Any:
            if isinstance(index, slice):
                return slice(
                    *(None if b is None else self._integer(b) for b in (index.start, index.stop, index.step))
                )
            return self.whole(index)

        return tuple(entry if position == axis else fold(index) for position, index in enumerate(indices))

    @staticmethod
    def _rebuild(variable: Variable, inputs: list[Variable]) -> Variable:
        op = variable.owner.op
        if isinstance(op, Softmax | LogSoftmax | LogSumExp):  # these are specialised to their input's shape
            return type(op)(axis=op.axis)(*inputs)
        return op.make_node(*inputs).outputs[variable.index]

    def _note_site(self, draw: Variable) -> Variable:
        owner = next((v for v in reversed(self._inside) if not isinstance(v, str) and v in self._free), None)
        if owner not in self._static_priors:
            self.sites[draw] = owner
            self.born[draw] = self.step
        return draw

    # What does

    def window(self, variable: Variable, axis: int, at: At) -> Variable:
        """Return ``variable`` at one time. The axis stays, with length 1 or one entry for each row."""
        key = (variable, axis, at)
        if key in self._windows:
            return self._windows[key]
        if variable in self._observed:
            self.refuse(f"it depends on the observed {variable.name!r}; pass those values as pm.Data instead")
        if variable in self._data_names:
            result = self._read(variable, axis, at)
        elif variable in self.axes.dims:
            with self.inside(variable):
                self._check_path(variable, at)
                result = self._window(variable, axis, at)
        else:
            result = self._window(variable, axis, at)
        if variable in self._free and isinstance(at, int):
            self.paths[variable, axis, at] = result
        if isinstance(at, int) and any(parent in self.born for parent in ancestors([result], self.born)):
            self.born.setdefault(result, self.step)
        self._windows[key] = result
        return result

    def redraw(self, observed: Variable, axis: int, at: At) -> Variable:
        """Return a fresh draw of an observed variable at one time."""
        return self._window(observed, axis, at)

    def _check_path(self, variable: Variable, at: At) -> None:
        if variable in self._free and isinstance(at, RowsAt):
            self.refuse(
                "it has an unknown for every row. Sum it out with a mixture, or give it the time dimension"
            )
        if variable in self.statics:
            self.refuse("it is used both one step at a time and all at once")

    def _window(self, variable: Variable, axis: int, at: At) -> Variable:
        node = variable.owner
        if node is None:
            return self._constant(variable, axis, at)
        op = node.op
        along = isinstance(op, CumOp | Join) and (op.axis or 0) % variable.ndim == axis
        if isinstance(op, Scan) or along:
            if isinstance(at, RowsAt):
                self.refuse("it accumulates over rows")
            rule = (
                self._scan if isinstance(op, Scan) else self._joined if isinstance(op, Join) else self._summed
            )
            return rule(variable, axis, at)
        match op:
            case Elemwise() if isinstance(at, int) and self._is_scaled_sum(variable, axis):
                return self._summed(variable, axis, at)
            case CheckParameterValue():
                return self._checked(variable, axis, at)
            case SpecifyShape() | CheckAndRaise() | ViewOp():
                return self._part(node.inputs[0], axis, at)
            case Subtensor():
                indexing = Indexing.of(node)
                return self._sliced(node.inputs[0], indexing, indexing.result_axes[axis], at)
            case AdvancedSubtensor():
                return self._gathered(variable, axis, at)
            case IncSubtensor() | AdvancedIncSubtensor():
                return self._assigned(variable, axis, at)
            case ARange() if isinstance(at, int):
                start, _, stride = (self.whole(bound) for bound in node.inputs)
                number = self._input(STEP_NUMBER, self.step, ()) + (at - self.step)
                return (start + stride * number)[None].astype(variable.dtype)
            case OpFromGraph() if not isinstance(op, Softmax | LogSoftmax | LogSumExp):
                return self._composite(variable, axis, at)
        return self._pointwise(variable, axis, at)

    def _part(self, variable: Variable, axis: int, at: At) -> Variable:
        broadcast = axis < 0 or variable.type.broadcastable[axis]
        return self.whole(variable) if broadcast else self.window(variable, axis, at)

    def _length(self, at: At) -> Any:
        return 1 if isinstance(at, int) else self._read(at.index, 0, at).shape[0]

    def _shape_at(self, variable: Variable, axis: int, length: Any) -> list[Any]:
        return [length if a == axis else size for a, size in enumerate(self.concrete.shape(variable))]

    def _stretched(self, variable: Variable, axis: int, at: At) -> Variable:
        """Return a window with an entry for every row, even if they are all the same."""
        return pt.broadcast_to(
            self._part(variable, axis, at), self._shape_at(variable, axis, self._length(at))
        )

    def _pointwise(self, variable: Variable, axis: int, at: At) -> Variable:
        node, op = variable.owner, variable.owner.op
        sources = self.axes.sources(variable, axis)
        part = self._stretched if isinstance(op, Join) else self.window
        inputs = [
            part(parent, sources[position], at) if position in sources else self.whole(parent)
            for position, parent in enumerate(node.inputs)
        ]
        if isinstance(op, Alloc | Reshape):
            length = 1 if not sources or inputs[0].type.broadcastable[sources[0]] else self._length(at)
            resize = pt.broadcast_to if isinstance(op, Alloc) else pt.reshape
            return resize(inputs[0], self._shape_at(variable, axis, length))
        if isinstance(op, RandomVariable):
            size = self._shape_at(variable, axis, self._length(at))[: variable.ndim - op.ndim_supp]
            return self._note_site(self._rebuild(variable, [inputs[0], pt.as_tensor(size), *inputs[2:]]))
        if not sources and not isinstance(op, Elemwise | DimShuffle):
            self.refuse(f"{op} cannot be computed one step at a time")
        return self._rebuild(variable, inputs)

    def _composite(self, variable: Variable, axis: int, at: At) -> Variable:
        node = variable.owner
        batch = variable.ndim - (getattr(node.op, "ndim_supp", None) or 0)
        predefined = is_draw(variable) and not isinstance(node.op, CustomSymbolicDistRV)
        if predefined and axis < batch and isinstance(at, int) and not any(map(self._varies, node.inputs)):
            # The same distribution at every time, such as a mixture of innovations: keep it, and its density.
            draw = change_dist_size(variable, self._shape_at(variable, axis, 1)[:batch])
            return self._note_site(self._rebuild(draw, [self._component(p) for p in draw.owner.inputs]))
        return self.window(self.concrete.inline(variable), axis, at)

    def _varies(self, parameter: Variable) -> bool:
        if is_draw(parameter) and parameter not in self._free:
            return is_tensor(parameter) and any(map(self._varies, parameter.owner.inputs))
        return is_tensor(parameter) and not self._is_timeless(parameter)

    def _component(self, parameter: Variable) -> Variable:
        if is_tensor(parameter) and is_draw(parameter) and parameter not in self._free:
            return self._rebuild(parameter, [self._component(parent) for parent in parameter.owner.inputs])
        return self.whole(parameter)

    def _checked(self, variable: Variable, axis: int, at: At) -> Variable:
        """PyMC tests a parameter at all times together. Here it fails only in its own step and particle."""
        density, *pending = variable.owner.inputs
        result = self._part(density, axis, at)
        while pending:
            condition = pending.pop()
            if condition.owner and isinstance(condition.owner.op, All | MakeVector | ScalarFromTensor):
                pending += condition.owner.inputs
                continue
            condition, length = pt.as_tensor(condition), self.concrete.shape(variable)[axis]
            along = [a for a, size in enumerate(self.concrete.shape(condition)) if size == length]
            along = [a for a in along if self.axes.clock(condition, a) is not None] or along
            timeless = self._is_timeless(condition) and not self._reads_rows(condition, at)
            holds = self._part(condition, along[0], at) if along and not timeless else self.whole(condition)
            result = pt.switch(holds.all(), result, -np.inf)
        return result

    def _reads_rows(self, variable: Variable, at: At) -> bool:
        rows = isinstance(at, RowsAt) and self.concrete.shape(at.index)[0]
        return any(v in self._data_names and rows in self.concrete.shape(v) for v in ancestors([variable]))

    # Data

    def _input(self, name: str, step: int, shape: tuple[int | None, ...]) -> Variable:
        if (name, step) not in self.reads:
            self.reads[name, step] = pt.tensor(name, dtype="float64", shape=shape)
        return self.reads[name, step]

    def _read(self, data: Variable, axis: int, at: At) -> Variable:
        name = self._data_names.setdefault(data, "time index")
        values = np.moveaxis(np.asarray(self.concrete.value(data), dtype=float), axis, 0)
        whole_numbers = np.dtype(data.dtype).kind != "f"
        if isinstance(at, RowsAt):
            index = self._data_names.setdefault(at.index, "time index")
            feed = Feed(name, values, axis, whole_numbers, index=index)
            step, shape = at.step, (None, *values.shape[1:])
            if data is not at.index:
                self._read(at.index, 0, at)
        else:
            # Data with fewer entries than steps, such as the gaps between them, line up with the last step.
            feed = Feed(name, values, axis, whole_numbers, first_step=max(self.axes.steps - len(values), 0))
            step, shape = at + feed.first_step, values.shape[1:]
        if step > self.step or (isinstance(at, int) and len(values) > self.axes.steps):
            self.refuse(f"it reads {name!r} ahead of the present step")
        known = self.feeds.setdefault(name, feed)
        if (known.index, known.values.shape) != (feed.index, feed.values.shape):
            self.refuse(f"{name!r} is tied to time in two different ways")
        value = self._input(name, step, shape).astype(data.dtype)
        return pt.expand_dims(value, axis) if isinstance(at, int) else pt.moveaxis(value, 0, axis)

    def _constant(self, variable: Variable, axis: int, at: At) -> Variable:
        """An array written into the graph can be continued only if it soon stops changing."""
        values = np.moveaxis(self.concrete.value(variable), axis, 0)
        changing = [i for i in range(len(values)) if not np.array_equal(values[i], values[-1])]
        settled = max(changing, default=-1) + 1
        if settled > (0 if isinstance(at, RowsAt) else max(min(2, len(values) - 2), 0)):
            self.refuse(
                f"it uses a plain array of shape {self.concrete.shape(variable)} that varies in time. "
                "Wrap that in pm.Data, so that each step can be given its value"
            )
        position = min(at, settled) if isinstance(at, int) else 0
        self._special_until(settled - 1, position)
        return pt.constant(np.expand_dims(values[position], axis), dtype=variable.dtype)

    def _special_until(self, last: int, at: int) -> None:
        if at <= last:
            self.unsettled = max(self.unsettled, self.step + last - at)

    # Indexing

    def _start(self, index: slice, length: int) -> int:
        start, _, stride = self._whole_indices((index,))[0].indices(length)
        if stride != 1:
            self.refuse("it runs through time backwards or in strides")
        return max(start, self._integer(index.start)) if index.start is not None else 0

    def _sliced(self, x: Variable, indexing: Indexing, source: int, at: At) -> Variable:
        start = self._start(indexing.indices[source], self.concrete.shape(x)[source])
        if start and isinstance(at, RowsAt):
            self.refuse("it shifts rows against each other")
        shifted = at if isinstance(at, RowsAt) else at + start
        return self._part(x, source, shifted)[self._whole_indices(indexing.indices, source, slice(None))]

    def _gathered(self, variable: Variable, axis: int, at: At) -> Variable:
        x, indexing = variable.owner.inputs[0], Indexing.of(variable.owner)
        back = indexing.result_axes[axis]
        if back >= 0:
            return self._sliced(x, indexing, back, at)
        varying, cut = indexing.varying(back), None
        indices = list(
            self._whole_indices(
                tuple(slice(None) if a in varying else i for a, i in enumerate(indexing.indices))
            )
        )
        for picked in varying:
            index = indexing.indices[picked]
            if isinstance(at, RowsAt) and bare(index) is at.index and self.axes.clock(x, picked) is TIME:
                cut = self.window(x, picked, at.step)
            elif self.axes.counts_positions(index, self.concrete.shape(x)[picked]):
                cut = self.window(x, picked, at)
            else:
                indices[picked] = self.window(index, index.ndim + back, at)
                continue
            length = 1 if cut.type.broadcastable[picked] else self._length(at)
            others = [a for a in range(index.ndim) if a != index.ndim + back]
            indices[picked] = pt.expand_dims(pt.arange(length), others)
        return (self.whole(x) if cut is None else cut)[tuple(indices)]

    def _assigned(self, variable: Variable, axis: int, at: At) -> Variable:
        """``x[indices] = y``, or ``+=``."""
        (x, y, *_), indexing = variable.owner.inputs, Indexing.of(variable.owner)
        index, length = indexing.indices[axis], self.concrete.shape(x)[axis]
        setting = variable.owner.op.set_instead_of_inc
        if not isinstance(index, slice) and index.ndim:
            self.refuse("it assigns to a list of times")
        if isinstance(index, slice):
            first = self._start(index, length)
            stop = None if index.stop is None else self._integer(index.stop)
            last = stop - 1 if stop is not None and 0 <= stop < length else None
        else:
            first = last = self._integer(index)
        if first < 0 or (isinstance(at, RowsAt) and (first, last) != (0, None)):
            self.refuse("it treats the last step, or some rows, differently from the others")
        if isinstance(at, int):
            self._special_until(first - 1 if last is None else last, at)
            if at < first or (last is not None and at > last):
                return self._part(x, axis, at)
        if isinstance(index, slice):
            y_axis = indexing.result_axes.index(axis) - len(indexing.result_axes) + y.ndim
            part = self._part if last is None else self._early
            value = part(y, y_axis, at - first if isinstance(at, int) else at)
        else:
            value = self.whole(y)
        indices = self._whole_indices(indexing.indices, axis, slice(None) if isinstance(index, slice) else 0)
        if setting and all(isinstance(entry, slice) and entry == slice(None) for entry in indices):
            shape = self._shape_at(x, axis, self._length(at))
            return value if list(value.type.shape) == shape else pt.broadcast_to(value, shape)
        target = self._stretched(x, axis, at)[indices]
        return target.set(value) if setting else target.inc(value)

    def _early(self, piece: Variable, axis: int, at: Any) -> Variable:
        """Return an entry of a short piece that starts a series, such as an autoregression's first values."""
        if axis < 0 or self.concrete.shape(piece)[axis] == 1:
            return self.whole(piece) if axis < 0 or self._is_timeless(piece) else self.window(piece, axis, 0)
        if self._is_timeless(piece):
            return self.whole(piece)[(slice(None),) * axis + (slice(at, at + 1),)]
        return self.window(piece, axis, at)

    def _joined(self, variable: Variable, axis: int, at: int) -> Variable:
        *early, endless = variable.owner.inputs
        lengths = [self.concrete.shape(piece)[axis] for piece in early]
        self._special_until(sum(lengths) - 1, at)
        for piece, length in zip(early, lengths, strict=True):
            if at < length:
                return self._early(piece, axis, at).astype(variable.dtype)
            at -= length
        return self._part(endless, axis, at).astype(variable.dtype)

    # Recursion

    def _summed(self, variable: Variable, axis: int, at: int) -> Variable:
        if at == 0:
            self._special_until(0, at)
            cumulative = isinstance(variable.owner.op, CumOp)
            result = (
                self._part(variable.owner.inputs[0], axis, 0)
                if cumulative
                else self._pointwise(variable, axis, 0)
            )
            result = result if result in self.born else result.copy()
        else:
            past, change = self.window(variable, axis, at - 1), self._change(variable, axis, at)
            result = past * change if getattr(variable.owner.op, "mode", None) == "mul" else past + change
        self.born.setdefault(result, self.step)  # even a sum of data alone, or each step would redo it all
        return result

    def _moving_input(self, variable: Variable, axis: int) -> int | None:
        """If ``variable`` is ``a + b * cumsum(...)`` with fixed ``a`` and ``b``, say which input moves."""
        node = variable.owner
        if not isinstance(getattr(node.op, "scalar_op", None), Add | Sub | Mul | TrueDiv):
            return None
        moving = list(self.axes.sources(variable, axis))
        if len(moving) != 1 or (isinstance(node.op.scalar_op, Sub | TrueDiv) and moving != [0]):
            return None
        inner = node.inputs[moving[0]]
        if (
            inner.owner is None
            or inner in self.axes.dims
            or self.concrete.shape(inner) != self.concrete.shape(variable)
        ):
            return None
        op = inner.owner.op
        summed = isinstance(op, CumOp) and op.mode == "add" and (op.axis or 0) % inner.ndim == axis
        return moving[0] if summed or self._moving_input(inner, axis) is not None else None

    def _is_scaled_sum(self, variable: Variable, axis: int) -> bool:
        """Whether to carry ``start + scale * cumsum(z)`` itself, so that a new ``scale`` does not move it."""
        moving = self._moving_input(variable, axis)
        return moving is not None and any(
            self._is_scaled_sum(parent, axis) if position == moving else self.concrete.is_random(parent)
            for position, parent in enumerate(variable.owner.inputs)
        )

    def _change(self, variable: Variable, axis: int, at: int) -> Variable:
        node, moving = variable.owner, self._moving_input(variable, axis)
        if moving is None:
            return self._part(node.inputs[0], axis, at)
        change = self._change(node.inputs[moving], axis, at)
        if isinstance(node.op.scalar_op, Add | Sub):
            return change
        return node.op(
            *(change if i == moving else self.whole(parent) for i, parent in enumerate(node.inputs))
        )

    def _scan(self, variable: Variable, axis: int, at: int) -> Variable:
        node, op, info = variable.owner, variable.owner.op, variable.owner.op.info
        if axis != 0 or info.as_while or info.n_mit_mot:
            self.refuse("it uses a loop that does not simply step through time")
        taps = [*info.mit_sot_in_slices, *info.sit_sot_in_slices]
        depth = -min(taps[variable.index]) if variable.index < len(taps) else 0
        if at < depth:  # a recurrent output begins with its initial values
            self._special_until(depth - 1, at)
            return self._early(_initial_values(node.inputs[1 + info.n_seqs + variable.index]), 0, at)
        iteration = at - depth
        if (node, iteration) not in self._iterations:
            carried = op.outer_untraced_sit_sot(node.inputs)
            if not all(isinstance(state.type, RandomType) for state in carried):
                self.refuse("its loop carries a value that it does not return")
            inputs = [self._part(sequence, 0, iteration)[0] for sequence in op.outer_seqs(node.inputs)]
            for output, lags in zip(node.outputs, taps, strict=False):
                inputs += [self.window(output, 0, iteration - min(lags) + lag)[0] for lag in lags]
            inputs += [self.whole(fixed) for fixed in (*carried, *op.outer_non_seqs(node.inputs))]
            self._iterations[node, iteration] = self._iterate(op, inputs)
        result = self._iterations[node, iteration][variable.index][None]
        self.born[result] = self.step
        return result

    def _iterate(self, op: Any, inputs: list[Variable]) -> list[Variable]:
        known = dict(zip(op.inner_inputs, inputs, strict=True))
        for node in op.fgraph.toposort():
            parents = [
                self.whole(p) if isinstance(p.type, RandomType) else known.get(p, p) for p in node.inputs
            ]
            outputs = node.op.make_node(*parents).outputs
            known.update(zip(node.outputs, outputs, strict=True))
            for output in filter(is_tensor, filter(is_draw, outputs)):
                self._note_site(output)
        return [known.get(output, output) for output in op.inner_outputs]


def _initial_values(buffer: Variable) -> Variable:
    """A scan keeps each recurrent output in an empty buffer whose start is set to the initial values."""
    while not isinstance(buffer.owner.op, IncSubtensor):
        buffer = buffer.owner.inputs[0]
    return buffer.owner.inputs[1]

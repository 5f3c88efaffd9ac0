"""Windows of slices, look-ups, assignments and joins."""

from functools import partial
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Constant

from ...graph.nodes import Variable
from ..axes import TIME, Indexing
from ..expansions import LONGEST_LAG
from .data import lagged, row_count, stretched
from .slower_walks import continued
from .unroller import At, RowsAt, Unroller


def _start(unroller: Unroller, index: slice, length: int) -> int:
    start, _, stride = unroller.whole_indices((index,))[0].indices(length)
    if stride != 1:
        unroller.refuse("it runs through time backwards or in strides. Use each step's present and past")
    return max(start, unroller.integer(index.start)) if index.start is not None else 0


def _lag(unroller: Unroller, x: Variable, axis: int, index: Any, at: At) -> int | None:
    """If each row picks from ``x`` at a fixed distance from its own step, return that distance."""
    axes, length = unroller.axes, unroller.concrete.shape(x)[axis]
    if isinstance(at, int) or axes.clock(x, axis) is not TIME:
        return None
    if not isinstance(index, slice):
        if axes.index(index) is at.index:
            return 0
        if _has_own_data(unroller, index, at):  # later steps may bring other values
            return None
    steps, positions = unroller.concrete.value(at.index), axes.positions(index, length)
    if len(positions) != len(steps) or len(positions) == length:  # the rows of x itself, and not its steps
        return None
    lags = np.unique(steps - positions)
    return int(lags[0]) if len(lags) == 1 else None


def _has_own_data(unroller: Unroller, index: Variable, at: RowsAt) -> bool:
    """Whether an index reads data that a step will be given, besides the rows' own step."""
    if not isinstance(unroller.axes.index(index), Constant):
        return True
    if isinstance(at.index, Constant) or unroller.axes.fixed_indexes:
        return False
    return bool(set(unroller.axes.row_data(index)) - {at.index})


def _longest_delay(unroller: Unroller, x: Variable, axis: int, index: Variable, at: At) -> int | None:
    """If rows read ``x`` at different distances back, return the longest among the model's own."""
    axes, concrete = unroller.axes, unroller.concrete
    if isinstance(at, int) or axes.clock(x, axis) is not TIME or concrete.is_random(index):
        return None
    steps, read = concrete.value(at.index), concrete.value(index).ravel()
    if axes.series_axis(x, paths_only=True) != axis or read.shape != steps.shape or not read.size:
        return None
    if (read > steps).any() or (read < 0).any():
        return None
    if (longest := int((steps - read).max())) > LONGEST_LAG:
        unroller.refuse(f"a row reads {longest} steps back, and the limit is {LONGEST_LAG}")
    return longest


def _settling_lag(unroller: Unroller, x: Variable, axis: int, index: Variable, at: int) -> int | None:
    """If a path is read at a lag that is shorter only in the first steps, return the lag at this one."""
    axes = unroller.axes
    if axes.series_axis(x, paths_only=True) != axis or axes.row_data(index):
        return None
    lags = axes.lags(axes.index(index))
    if lags is None or not np.array_equal(lags, np.minimum(np.arange(axes.steps), lags[-1])):
        return None
    unroller.special_until(int(lags[-1]) - 1, at)
    return min(at, int(lags[-1]))


def _recent(unroller: Unroller, x: Variable, axis: int, step: int, longest: int) -> Variable:
    """Return the windows of ``x`` from ``step`` back. The first stands in for any before it."""
    unroller.special_until(longest - 1, step)
    return pt.concatenate([unroller.window(x, axis, max(step - lag, 0)) for lag in range(longest + 1)], axis)


def sliced(unroller: Unroller, x: Variable, indexing: Indexing, source: int, at: At) -> Variable:
    indices = unroller.whole_indices(indexing.indices, source, slice(None))
    if (lag := _lag(unroller, x, source, indexing.indices[source], at)) is not None:
        return lagged(unroller, x, source, at, lag)[indices]
    start = _start(unroller, indexing.indices[source], unroller.concrete.shape(x)[source])
    if start and isinstance(at, RowsAt):
        unroller.refuse("it shifts rows against each other. Pass the shifted values as pm.Data")
    shifted = at if isinstance(at, RowsAt) else at + start
    return unroller.part(x, source, shifted)[indices]


def gathered(unroller: Unroller, variable: Variable, axis: int, at: At) -> Variable:
    x, indexing = variable.owner.inputs[0], unroller.axes.indexing(variable.owner)
    back = indexing.result_axes[axis]
    if back >= 0:
        return sliced(unroller, x, indexing, back, at)
    varying, cut = indexing.varying(back), None
    indices = list(
        unroller.whole_indices(
            tuple(slice(None) if a in varying else i for a, i in enumerate(indexing.indices))
        )
    )
    for picked in varying:
        index = indexing.indices[picked]
        if (lag := _lag(unroller, x, picked, index, at)) is not None:
            cut = lagged(unroller, x, picked, at, lag)
            unroller.delays[index] = unroller.blamed, at.index, range(lag, lag + 1)  # type: ignore[union-attr]
        elif (longest := _longest_delay(unroller, x, picked, index, at)) is not None:
            assert isinstance(at, RowsAt)
            cut = _recent(unroller, x, picked, at.step, longest)
            unroller.delays[index] = unroller.blamed, at.index, range(longest + 1)
            others = [a for a in range(index.ndim) if a != index.ndim + back]
            now = pt.expand_dims(unroller.window(at.index, 0, at), others)
            indices[picked] = now - unroller.window(index, index.ndim + back, at)
            continue
        elif unroller.axes.counts_positions(index, unroller.concrete.shape(x)[picked]):
            cut = unroller.window(x, picked, at)
        elif isinstance(at, int) and (lag := _settling_lag(unroller, x, picked, index, at)) is not None:
            cut = unroller.window(x, picked, at - lag)
        elif isinstance(at, int) and cut is None and (longer := continued(unroller, x, picked, index, at)):
            cut, indices[picked] = longer
            continue
        else:
            indices[picked] = unroller.window(index, index.ndim + back, at)
            continue
        length = 1 if cut.type.broadcastable[picked] else row_count(unroller, at)
        others = [a for a in range(index.ndim) if a != index.ndim + back]
        indices[picked] = pt.expand_dims(pt.arange(length), others)
    return (unroller.whole(x) if cut is None else cut)[tuple(indices)]


def assigned(unroller: Unroller, variable: Variable, axis: int, at: At) -> Variable:
    """``x[indices] = y``, or ``+=``."""
    (x, y, *_), indexing = variable.owner.inputs, unroller.axes.indexing(variable.owner)
    index, length = indexing.indices[axis], unroller.concrete.shape(x)[axis]
    setting = variable.owner.op.set_instead_of_inc
    if not isinstance(index, slice) and index.ndim:
        unroller.refuse("it assigns to a list of times. Choose them by a mask in pm.Data, with pt.switch")
    if isinstance(index, slice):
        first = _start(unroller, index, length)
        stop = None if index.stop is None else unroller.integer(index.stop)
        last = stop - 1 if stop is not None and 0 <= stop < length else None
    else:
        first = last = unroller.integer(index)
    if first < 0 or (isinstance(at, RowsAt) and (first, last) != (0, None)):
        unroller.refuse(
            "it treats the last step, or some rows, differently from the others. Choose them by a "
            "mask in pm.Data, with pt.switch"
        )
    if isinstance(at, int):
        unroller.special_until(first - 1 if last is None else last, at)
        if at < first or (last is not None and at > last):
            return unroller.part(x, axis, at)
    if isinstance(index, slice):
        y_axis = indexing.result_axes.index(axis) - len(indexing.result_axes) + y.ndim
        part = unroller.part if last is None else partial(early, unroller)
        value = part(y, y_axis, at - first if isinstance(at, int) else at)
    else:
        value = unroller.whole(y)
    indices = unroller.whole_indices(indexing.indices, axis, slice(None) if isinstance(index, slice) else 0)
    if setting and all(isinstance(entry, slice) and entry == slice(None) for entry in indices):
        shape = unroller.shape_at(x, axis, row_count(unroller, at))
        return value if list(value.type.shape) == shape else pt.broadcast_to(value, shape)
    target = stretched(unroller, x, axis, at)[indices]
    return target.set(value) if setting else target.inc(value)


def early(unroller: Unroller, piece: Variable, axis: int, at: Any) -> Variable:
    """Return an entry of a short piece that starts a series, such as an autoregression's first values."""
    if axis < 0 or unroller.concrete.shape(piece)[axis] == 1:
        whole = axis < 0 or unroller.axes.is_timeless(piece)
        return unroller.whole(piece) if whole else unroller.window(piece, axis, 0)
    if unroller.axes.is_timeless(piece) and not unroller.observing:
        return unroller.whole(piece)[(slice(None),) * axis + (slice(at, at + 1),)]
    return unroller.window(piece, axis, at)


def joined(unroller: Unroller, variable: Variable, axis: int, at: int) -> Variable:
    *first, endless = variable.owner.inputs
    lengths = [unroller.concrete.shape(piece)[axis] for piece in first]
    unroller.special_until(sum(lengths) - 1, at)
    for piece, length in zip(first, lengths, strict=True):
        if at < length:
            return early(unroller, piece, axis, at).astype(variable.dtype)
        at -= length
    return unroller.part(endless, axis, at).astype(variable.dtype)

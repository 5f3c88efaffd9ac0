"""Operations that mix times, rewritten as slices and look-ups by their pattern of dependence.

Two patterns use only the present and the past.

- A *rearrangement*, such as a reshape, ``repeat``, ``tile`` or a table of windows, only moves entries.
  Running it on the entries' own positions shows where each comes from, so it is a look-up.
- A *band*, such as a convolution, a banded matrix or totals by index, is
  ``out[i] = Σ_k w[i, k] x[latest[i] - k]``.

An expansion serves only to find steps. The check of the joint density runs the model's own operation.
"""

from typing import Any

import numpy as np
import pytensor.tensor as pt
from numpy.typing import NDArray
from pytensor.graph.traversal import ancestors
from pytensor.tensor.basic import Alloc
from pytensor.tensor.elemwise import DimShuffle
from pytensor.tensor.extra_ops import Repeat
from pytensor.tensor.math import Dot
from pytensor.tensor.shape import Reshape, SpecifyShape
from pytensor.tensor.signal.conv import Convolve1d
from pytensor.tensor.subtensor import AdvancedIncSubtensor, AdvancedSubtensor, Subtensor

from ..graph.concrete import Concrete
from ..graph.nodes import Variable, is_draw, is_tensor

LONGEST_LAG = 120
"""Steps back that a band or a late row may read. The state holds them all, and each adds a stage."""

type Positions = NDArray[np.int64]


def core_op(variable: Variable) -> Any:
    """Return a variable's operation, without any batching."""
    return getattr(variable.owner.op, "core_op", variable.owner.op)


def expand(variable: Variable, axis: int, axes: Any) -> Variable | None:
    """Return ``variable`` in slices and look-ups, if along ``axis`` it mixes the times of a series."""
    op = core_op(variable)
    if isinstance(op, Convolve1d) and axis == variable.ndim - 1:
        return _convolution(variable, axes)
    if isinstance(op, Dot) and variable.ndim == 2:
        return _banded_product(variable, axis, axes)
    if isinstance(op, AdvancedIncSubtensor) and variable.ndim == 1:
        return _totals_by_index(variable, axes)
    if not (rearranges(variable, axis, axes) or _is_table_of_windows(variable, axes)):
        return None
    source = _source(variable, axes)
    time = axes.series_axis(source)
    return None if time is None else _look_up(source, _origins(variable, source, axes), time)


def rearranges(variable: Variable, axis: int, axes: Any) -> bool:
    """Whether a reshape or a repeat makes ``axis`` out of other positions than its own."""
    op = variable.owner.op
    if isinstance(op, Reshape):
        return axes.kept_axis(variable, axis) is None
    return isinstance(op, Repeat) and op.axis == axis


def _is_table_of_windows(variable: Variable, axes: Any) -> bool:
    """Whether a path is looked up by a matrix of fixed steps."""
    if not isinstance(variable.owner.op, AdvancedSubtensor):
        return False
    x, indices = variable.owner.inputs[0], axes.indexing(variable.owner).indices
    tables = [a for a, index in enumerate(indices) if getattr(index, "broadcastable", ()).count(False) == 2]
    is_fixed = not any(v in axes.dims for v in ancestors(variable.owner.inputs[1:], [x]) if v is not x)
    return bool(tables) and is_fixed and axes.series_axis(x, paths_only=True) in tables


def spread_over_time(variable: Variable, axis: int, axes: Any, by_step: bool) -> Variable:
    """Return a rearrangement of something timeless as a look-up. ``by_step``, a cycle goes on for ever."""
    source = _source(variable, axes)
    indices = [
        _cyclic(origin, axis) if by_step else _index(origin) for origin in _origins(variable, source, axes)
    ]
    return source[tuple(indices)] if indices else pt.shape_padleft(source, variable.ndim)


def _source(variable: Variable, axes: Any) -> Variable:
    source = variable.owner.inputs[0]
    moves = Reshape | Repeat | DimShuffle | Alloc | SpecifyShape | Subtensor
    while source.owner and isinstance(source.owner.op, moves) and source not in axes.dims:
        if any(map(axes.concrete.is_random, source.owner.inputs[1:])):
            break
        if isinstance(source.owner.op, Subtensor) and not _is_cut_in_time(source, axes):
            break
        source = source.owner.inputs[0]
    return source


def _is_cut_in_time(sliced: Variable, axes: Any) -> bool:
    """Whether a slice is shorter than time, so that its positions may not be its steps."""
    time = axes.series_axis(sliced)
    return time is not None and axes.concrete.shape(sliced)[time] < axes.steps


def _origins(variable: Variable, source: Variable, axes: Any) -> list[Positions]:
    """Return for each axis of ``source`` the position on it that each entry of ``variable`` comes from."""
    grids = np.indices(axes.concrete.shape(source))
    return [Concrete({source: grid}).value(variable).astype(np.int64) for grid in grids]


def _varying(positions: Positions) -> list[int]:
    return [axis for axis in range(positions.ndim) if np.diff(positions, axis=axis).any()]


def _index(positions: Positions) -> Variable:
    """Return an index that has only the axes along which it varies, and broadcasts along the others."""
    varying = _varying(positions)
    least = positions[tuple(slice(None) if axis in varying else 0 for axis in range(positions.ndim))]
    return pt.expand_dims(pt.constant(least), [axis for axis in range(positions.ndim) if axis not in varying])


def _cyclic(positions: Positions, axis: int) -> Variable:
    if _varying(positions) == [axis]:
        line = np.moveaxis(positions, axis, 0).reshape(positions.shape[axis], -1)[:, 0]
        period = int(line.max()) + 1
        if period < len(line) and np.array_equal(line, np.arange(len(line)) % period):
            others = [other for other in range(positions.ndim) if other != axis]
            return pt.expand_dims(pt.arange(len(line)) % period, others)
    return _index(positions)


def _look_up(source: Variable, origins: list[Positions], time: int) -> Variable:
    """Time may run along one axis of a look-up, so a block's positions are stacked from one look-up each."""
    varying = _varying(origins[time])
    if len(varying) < 2:
        return source[tuple(map(_index, origins))]
    times = origins[time]
    inner = min(varying, key=lambda axis: np.ptp(times, axis=axis).max())
    parts = [
        _look_up(source, [origin.take([place], inner) for origin in origins], time)
        for place in range(origins[time].shape[inner])
    ]
    return pt.concatenate(parts, inner)


def _convolution(variable: Variable, axes: Any) -> Variable | None:
    """A full convolution's entries past the end of the series belong to no step, and are left out."""
    series, kernel = sorted(variable.owner.inputs[:2], key=lambda x: -axes.concrete.shape(x)[-1])
    length = axes.concrete.shape(series)[-1]
    width = axes.concrete.shape(kernel)[-1]
    if width > LONGEST_LAG or length < axes.steps - 1 or not axes.is_timeless(kernel):
        return None
    first = 0 if axes.concrete.value(variable.owner.inputs[2]).all() else width - 1
    weights = {lag: kernel[..., lag : lag + 1] for lag in range(width)}
    return _shifted_sum(series, series.ndim - 1, weights, range(first, length), axes)


def _shifted_sum(
    series: Variable, axis: int, weights: dict[int, Variable], latest: range, axes: Any
) -> Variable:
    """Return ``Σ_lag weights[lag] * series[latest - lag]`` along ``axis``, with zeros before the start."""
    shape = axes.concrete.shape(series)
    padding = max(max(weights) - latest.start, 0)
    if padding:
        zeros = pt.zeros((*shape[:axis], padding, *shape[axis + 1 :]), series.dtype)
        series = pt.concatenate([zeros, series], axis)
    terms = []
    for lag, weight in weights.items():
        stop = None if latest.stop - lag == shape[axis] else padding + latest.stop - lag
        terms.append(weight * series[(slice(None),) * axis + (slice(padding + latest.start - lag, stop),)])
    return pt.add(*terms) if terms[1:] else terms[0]


def _banded_product(variable: Variable, axis: int, axes: Any) -> Variable | None:
    matrix, series = variable.owner.inputs if axis == 0 else [x.T for x in variable.owner.inputs[::-1]]
    if (
        axes.series_axis(series, paths_only=True) != 0
        or axes.series_axis(matrix, paths_only=True) is not None
    ):
        return None
    total = _band(matrix, series, axes)
    return total if axis == 0 or total is None else total.T


def _totals_by_index(variable: Variable, axes: Any) -> Variable | None:
    """``start[index].inc(path)`` is the product with a matrix of zeros and ones."""
    (start, series, index), op = variable.owner.inputs, variable.owner.op
    is_fixed = not any(v in axes.dims for v in ancestors([index])) and index.dtype != "bool"
    if op.set_instead_of_inc or op.ignore_duplicates or not is_fixed or index.ndim != 1:
        return None
    if series.ndim != 1 or axes.series_axis(series, paths_only=True) != 0 or not axes.is_timeless(start):
        return None
    (count,) = axes.concrete.shape(start)
    members = np.arange(count)[:, None] == axes.positions(index, count)
    total = _band(pt.constant(members.astype(float)), series[:, None], axes)
    return None if total is None else start + total[:, 0]


def _band(matrix: Variable, series: Variable, axes: Any) -> Variable | None:
    """Return ``matrix @ series`` as a sum over lags, if they are few."""
    values = _typical(matrix, axes)
    rows, columns = values.nonzero()
    if not rows.size or len(values) < 2:
        return None
    count, length = values.shape
    ahead = int((columns - rows).max())
    is_shifted = ahead + count <= length < 2 * count
    latest = ahead + np.arange(count) if is_shifted else length - 1 - (values[:, ::-1] != 0).argmax(axis=1)
    lags = np.unique(latest[rows] - columns).tolist()
    if lags[-1] > LONGEST_LAG:
        return None
    weights = {lag: _diagonal(matrix, values, latest - lag, is_shifted, axes) for lag in lags}
    if is_shifted:
        return _shifted_sum(series, 0, weights, range(ahead, ahead + count), axes)
    # A first block may be short. Its missing entries have no weight, so any step will do for them.
    return sum(weight * series[np.maximum(latest - lag, 0)] for lag, weight in weights.items())


def _typical(matrix: Variable, axes: Any) -> NDArray[Any]:
    """Return a matrix at arbitrary values of its parameters, which show its zeros and its equal entries."""
    rng = np.random.default_rng(0)
    draws = [x for x in ancestors([matrix]) if is_draw(x) and is_tensor(x)]
    given = {x: rng.uniform(1.2, 1.8, axes.concrete.shape(x)).astype(x.dtype) for x in draws}
    return Concrete(given).value(matrix)


def _diagonal(
    matrix: Variable, values: NDArray[Any], columns: Positions, is_padded: bool, axes: Any
) -> Variable:
    """Return each row's entry in its column, as a column; if all are equal, one that serves for ever."""
    rows, early = np.arange(len(values)), columns < 0
    rows[early] = rows[-1]
    columns = np.where(early, columns[-1], columns)
    kept = ~early | is_padded  # zeros before the start may have any weight
    if kept.all() and np.ptp(values[rows, columns]) == 0:
        rows, columns, kept = rows[-1:], columns[-1:], kept[-1:]
    if axes.concrete.is_random(matrix):
        return (matrix[rows, columns] * kept)[:, None]
    return pt.constant(values[rows, columns] * kept)[:, None]

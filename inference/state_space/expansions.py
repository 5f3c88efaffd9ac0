"""Operations that mix times, rewritten as the slices and look-ups that their pattern of dependence amounts to.

Two patterns use only the present and the past.

- A *rearrangement*, such as a reshape, ``repeat`` or ``tile``, only moves entries. Running it on the
  entries' own positions shows where each comes from, so it is a look-up.
- A *band*, such as a convolution or a banded matrix, is ``out[i] = Σ_k w[i, k] x[latest[i] - k]``.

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
    if not rearranges(variable, axis, axes):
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


def spread_over_time(variable: Variable, axis: int, axes: Any, by_step: bool) -> Variable:
    """Return a rearrangement of something timeless as a look-up. ``by_step``, a cycle goes on for ever."""
    source = _source(variable, axes)
    indices = [
        _cyclic(origin, axis) if by_step else _index(origin) for origin in _origins(variable, source, axes)
    ]
    return source[tuple(indices)] if indices else pt.shape_padleft(source, variable.ndim)


def _source(variable: Variable, axes: Any) -> Variable:
    source = variable.owner.inputs[0]
    moves = Reshape | Repeat | DimShuffle | Alloc | SpecifyShape
    while source.owner and isinstance(source.owner.op, moves) and source not in axes.dims:
        source = source.owner.inputs[0]
    return source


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
    inner = varying[-1]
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
    values = _typical(matrix, axes)
    rows, columns = values.nonzero()
    if not rows.size or len(values) < 2:
        return None
    count, length = values.shape
    ahead = int((columns - rows).max())
    is_shifted = ahead + count <= length < 2 * count
    latest = ahead + np.arange(count) if is_shifted else length - 1 - (values[:, ::-1] != 0).argmax(axis=1)
    lags = np.unique(latest[rows] - columns).tolist()
    if lags[-1] > LONGEST_LAG or (not is_shifted and latest.min() < lags[-1]):
        return None
    weights = {lag: _diagonal(matrix, values, latest - lag, axes) for lag in lags}
    if is_shifted:
        total = _shifted_sum(series, 0, weights, range(ahead, ahead + count), axes)
    else:
        total = sum(weight * series[latest - lag] for lag, weight in weights.items())
    return total if axis == 0 else total.T


def _typical(matrix: Variable, axes: Any) -> NDArray[Any]:
    """Return a matrix at arbitrary values of its parameters, which show its zeros and its equal entries."""
    rng = np.random.default_rng(0)
    draws = [x for x in ancestors([matrix]) if is_draw(x) and is_tensor(x)]
    given = {x: rng.uniform(1.2, 1.8, axes.concrete.shape(x)).astype(x.dtype) for x in draws}
    return Concrete(given).value(matrix)


def _diagonal(matrix: Variable, values: NDArray[Any], columns: Positions, axes: Any) -> Variable:
    """Return each row's entry in its column, as a column; or one entry if all are equal, to serve for ever."""
    rows, columns = np.arange(len(values)), np.where(columns < 0, -1, columns)
    rows[columns < 0], columns[columns < 0] = (
        rows[-1],
        columns[-1],
    )  # these multiply the zeros before the start
    if np.ptp(values[rows, columns]) == 0:
        rows, columns = rows[-1:], columns[-1:]
    entries = matrix[rows, columns] if axes.concrete.is_random(matrix) else pt.constant(values[rows, columns])
    return entries[:, None]

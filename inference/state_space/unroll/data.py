"""Windows of data: inputs to be fed at each step."""

from dataclasses import replace
from typing import Any

import numpy as np
import pytensor.tensor as pt

from ...graph.nodes import Variable
from ..expansions import LONGEST_LAG
from ..feeds import Feed
from .unroller import At, RowsAt, Unroller


def step_input(unroller: Unroller, name: str, step: int, shape: tuple[int | None, ...]) -> Variable:
    if (name, step) not in unroller.reads:
        unroller.reads[name, step] = pt.tensor(name, dtype="float64", shape=shape)
    return unroller.reads[name, step]


def read(unroller: Unroller, data: Variable, axis: int, at: At) -> Variable:
    is_index = isinstance(at, RowsAt) and data is at.index
    name = _name(unroller, data, is_index)
    values = np.moveaxis(np.asarray(unroller.concrete.value(data), dtype=float), axis, 0)
    whole_numbers = np.dtype(data.dtype).kind != "f"
    if isinstance(at, RowsAt):
        index = _name(unroller, at.index, True)
        feed = Feed(name, values, axis, whole_numbers, index=index)
        step, shape = at.step, (None, *values.shape[1:])
        if data is not at.index:
            read(unroller, at.index, 0, at)
    else:
        # Data line up with the last step, whether they start late, as gaps do, or early, as lags do.
        early = len(values) - unroller.axes.steps
        feed = Feed(name, values[max(early, 0) :], axis, whole_numbers, first_step=max(-early, 0))
        step, shape = at - early, values.shape[1:]
        if early > LONGEST_LAG:
            unroller.refuse(misaligned(name))
        if early > 0:
            unroller.early_data[name] = unroller.blamed
        if step < 0:
            unroller.special_until(early - 1, at)
            return pt.constant(np.expand_dims(values[at], axis).astype(data.dtype))
    if step > unroller.step:
        unroller.refuse(
            f"it reads {name!r} ahead of the present step. Shift it beforehand, to one entry for each step"
        )
    if name.startswith("array ") and name not in unroller.feeds:
        shape_text, start = unroller.concrete.shape(data), np.array2string(values.ravel()[:3], precision=3)
        feed = replace(
            feed, plain=f"the NumPy array of shape {shape_text} in {unroller.blamed!r} that starts {start}"
        )
    known = unroller.feeds.setdefault(name, feed)
    if (known.index, known.values.shape) != (feed.index, feed.values.shape):
        unroller.refuse(f"{name!r} is tied to time in two different ways. Give each use its own pm.Data")
    value = step_input(unroller, name, step, shape).astype(data.dtype)
    return pt.expand_dims(value, axis) if isinstance(at, int) else pt.moveaxis(value, 0, axis)


def misaligned(name: str) -> str:
    """Say why data with entries to spare cannot be fed."""
    return (
        f"{name!r} has more entries than there are steps, and it is not clear which a new step would bring. "
        "Cut it beforehand, to one entry for each step"
    )


def constant(unroller: Unroller, variable: Variable, axis: int, at: At) -> Variable:
    """An array in the graph goes on for ever if it soon stops changing, and else ends with the data."""
    values = np.moveaxis(unroller.concrete.value(variable), axis, 0)
    changing = np.flatnonzero((values != values[-1]).reshape(len(values), -1).any(axis=1))
    settled = int(changing.max(initial=-1)) + 1
    if settled > (0 if isinstance(at, RowsAt) else max(min(2, len(values) - 2), 0)):
        if isinstance(at, int) and len(values) > unroller.axes.steps:
            return _part_of_array(unroller, variable, axis, at)
        return read(unroller, variable, axis, at)
    position = min(at, settled) if isinstance(at, int) else 0
    unroller.special_until(settled - 1, position)
    return pt.constant(np.expand_dims(values[position], axis), dtype=variable.dtype)


def _part_of_array(unroller: Unroller, array: Variable, axis: int, at: int) -> Variable:
    """Read a long array through a part of it that has this entry at this step. No stream ever feeds it."""
    steps, values = unroller.axes.steps, unroller.concrete.value(array)
    start = max(at - unroller.step, 0)
    if start + steps > values.shape[axis]:
        unroller.refuse("it reads past the end of an array. Give that an entry for each step")
    if (key := (array, axis, "from", start)) not in unroller.rewritten:
        unroller.rewritten[key] = pt.constant(values.take(range(start, start + steps), axis))
    return read(unroller, unroller.rewritten[key], axis, at - start)


def lagged(unroller: Unroller, variable: Variable, axis: int, at: Any, lag: int) -> Variable:
    """Return the window that rows read, ``lag`` entries before their step. No row can come before that."""
    if at.step >= lag:
        return unroller.window(variable, axis, at.step - lag)
    unroller.special_until(lag - 1, at.step)
    read(unroller, at.index, 0, at)
    index = unroller.feeds[unroller.data_names[at.index]]
    unroller.feeds[index.name] = replace(index, first_step=max(lag, index.first_step))
    return pt.ones(unroller.shape_at(variable, axis, 1), variable.dtype)


def row_count(unroller: Unroller, at: At) -> Any:
    return 1 if isinstance(at, int) else read(unroller, at.index, 0, at).shape[0]


def stretched(unroller: Unroller, variable: Variable, axis: int, at: At) -> Variable:
    """Return a window with an entry for every row, even if they are all the same."""
    return pt.broadcast_to(
        unroller.part(variable, axis, at), unroller.shape_at(variable, axis, row_count(unroller, at))
    )


def _name(unroller: Unroller, data: Variable, is_index: bool) -> str:
    """Name plain arrays so that no keyword can clash with them."""
    if data not in unroller.data_names:
        kind = "time index" if is_index else "array"
        taken = sum(name.startswith(kind) for name in unroller.data_names.values())
        unroller.data_names[data] = kind if is_index and not taken else f"{kind} {taken + 1}"
    return unroller.data_names[data]

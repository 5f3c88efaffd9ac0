"""A Gaussian walk on a slower clock than the steps, such as a weekly one that daily data index.

The model's own entries of such a walk are static parameters. Past the last of them it goes on as a state,
``beyond[t] = beyond[t - 1] + moved[t] * change[t]``, where ``moved`` says whether the index has passed to a
new entry and ``change`` is a fresh draw of the walk's increment.
"""

from contextlib import suppress

import pytensor.tensor as pt
from pytensor.compile.builders import OpFromGraph
from pytensor.scalar import Add, Identity, Mul
from pytensor.tensor.basic import Join
from pytensor.tensor.elemwise import DimShuffle, Elemwise
from pytensor.tensor.extra_ops import CumOp
from pytensor.tensor.random.basic import NormalRV

from ...graph.nodes import Variable
from .unroller import Unroller


def continued(
    unroller: Unroller, walk: Variable, axis: int, index: Variable, at: int
) -> tuple[Variable, Variable] | None:
    """If ``walk`` is such a walk, return it with one entry more, its latest, and this step's index into that.

    An index that skips a new entry, or goes back to one that has been left, is put out of range.
    """
    axes = unroller.axes
    is_slower = axes.concrete.is_random(walk) and axes.is_timeless(walk) and axes.recurs(walk, axis)
    is_fed = not axes.concrete.is_random(index) and index.ndim == 1 and axes.row_data(index)
    if not (is_slower and is_fed and unroller.continues_walks) or unroller.observing:
        return None
    with suppress(NotImplementedError):
        beyond, _, position = _beyond(unroller, walk, axis, index, at)
        own = unroller.whole(walk)
        latest = own[(slice(None),) * axis + (slice(-1, None),)] + beyond
        return pt.concatenate([own, latest], axis), position
    return None


def _beyond(unroller: Unroller, walk: Variable, axis: int, index: Variable, at: int) -> tuple[Variable, ...]:
    """Return how far the walk has gone past its own entries, the highest index so far, and the position."""
    if (key := (walk, index, at)) not in unroller.rewritten:
        length = unroller.concrete.shape(walk)[axis]
        change = _increment(unroller, walk, axis)
        past, reached, _ = _beyond(unroller, walk, axis, index, at - 1) if at else (0.0, length - 1, None)
        wanted = unroller.window(index, 0, at)
        beyond = past + pt.gt(wanted[0], reached) * change
        highest = pt.maximum(wanted[0], reached).astype("int64")
        is_latest = pt.eq(wanted, reached) | pt.eq(wanted, reached + 1)
        position = pt.switch(wanted < length, wanted + length * (wanted < 0), length + 1 - is_latest)
        unroller.special_until(0, at)
        unroller.born |= dict.fromkeys([beyond, highest, position], unroller.step)
        unroller.rewritten[key] = beyond, highest, position
    return unroller.rewritten[key]


def _increment(unroller: Unroller, walk: Variable, axis: int) -> Variable:
    """Return a fresh increment of a cumulative sum, which may be shifted and scaled."""
    node = walk.owner
    if node is None:
        raise NotImplementedError
    if isinstance(node.op, OpFromGraph):
        return _increment(unroller, unroller.concrete.inline(walk), axis)
    if isinstance(node.op, CumOp) and node.op.mode == "add" and (node.op.axis or 0) % walk.ndim == axis:
        return _fresh(unroller, node.inputs[0], axis)
    sources, scalar_op = unroller.axes.sources(walk, axis), getattr(node.op, "scalar_op", None)
    is_linear = isinstance(node.op, Elemwise) and isinstance(scalar_op, Add | Mul | Identity)
    if len(sources) != 1 or not (is_linear or isinstance(node.op, DimShuffle)):
        raise NotImplementedError
    ((place, source),) = sources.items()
    change = _increment(unroller, node.inputs[place], source)
    if isinstance(scalar_op, Add):
        return change
    return node.op(*(change if i == place else unroller.whole(x) for i, x in enumerate(node.inputs)))


def _fresh(unroller: Unroller, changes: Variable, axis: int) -> Variable:
    """Return one more entry of a sequence of independent normal draws, or of a function of each."""
    node = changes.owner
    if node is not None and isinstance(node.op, Join) and node.op.axis % changes.ndim == axis:
        return _fresh(unroller, node.inputs[-1], axis)
    if node is None or not isinstance(node.op, NormalRV | Elemwise | DimShuffle):
        raise NotImplementedError
    sources = unroller.axes.sources(changes, axis)
    inputs = [
        _fresh(unroller, x, sources[place]) if place in sources else unroller.whole(x)
        for place, x in enumerate(node.inputs)
    ]
    if not isinstance(node.op, NormalRV):
        return unroller.rebuild(changes, inputs)
    draw = unroller.rebuild(
        changes, [inputs[0], pt.as_tensor(unroller.shape_at(changes, axis, 1)), *inputs[2:]]
    )
    unroller.sites[draw], unroller.born[draw] = None, unroller.step  # it is no entry of any free variable
    return draw

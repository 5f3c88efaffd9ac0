"""Which step an entry of a log density belongs to, where the model slices time or sums over it."""

from collections.abc import Sequence
from enum import IntEnum
from functools import cache

import numpy as np
from numpy.typing import NDArray
from pytensor.compile.builders import OpFromGraph
from pytensor.compile.ops import ViewOp
from pytensor.graph.traversal import ancestors
from pytensor.scalar import Add, Cast, Identity, Mul, Neg, Sub, TrueDiv
from pytensor.tensor.elemwise import Elemwise
from pytensor.tensor.math import Sum
from pytensor.tensor.subtensor import AdvancedSubtensor, Subtensor

from ..graph.nodes import Variable, is_real
from .axes import TIME, Axes


class Extent(IntEnum):
    """How a slice of time would change if the model had more steps."""

    FIXED = 0  # as in [:80]
    OPEN = 1  # as in [1:] and [::3]
    FROM_THE_END = 2  # as in [:-1] and [-4:]


type Timing = tuple[NDArray[np.int64], Extent]


def latest_steps(tensors: Sequence[Variable], axis: int, axes: Axes) -> Timing:
    """Return the latest step that each entry reads in any of ``tensors``, and the extent of that slice.

    A series that is not a slice ends at the last step.
    """

    @cache
    def timing(variable: Variable, axis: int) -> Timing:
        node, length = variable.owner, axes.concrete.shape(variable)[axis]
        to_the_end = np.arange(axes.steps - length, axes.steps), Extent.OPEN
        if node is None or length >= axes.steps:
            return to_the_end
        if isinstance(node.op, OpFromGraph):
            return timing(axes.concrete.inline(variable), axis)
        if (plain := axes.expanded(variable, axis)) is not None:
            return timing(plain, axis)
        if isinstance(node.op, Subtensor | AdvancedSubtensor):
            indexing = axes.indexing(node)
            if (source := indexing.result_axes[axis]) >= 0:
                (steps, extent), index = timing(node.inputs[0], source), indexing.indices[source]
                return steps[axes.positions(index, len(steps))], _extent(index, extent, axes)
        try:
            sources = [(node.inputs[position], a) for position, a in axes.sources(variable, axis).items()]
        except NotImplementedError:
            return to_the_end
        return latest(sources) or to_the_end

    def latest(sources: list[tuple[Variable, int]]) -> Timing | None:
        found = [timing(*source) for source in sources if axes.clock(*source) is TIME]
        if not found:
            return None
        _, extent = max((steps.sum(), extent) for steps, extent in found)  # that of the latest slice
        return np.stack([steps for steps, _ in found]).max(axis=0), extent

    steps, extent = latest([(tensor, axis) for tensor in tensors]) or timing(tensors[0], axis)
    return np.maximum(steps, 0), extent


def _extent(index: slice, whole: Extent, axes: Axes) -> Extent:
    if whole is not Extent.OPEN:
        return whole
    if any(bound is not None and axes.concrete.value(bound) < 0 for bound in (index.start, index.stop)):
        return Extent.FROM_THE_END
    return Extent.OPEN if index.stop is None else Extent.FIXED


def has_open_mask(density: Variable, axes: Axes) -> bool:
    """Whether a mask picks steps in a way that does not say if it would pick later ones, as weekdays do."""
    for variable in ancestors([density]):
        if variable.owner and isinstance(variable.owner.op, AdvancedSubtensor):
            for index in variable.owner.inputs[1:]:
                is_mask = getattr(index, "dtype", "") == "bool" and not axes.concrete.is_random(index)
                if is_mask and axes.concrete.shape(index) == (axes.steps,):
                    picked = np.flatnonzero(axes.concrete.value(index))
                    if (np.diff(picked) > 1).any() or axes.steps - 1 in picked:
                        return True
    return False


def summands_in_time(total: Variable, axes: Axes) -> list[Variable]:
    """Undo sums over time: return tensors whose entries add up to those of ``total``."""
    node = total.owner
    if node is None or axes.clocks(total):
        return [total]
    # Arithmetic is undone on scalars alone, since broadcasting would count a summand several times.
    op, parts = node.op.scalar_op if isinstance(node.op, Elemwise) and not total.ndim else None, [total]
    if isinstance(node.op, Sum | ViewOp) or (isinstance(op, Identity | Cast) and is_real(total)):
        parts = summands_in_time(node.inputs[0], axes)
    elif isinstance(op, Add | Sub | Neg):
        *added, last = (summands_in_time(parent, axes) for parent in node.inputs)
        parts = [x for some in added for x in some] + [x if isinstance(op, Add) else -x for x in last]
    elif isinstance(op, Mul | TrueDiv):
        inner = [summands_in_time(parent, axes) for parent in node.inputs]
        summed = [place for place, some in enumerate(inner) if any(map(axes.clocks, some))]
        if len(summed) == 1 and (isinstance(op, Mul) or summed == [0]):
            (place,) = summed
            parts = [node.op(*node.inputs[:place], x, *node.inputs[place + 1 :]) for x in inner[place]]
    return parts if any(map(axes.clocks, parts)) else [total]

"""Which step an entry of a log density belongs to, where the model slices time or sums over it."""

from functools import cache

import numpy as np
from numpy.typing import NDArray
from pytensor.compile.builders import OpFromGraph
from pytensor.compile.ops import ViewOp
from pytensor.scalar import Add, Cast, Identity, Mul, Neg, Sub, TrueDiv
from pytensor.tensor.elemwise import Elemwise
from pytensor.tensor.math import Sum
from pytensor.tensor.subtensor import AdvancedSubtensor, Subtensor

from ..graph.nodes import Variable
from .axes import TIME, Axes


def latest_steps(density: Variable, axis: int, axes: Axes) -> NDArray[np.int64]:
    """Return the latest step that each entry reads. A series that is not a slice ends at the last step."""

    @cache
    def steps(variable: Variable, axis: int) -> NDArray[np.int64]:
        node, length = variable.owner, axes.concrete.shape(variable)[axis]
        to_the_end = np.arange(axes.steps - length, axes.steps)
        if node is None or length >= axes.steps:
            return to_the_end
        if isinstance(node.op, OpFromGraph):
            return steps(axes.concrete.inline(variable), axis)
        if isinstance(node.op, Subtensor | AdvancedSubtensor):
            indexing = axes.indexing(node)
            if (source := indexing.result_axes[axis]) >= 0:
                whole = steps(node.inputs[0], source)
                return whole[axes.positions(indexing.indices[source], len(whole))]
        try:
            sources = [(node.inputs[position], a) for position, a in axes.sources(variable, axis).items()]
        except NotImplementedError:
            return to_the_end
        found = [steps(*source) for source in sources if axes.clock(*source) is TIME]
        return np.max(found, axis=0) if found else to_the_end

    return np.maximum(steps(density, axis), 0)


def summands_in_time(total: Variable, axes: Axes) -> list[Variable]:
    """Undo sums over time: return tensors whose entries add up to those of ``total``."""
    node = total.owner
    if node is None or axes.clocks(total):
        return [total]
    # Arithmetic is undone on scalars alone, since broadcasting would count a summand several times.
    op, parts = node.op.scalar_op if isinstance(node.op, Elemwise) and not total.ndim else None, [total]
    if isinstance(node.op, Sum | ViewOp) or (isinstance(op, Identity | Cast) and total.dtype == "float64"):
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

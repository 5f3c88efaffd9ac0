"""Windows that ask for their own past: cumulative sums and ``scan``."""

from typing import Any

from pytensor.scalar import Add, Mul, Sub, TrueDiv
from pytensor.tensor.extra_ops import CumOp
from pytensor.tensor.random.type import RandomType
from pytensor.tensor.subtensor import IncSubtensor

from ...graph.nodes import Variable, is_draw, is_tensor
from .indexing import early
from .pointwise import pointwise
from .unroller import Unroller


def summed(unroller: Unroller, variable: Variable, axis: int, at: int) -> Variable:
    if at == 0:
        unroller.special_until(0, at)
        cumulative = isinstance(variable.owner.op, CumOp)
        result = (
            unroller.part(variable.owner.inputs[0], axis, 0)
            if cumulative
            else pointwise(unroller, variable, axis, 0)
        )
        result = result if result in unroller.born else result.copy()
    else:
        past, change = unroller.window(variable, axis, at - 1), _change(unroller, variable, axis, at)
        result = past * change if getattr(variable.owner.op, "mode", None) == "mul" else past + change
    unroller.born.setdefault(
        result, unroller.step
    )  # even a sum of data alone, or each step would redo it all
    return result


def _moving_input(unroller: Unroller, variable: Variable, axis: int) -> int | None:
    """If ``variable`` is ``a + b * cumsum(...)`` with fixed ``a`` and ``b``, say which input moves."""
    node = variable.owner
    if not isinstance(getattr(node.op, "scalar_op", None), Add | Sub | Mul | TrueDiv):
        return None
    moving = list(unroller.axes.sources(variable, axis))
    if len(moving) != 1 or (isinstance(node.op.scalar_op, Sub | TrueDiv) and moving != [0]):
        return None
    inner = node.inputs[moving[0]]
    if (
        inner.owner is None
        or inner in unroller.axes.dims
        or unroller.concrete.shape(inner) != unroller.concrete.shape(variable)
    ):
        return None
    op = inner.owner.op
    summed = isinstance(op, CumOp) and op.mode == "add" and (op.axis or 0) % inner.ndim == axis
    return moving[0] if summed or _moving_input(unroller, inner, axis) is not None else None


def is_scaled_sum(unroller: Unroller, variable: Variable, axis: int) -> bool:
    """Whether to carry ``start + scale * cumsum(z)`` itself, so that a new ``scale`` does not move it."""
    moving = _moving_input(unroller, variable, axis)
    return moving is not None and any(
        is_scaled_sum(unroller, parent, axis) if position == moving else unroller.concrete.is_random(parent)
        for position, parent in enumerate(variable.owner.inputs)
    )


def _change(unroller: Unroller, variable: Variable, axis: int, at: int) -> Variable:
    node, moving = variable.owner, _moving_input(unroller, variable, axis)
    if moving is None:
        return unroller.part(node.inputs[0], axis, at)
    change = _change(unroller, node.inputs[moving], axis, at)
    if isinstance(node.op.scalar_op, Add | Sub):
        return change
    return node.op(
        *(change if i == moving else unroller.whole(parent) for i, parent in enumerate(node.inputs))
    )


def scanned(unroller: Unroller, variable: Variable, axis: int, at: int) -> Variable:
    node, op, info = variable.owner, variable.owner.op, variable.owner.op.info
    if axis != 0 or info.as_while or info.n_mit_mot:
        unroller.refuse(
            "it uses a loop that does not simply step through time. Use a scan of one iteration a "
            "step, with any sub-steps in a Python loop"
        )
    taps = [*info.mit_sot_in_slices, *info.sit_sot_in_slices]
    depth = -min(taps[variable.index]) if variable.index < len(taps) else 0
    if at < depth:  # a recurrent output begins with its initial values
        unroller.special_until(depth - 1, at)
        return early(unroller, _initial_values(node.inputs[1 + info.n_seqs + variable.index]), 0, at)
    iteration = at - depth
    if (node, iteration) not in unroller.iterations:
        carried = op.outer_untraced_sit_sot(node.inputs)
        if not all(isinstance(state.type, RandomType) for state in carried):
            unroller.refuse(
                "its loop carries a value that it does not return. List that value in the scan's outputs_info"
            )
        inputs = [unroller.part(sequence, 0, iteration)[0] for sequence in op.outer_seqs(node.inputs)]
        for output, lags in zip(node.outputs, taps, strict=False):
            inputs += [unroller.window(output, 0, iteration - min(lags) + lag)[0] for lag in lags]
        inputs += [unroller.whole(fixed) for fixed in (*carried, *op.outer_non_seqs(node.inputs))]
        unroller.iterations[node, iteration] = dict(enumerate(_iterate(unroller, op, inputs)))
    result = unroller.iterations[node, iteration][variable.index][None]
    unroller.born[result] = unroller.step
    return result


def _iterate(unroller: Unroller, op: Any, inputs: list[Variable]) -> list[Variable]:
    known = dict(zip(op.inner_inputs, inputs, strict=True))
    for node in op.fgraph.toposort():
        parents = [
            unroller.whole(p) if isinstance(p.type, RandomType) else known.get(p, p) for p in node.inputs
        ]
        outputs = node.op.make_node(*parents).outputs
        known.update(zip(node.outputs, outputs, strict=True))
        for output in filter(is_tensor, filter(is_draw, outputs)):
            unroller.note_site(output)
    return [known.get(output, output) for output in op.inner_outputs]


def _initial_values(buffer: Variable) -> Variable:
    """A scan keeps each recurrent output in an empty buffer whose start is set to the initial values."""
    while not isinstance(buffer.owner.op, IncSubtensor):
        buffer = buffer.owner.inputs[0]
    return buffer.owner.inputs[1]

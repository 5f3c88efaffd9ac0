"""Which rule gives the window of each operation."""

from pymc.logprob.utils import CheckParameterValue
from pytensor.compile.builders import OpFromGraph
from pytensor.compile.ops import ViewOp
from pytensor.raise_op import CheckAndRaise
from pytensor.scan.op import Scan
from pytensor.tensor.basic import ARange, Join
from pytensor.tensor.elemwise import Elemwise
from pytensor.tensor.extra_ops import CumOp
from pytensor.tensor.shape import SpecifyShape
from pytensor.tensor.signal.conv import Convolve1d
from pytensor.tensor.special import LogSoftmax, LogSumExp, Softmax
from pytensor.tensor.subtensor import AdvancedIncSubtensor, AdvancedSubtensor, IncSubtensor, Subtensor

from ...graph.nodes import Variable
from ..expansions import core_op, rearranges, spread_over_time
from ..feeds import STEP_NUMBER
from .data import constant, read, step_input
from .indexing import assigned, gathered, joined, sliced
from .pointwise import checked, composite, pointwise
from .recursion import is_scaled_sum, scanned, summed
from .unroller import At, RowsAt, Unroller


def apply_rule(unroller: Unroller, variable: Variable, axis: int, at: At) -> Variable:
    node = variable.owner
    if variable in unroller.data_names:
        return read(unroller, variable, axis, at)
    if node is None:
        return constant(unroller, variable, axis, at)
    op = node.op
    along = isinstance(op, CumOp | Join) and (op.axis or 0) % variable.ndim == axis
    if isinstance(op, Scan) or along:
        if isinstance(at, RowsAt):
            unroller.refuse(
                "it accumulates over rows. Accumulate over time, and then index by each row's step"
            )
        rule = scanned if isinstance(op, Scan) else joined if isinstance(op, Join) else summed
        return rule(unroller, variable, axis, at)
    if (plain := _expanded(unroller, variable, axis, at)) is not None:
        return unroller.part(plain, axis, at)
    match op:
        case Elemwise() if isinstance(at, int) and is_scaled_sum(unroller, variable, axis):
            return summed(unroller, variable, axis, at)
        case CheckParameterValue():
            return checked(unroller, variable, axis, at)
        case SpecifyShape() | CheckAndRaise() | ViewOp():
            return unroller.part(node.inputs[0], axis, at)
        case Subtensor():
            indexing = unroller.axes.indexing(node)
            return sliced(unroller, node.inputs[0], indexing, indexing.result_axes[axis], at)
        case AdvancedSubtensor():
            return gathered(unroller, variable, axis, at)
        case IncSubtensor() | AdvancedIncSubtensor():
            return assigned(unroller, variable, axis, at)
        case ARange() if isinstance(at, int):
            start, _, stride = (unroller.whole(bound) for bound in node.inputs)
            number = step_input(unroller, STEP_NUMBER, unroller.step, ()) + (at - unroller.step)
            return (start + stride * number)[None].astype(variable.dtype)
        case OpFromGraph() if not isinstance(op, Softmax | LogSoftmax | LogSumExp):
            return composite(unroller, variable, axis, at)
    return pointwise(unroller, variable, axis, at)


def _expanded(unroller: Unroller, variable: Variable, axis: int, at: At) -> Variable | None:
    axes = unroller.axes
    plain = axes.expanded(variable, axis)
    if plain is None and rearranges(variable, axis, axes) and axes.is_timeless(variable):
        key = variable, axis, isinstance(at, int)
        if key not in unroller.rewritten:
            unroller.rewritten[key] = spread_over_time(variable, axis, axes, isinstance(at, int))
        return unroller.rewritten[key]
    if plain is not None and isinstance(core_op(variable), Convolve1d) and isinstance(at, int):
        spare = unroller.concrete.shape(plain)[axis] - axes.steps
        if at > unroller.step + max(spare, 0):
            unroller.refuse("its convolution reads the future. Keep the first entries of mode='full'")
    return plain

"""Windows of operations that treat each time alike: most just pass the question on to their inputs."""

from functools import partial

import numpy as np
import pytensor.tensor as pt
from pymc.distributions.custom import CustomSymbolicDistRV
from pymc.distributions.distribution import DiracDeltaRV
from pymc.distributions.shape_utils import change_dist_size
from pytensor.graph.traversal import ancestors
from pytensor.tensor.basic import Alloc, Join
from pytensor.tensor.elemwise import DimShuffle, Elemwise
from pytensor.tensor.random.op import RandomVariable
from pytensor.tensor.shape import Reshape

from ...graph.nodes import Variable, bound, is_draw, is_tensor
from ..validity import conditions, valid_inputs
from .data import row_count, stretched
from .unroller import At, RowsAt, Unroller


def pointwise(unroller: Unroller, variable: Variable, axis: int, at: At) -> Variable:
    node, op = variable.owner, variable.owner.op
    sources = unroller.axes.sources(variable, axis)
    part = partial(stretched, unroller) if isinstance(op, Join) else unroller.window
    inputs = [
        part(parent, sources[position], at) if position in sources else unroller.whole(parent)
        for position, parent in enumerate(node.inputs)
    ]
    if isinstance(op, Alloc | Reshape):
        length = 1 if not sources or inputs[0].type.broadcastable[sources[0]] else row_count(unroller, at)
        resize = pt.broadcast_to if isinstance(op, Alloc) else pt.reshape
        return resize(inputs[0], unroller.shape_at(variable, axis, length))
    if isinstance(op, RandomVariable):
        size = unroller.shape_at(variable, axis, row_count(unroller, at))[: variable.ndim - op.ndim_supp]
        return unroller.note_site(unroller.rebuild(variable, [inputs[0], pt.as_tensor(size), *inputs[2:]]))
    if not sources and not isinstance(op, Elemwise | DimShuffle):
        unroller.refuse(
            f"{op} cannot be computed one step at a time. Write it as a scan, or compute it "
            "beforehand as pm.Data"
        )
    return unroller.rebuild(variable, inputs)


def composite(unroller: Unroller, variable: Variable, axis: int, at: At) -> Variable:
    node = variable.owner
    batch = variable.ndim - (getattr(node.op, "ndim_supp", None) or 0)
    predefined = is_draw(variable) and not isinstance(node.op, CustomSymbolicDistRV | DiracDeltaRV)
    if (
        predefined
        and axis < batch
        and isinstance(at, int)
        and not any(map(partial(_varies, unroller), node.inputs))
    ):
        # The same distribution at every time, such as a mixture of innovations: keep it, and its density.
        draw = change_dist_size(variable, unroller.shape_at(variable, axis, 1)[:batch])
        return unroller.note_site(
            unroller.rebuild(draw, [_component(unroller, p) for p in draw.owner.inputs])
        )
    if variable not in unroller.rewritten:
        inputs = valid_inputs(variable) if predefined and not unroller.observing else node.inputs
        is_same = inputs == node.inputs
        unroller.rewritten[variable] = (
            unroller.concrete.inline(variable) if is_same else bound(node, inputs)[variable.index]
        )
    return unroller.window(unroller.rewritten[variable], axis, at)


def _varies(unroller: Unroller, parameter: Variable) -> bool:
    if is_draw(parameter) and parameter not in unroller.free:
        return is_tensor(parameter) and any(map(partial(_varies, unroller), parameter.owner.inputs))
    return is_tensor(parameter) and not unroller.axes.is_timeless(parameter)


def _component(unroller: Unroller, parameter: Variable) -> Variable:
    if is_tensor(parameter) and is_draw(parameter) and parameter not in unroller.free:
        return unroller.rebuild(
            parameter, [_component(unroller, parent) for parent in parameter.owner.inputs]
        )
    return unroller.whole(parameter)


def checked(unroller: Unroller, variable: Variable, axis: int, at: At) -> Variable:
    """PyMC tests a parameter at all times together. Here it fails only in its own step and particle."""
    result = unroller.part(variable.owner.inputs[0], axis, at)
    length = unroller.concrete.shape(variable)[axis]
    for condition in conditions(variable.owner):
        along = [a for a, size in enumerate(unroller.concrete.shape(condition)) if size == length]
        along = [a for a in along if unroller.axes.clock(condition, a) is not None] or along
        timeless = unroller.axes.is_timeless(condition) and not _reads_rows(unroller, condition, at)
        holds = (
            unroller.part(condition, along[0], at) if along and not timeless else unroller.whole(condition)
        )
        # Entry by entry where it can be, or each unit of a panel would repeat the checks of all the others.
        is_aligned = holds.type.shape == result.type.shape and None not in holds.type.shape
        result = pt.switch(holds if is_aligned else holds.all(), result, -np.inf)
    return result


def _reads_rows(unroller: Unroller, variable: Variable, at: At) -> bool:
    rows = isinstance(at, RowsAt) and unroller.concrete.shape(at.index)[0]
    return any(v in unroller.data_names and rows in unroller.concrete.shape(v) for v in ancestors([variable]))

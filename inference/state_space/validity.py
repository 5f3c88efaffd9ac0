"""Make a draw NaN where PyMC's density rules its parameters out, so that its particle loses its weight.

A formula for a draw would take a negative scale or crossed bounds, and give a number. The conditions are
those of the distribution's own log density, and include their boundary: a scale of zero draws a constant.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.custom import CustomDistRV, CustomSymbolicDistRV
from pymc.logprob.abstract import _logprob
from pymc.logprob.utils import CheckParameterValue
from pytensor.graph.basic import Constant
from pytensor.graph.traversal import ancestors
from pytensor.scalar import AND, GT, LT
from pytensor.tensor.basic import MakeVector, ScalarFromTensor
from pytensor.tensor.math import All
from pytensor.tensor.random.basic import LogNormalRV, NormalRV

from ..graph.nodes import Variable, is_draw, is_tensor, substitute
from .observations import NO_DENSITY

_CHECKED_AS_DRAWN = NormalRV | LogNormalRV | pm.StudentT.rv_type


def conditions(check: Any) -> Iterator[Variable]:
    """Yield the conditions of one of PyMC's checks, entry by entry as they were before it joined them."""
    pending = list(check.inputs[1:])
    while pending:
        condition = pending.pop()
        if condition.owner and isinstance(condition.owner.op, All | MakeVector | ScalarFromTensor):
            pending += condition.owner.inputs
        else:
            yield pt.as_tensor(condition)


def valid_inputs(draw: Variable) -> list[Variable]:
    """Return the inputs of a draw, with NaN for the entries of its parameters that are invalid."""
    node, op = draw.owner, draw.owner.op
    inputs = list(node.inputs)
    if getattr(op, "ndim_supp", None) != 0 or not draw.dtype.startswith("float"):
        return inputs
    if isinstance(op, _CHECKED_AS_DRAWN | CustomDistRV | CustomSymbolicDistRV):
        return inputs
    stand_ins = {
        place: x.type()
        for place, x in enumerate(inputs)
        if is_tensor(x) and x.dtype.startswith("float") and not isinstance(x, Constant)
    }
    value = draw.type()
    try:
        density = _logprob(op, (value,), *(stand_ins.get(place, x) for place, x in enumerate(inputs)))
    except (*NO_DENSITY, AttributeError):  # its density needs its components, which have checks of their own
        return inputs
    given = {stand_in: inputs[place] for place, stand_in in stand_ins.items()}
    checks = [
        v.owner for v in ancestors([density]) if v.owner and isinstance(v.owner.op, CheckParameterValue)
    ]
    for condition in (condition for check in checks for condition in conditions(check)):
        read = set(ancestors([condition]))
        places = [place for place, stand_in in stand_ins.items() if stand_in in read]
        if places and value not in read and not any(map(is_draw, read)):
            (holds,) = substitute([_with_boundary(condition)], given)
            for place in places:
                if holds.ndim <= inputs[place].ndim:
                    inputs[place] = pt.switch(holds, inputs[place], np.nan).astype(inputs[place].dtype)
    return inputs


def _with_boundary(condition: Variable) -> Variable:
    node = condition.owner
    match getattr(node and node.op, "scalar_op", None):
        case GT():
            return pt.ge(*node.inputs)
        case LT():
            return pt.le(*node.inputs)
        case AND():
            return pt.and_(*map(_with_boundary, node.inputs))
    return condition

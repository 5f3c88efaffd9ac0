"""Distributions and transforms that PyMC takes and a filter cannot."""

from collections.abc import Container
from contextlib import suppress
from typing import Any

import numpy as np
import pytensor.scalar as ps
from pymc.distributions.censored import CensoredRV
from pymc.distributions.custom import CustomSymbolicDistRV
from pymc.distributions.distribution import DiracDeltaRV
from pymc.distributions.mixture import _HurdleRV
from pymc.distributions.simulator import SimulatorRV
from pymc.distributions.transforms import _default_transform
from pymc.logprob.transforms import CircularTransform
from pymc.variational.minibatch_rv import MinibatchRandomVariable
from pytensor.graph.traversal import ancestors
from pytensor.tensor.random.op import RandomVariable

from ..errors import UnfilterableModelError
from ..graph.concrete import Concrete
from ..graph.nodes import Variable, is_draw, is_real, is_tensor
from .observations import restricting_transforms


def check_distributions(model: Any) -> None:
    """Refuse a model unless its priors can be drawn from and its likelihoods can be computed."""
    named = set(model.named_vars.values())
    transforms = restricting_transforms(model)
    for variable in model.basic_RVs:
        if isinstance(variable.owner.op, SimulatorRV):
            reason = "it has a simulator in place of a log density. Use a distribution that has one"
        elif isinstance(variable.owner.op, MinibatchRandomVariable):
            reason = (
                "total_size scales its density for minibatches, and a filter takes each observation once. "
                "Leave that out, or weight the density in a Potential"
            )
        elif variable in transforms and _changes_the_measure(variable, transforms[variable]):
            reason = (
                f"its transform {transforms[variable].name!r} gives it a prior that no draws follow. "
                "Declare a distribution with that support, such as Dirichlet, ZeroSumNormal or VonMises"
            )
        elif variable in model.free_RVs and not _can_be_drawn(variable, named):
            reason = "particles start as draws from the prior, which gives none. Use a proper distribution"
        else:
            continue
        raise UnfilterableModelError(f"Cannot filter {variable.name!r}: {reason}.")


def _changes_the_measure(variable: Variable, transform: Any) -> bool:
    """Whether a transform does more than rule values out: it wraps them, or takes a dimension away."""
    inputs = variable.owner.inputs
    default = _default_transform(variable.owner.op, variable)
    usual = variable if default is None else default.forward(variable, *inputs)
    parts = [
        part for part in getattr(transform, "transform_list", [transform]) if type(part) is not type(default)
    ]
    wraps = any(isinstance(part, CircularTransform) for part in parts)
    return wraps or Concrete().shape(transform.forward(variable, *inputs)) != Concrete().shape(usual)


def has_atoms(prior: Variable) -> bool:
    """Whether a distribution of floats puts mass on single values, as a censored one does."""
    op = prior.owner.op
    if not is_real(prior) or isinstance(op, RandomVariable):
        return False
    if isinstance(op, CensoredRV | DiracDeltaRV | _HurdleRV):
        return True
    if not isinstance(op, CustomSymbolicDistRV):
        components = [x for x in prior.owner.inputs if is_tensor(x) and is_draw(x)]
        return any(not is_real(x) or has_atoms(x) for x in components)
    concrete = Concrete()
    inside = [v for v in ancestors([concrete.inline(prior)], prior.owner.inputs) if v.owner and is_tensor(v)]
    return any(
        has_atoms(v) if is_draw(v) else concrete.is_random(v) and _flattens(v.owner.op)
        for v in inside
        if v not in prior.owner.inputs
    )


def _flattens(op: Any) -> bool:
    return isinstance(getattr(op, "scalar_op", None), ps.Clip | ps.Floor | ps.Ceil | ps.RoundHalfToEven)


def _can_be_drawn(variable: Variable, named: Container[Variable]) -> bool:
    node = variable.owner
    if not isinstance(node.op, RandomVariable):
        components = [x for x in node.inputs if is_tensor(x) and is_draw(x) and x not in named]
        return all(_can_be_drawn(component, named) for component in components)
    shapes = [Concrete().shape(parameter) for parameter in node.op.dist_params(node)]
    ones = [
        np.ones(shape[len(shape) - core :]) for shape, core in zip(shapes, node.op.ndims_params, strict=True)
    ]
    with suppress(Exception):  # these parameters may be invalid, which shows that it tried to draw
        try:
            node.op.rng_fn(np.random.default_rng(0), *ones, None)
        except NotImplementedError:
            return False
    return True

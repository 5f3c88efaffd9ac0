"""Distributions that NUTS can work with and a filter cannot."""

from collections.abc import Container
from contextlib import suppress
from typing import Any

import numpy as np
from pymc.distributions.simulator import SimulatorRV
from pytensor.tensor.random.op import RandomVariable

from ..errors import UnfilterableModelError
from ..graph.concrete import Concrete
from ..graph.nodes import Variable, is_draw, is_tensor


def check_distributions(model: Any) -> None:
    """Refuse a model unless its priors can be drawn from and its likelihoods can be computed."""
    named = set(model.named_vars.values())
    for variable in model.basic_RVs:
        if isinstance(variable.owner.op, SimulatorRV):
            reason = "it has a simulator in place of a log density. Use a distribution that has one"
        elif variable in model.free_RVs and not _can_be_drawn(variable, named):
            reason = "particles start as draws from the prior, which gives none. Use a proper distribution"
        else:
            continue
        raise UnfilterableModelError(f"Cannot filter {variable.name!r}: {reason}.")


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

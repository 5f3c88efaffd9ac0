"""Rewrite a model that uses ``pymc.dims`` as one of plain tensors."""

from typing import Any

import pymc as pm
import pytensor.tensor as pt
from pymc.distributions import transforms
from pytensor.graph.rewriting.basic import in2out
from pytensor.graph.rewriting.utils import rewrite_graph
from pytensor.graph.traversal import ancestors
from pytensor.tensor.random.rewriting.basic import local_dimshuffle_rv_lift

from ..errors import UnfilterableModelError
from ..graph.nodes import Variable, is_draw, is_tensor, substitute

_TRANSFORMS = {"log": transforms.log, "logodds": transforms.logodds, "ordered": transforms.ordered}


def without_named_tensors(model: Any) -> Any:
    """Return ``model``, or if its tensors have named dimensions, a copy with the same names and density."""
    if not any(hasattr(v.type, "dims") for v in ancestors(list(model.named_vars.values()))):
        return model
    from pytensor.xtensor import as_xtensor  # which warns that it is experimental

    plain, done = pm.Model(model=None), dict[Variable, Variable]()
    for dim, labels in model.coords.items():
        plain.add_coord(dim, labels, length=None if labels else int(model.dim_lengths[dim].eval()))
    done |= {model.dim_lengths[dim]: plain.dim_lengths[dim] for dim in model.coords}

    def lowered(variable: Variable) -> Variable:
        stand_ins = {old: new.type() for old, new in done.items()}
        inputs = {
            old: x if is_tensor(old) else as_xtensor(x, dims=old.type.dims) for old, x in stand_ins.items()
        }
        (graph,) = substitute([variable if is_tensor(variable) else variable.values], inputs)
        graph = rewrite_graph(graph, include=("lower_xtensor", "canonicalize"), clone=True)
        graph = rewrite_graph(graph, include=(), custom_rewrite=in2out(local_dimshuffle_rv_lift), clone=True)
        return substitute([graph], {x: done[old] for old, x in stand_ins.items()})[0]

    for name, variable in model.named_vars.items():
        dims = model.named_vars_to_dims.get(name)
        if variable in model.data_vars:
            done[variable] = pm.Data(name, variable.get_value(), dims=dims, model=plain)
            continue
        graph = lowered(variable)
        if variable in model.deterministics or variable in model.potentials:
            declare = pm.Deterministic if variable in model.deterministics else pm.Potential
            done[variable] = declare(name, graph, dims=dims, model=plain)
        elif not is_draw(graph):
            raise UnfilterableModelError(
                f"Cannot filter {name!r}: pymc.dims gives it no plain form. Use an ordinary "
                "distribution and dims=."
            )
        elif variable in model.observed_RVs:
            value = model.rvs_to_values[variable]
            observed = pt.as_tensor(lowered(value))
            if not any(v in model.data_vars for v in ancestors([value])):
                observed = observed.eval(mode="FAST_COMPILE")
            done[variable] = plain.register_rv(graph, name, observed=observed, dims=dims)
        else:
            transform = model.rvs_to_transforms[variable]
            own = transform if is_tensor(variable) else _TRANSFORMS.get(getattr(transform, "name", ""))
            chosen = {} if own is None else {"default_transform": own}
            done[variable] = plain.register_rv(graph, name, dims=dims, **chosen)
    return plain

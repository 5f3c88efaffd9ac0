"""The same model, knowing only the data up to some step."""

from dataclasses import replace
from functools import partial
from typing import Any

import cloudpickle
import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.shape_utils import change_dist_size

from ..graph.concrete import Concrete
from ..state_space.axes import Axes
from ..state_space.observations import is_recursive, likelihood_term, parameters_of
from ..state_space.space import StateSpace
from ..state_space.terms import Term, find_terms


def up_to(model: pm.Model, space: StateSpace, last: int) -> pm.Model | None:
    """Return a copy of ``model``, whose steps are ``space``, with no likelihood after step ``last``.

    The copy ends at that step if the model's shapes follow from its dims and data. If they are written in as
    numbers it keeps its length, and the later steps are left to their prior. The result is None where that
    will not do: a centred walk of unknown scale is then a funnel, and an observed series whose density is
    one sum cannot be masked.
    """
    if last == space.steps - 1 and not any(
        np.isnan(feed.values).any() for feed in space.feeds.by_name.values()
    ):
        return model
    if space.time_dim in model.coords and not any(feed.plain for feed in space.feeds.by_name.values()):
        shortened, terms, data = _open(model, space)
        terms = [_resizable(shortened, term) for term in terms]
        for holder, name in data.items():
            if name in space.feeds.by_name:
                kept = np.flatnonzero(space.feeds.steps_of(name) <= last)
                _cut(shortened, holder, space.feeds.by_name[name].axis, kept)
        labels = model.coords[space.time_dim]
        shortened.set_dim(space.time_dim, last + 1, None if labels is None else labels[: last + 1])
        if _is_consistent(shortened, space, terms, last):
            return _close(shortened, {term.name: term.density for term in terms})

    masked, terms, _ = _open(model, space)
    is_funnel = last < space.steps - 1 and any(map(partial(_is_centred_walk, model), model.free_RVs))
    if is_funnel or any(term.recursive and term.density.ndim < term.value.ndim for term in terms):
        return None
    return _close(masked, {term.name: _until(term, last) for term in terms})


def _open(model: pm.Model, space: StateSpace) -> tuple[pm.Model, list[Term], dict[Any, str]]:
    copy = cloudpickle.loads(cloudpickle.dumps(model))  # Model.copy refuses a model with initial values
    data = {holder: holder.name for holder in copy.data_vars}
    with pm.Model(model=None):
        terms = find_terms(copy, Axes(copy, space.time_dim, space.steps, Concrete()), data)
    for part in (part for term in terms if term.observation for part in term.observation.parts):
        for group in copy.observed_RVs, copy.free_RVs, copy.deterministics:
            if part in group:
                list.remove(group, part)
    list.clear(copy.potentials)
    return copy, [term for term in terms if not term.implied], data


def _resizable(model: pm.Model, term: Term) -> Term:
    """An observed variable without dims has the length of its data written in. Let it follow the data."""
    if term.observation is None or term.recursive:
        return term
    distribution = term.observation.distribution
    batch = distribution.ndim - (distribution.owner.op.ndim_supp or 0)
    if distribution.type.shape[term.axis] is None or term.axis >= batch:
        return term
    size = [
        term.value.shape[a] if a == term.axis else n for a, n in enumerate(Concrete().shape(distribution))
    ]
    with pm.Model(model=None):
        observation = replace(term.observation, distribution=change_dist_size(distribution, size[:batch]))
        return replace(term, density=likelihood_term(observation, term.value, set(model.named_vars.values())))


def _is_centred_walk(model: pm.Model, path: Any) -> bool:
    return is_recursive(path) and bool(parameters_of(path, set(model.named_vars.values())))


def _close(model: pm.Model, densities: dict[str, Any]) -> pm.Model:
    for name, density in densities.items():
        pm.Potential(f"{name}_so_far", density.sum(), model=model)
    return model


def _cut(model: pm.Model, holder: Any, axis: int, kept: Any) -> None:
    holder.set_value(holder.get_value().take(kept, axis=axis))
    dim = model.named_vars_to_dims.get(holder.name, (None,) * holder.ndim)[axis]
    if dim is not None and hasattr(model.dim_lengths[dim], "set_value"):
        model.set_dim(dim, len(kept), None if model.coords[dim] is None else kept)


def _is_consistent(model: pm.Model, space: StateSpace, terms: list[Term], last: int) -> bool:
    """Whether every path has shrunk, and the terms can still be computed."""
    shapes = Concrete()
    try:
        for variable in model.free_RVs:
            axis = space.variables[variable.name].time_axis
            if axis is not None and shapes.shape(variable)[axis] != last + 1:
                return False
        ones = Concrete(
            {variable: np.ones(shapes.shape(variable), variable.dtype) for variable in model.free_RVs}
        )
        for variable in (*(term.density for term in terms), *model.deterministics):
            if not variable.type.is_valid_value(ones.value(variable).astype(variable.dtype)):
                return False
    except (ValueError, IndexError, AssertionError):
        return False
    return True


def _until(term: Term, last: int) -> Any:
    if term.clock is None:
        return term.density
    return pt.take(term.density, np.flatnonzero(term.steps(Concrete()) <= last), axis=term.axis)

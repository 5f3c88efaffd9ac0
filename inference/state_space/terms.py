"""A model's likelihood terms, each with the axis along which it meets time."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pytensor
import pytensor.tensor as pt

from ..errors import UnfilterableModelError
from ..graph.nodes import Variable
from .axes import TIME, Axes, bare
from .observations import (
    Observation,
    find_observations,
    is_recursive,
    likelihood_term,
    restricting_transforms,
)
from .unroll import At, RowsAt


@dataclass(frozen=True)
class Term:
    """A likelihood term or a potential, over all of the model's own data."""

    name: str
    density: Variable
    axis: int
    clock: Any  # TIME, a time index, or None for a term that belongs to step 0
    observation: Observation | None
    value: Variable = None  # the tensor that holds the observed values
    recursive: bool = False  # if so the axis is that of the values, and the density may have summed over it

    def at(self, step: int) -> At:
        return step if self.clock is TIME else RowsAt(self.clock, step)


def find_terms(model: Any, axes: Axes, data_names: dict[Variable, str]) -> list[Term]:
    """Return the model's terms, and add the tensors that hold their observed values to ``data_names``."""
    terms = [_timed(potential.name, potential, axes) for potential in model.potentials]
    for variable, transform in restricting_transforms(model).items():
        if axes.clocks(variable):
            reached = abs(transform.forward(variable, *variable.owner.inputs)) < np.inf
            terms.append(_timed(f"transform of {variable.name}", pt.switch(reached, 0.0, -np.inf), axes))
    for observation in find_observations(model):
        value = pytensor.shared(observation.values, name=observation.name)
        data_names[value] = observation.name
        if bare(observation.holder) in data_names:
            data_names[bare(observation.holder)] = observation.name
        terms.append(_observed(model, observation, value, axes))
    return terms


def _observed(model: Any, observation: Observation, value: Variable, axes: Axes) -> Term:
    name, distribution, named = observation.name, observation.distribution, set(model.named_vars.values())
    dims = axes.dims[model.named_vars[name]]
    axes.dims[value] = tuple(dim or "" for dim in dims)
    density = likelihood_term(observation, value, named)
    if is_recursive(distribution):
        for axis, length in enumerate(observation.values.shape):
            if length == axes.steps and axes.recurs(distribution, axis):
                return Term(name, density, axis, TIME, observation, value, recursive=True)
    if not axes.clocks(density) and None in dims:  # with nothing else to go by, a length will do
        axes.dims[value] = dims
        axes.forget()
    term = _timed(name, density, axes, observation, value)
    if term.clock is None and axes.time_dim in dims:
        raise UnfilterableModelError(
            f"Cannot filter {name!r}: its density does not split by time. "
            "Write it one step at a time, with any lagged values as pm.Data."
        )
    return term


def _timed(
    name: str, density: Variable, axes: Axes, observation: Observation | None = None, value: Variable = None
) -> Term:
    axis, clock = next(iter(axes.clocks(density)), (0, None))
    if clock is TIME and (length := axes.concrete.shape(density)[axis]) != axes.steps:
        raise UnfilterableModelError(
            f"Cannot filter {name!r}: it has {length} entries for {axes.steps} steps. "
            "Give it one for each step, with NaN where nothing is observed, or in a Potential with zeros."
        )
    if clock is not None and clock is not TIME:
        steps = None if clock.owner or clock.ndim != 1 else axes.concrete.value(clock)
        if steps is None or np.any(steps < 0) or np.any(steps >= axes.steps):
            raise UnfilterableModelError(
                f"Cannot filter {name!r}: its rows must be tied to time by a vector of pm.Data that holds "
                f"step numbers from 0 to {axes.steps - 1}."
            )
    return Term(name, density, axis, clock, observation, value)

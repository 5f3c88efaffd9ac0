"""A model's likelihood terms, each with the axis along which it meets time."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pytensor
import pytensor.tensor as pt
from numpy.typing import NDArray
from pytensor.graph.traversal import ancestors

from ..errors import UnfilterableModelError
from ..graph.concrete import Concrete
from ..graph.nodes import Variable
from .axes import TIME, Axes, bare
from .observations import (
    Observation,
    find_observations,
    is_recursive,
    likelihood_term,
    restricting_transforms,
)
from .timing import Extent, latest_steps, summands_in_time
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
    first_step: int = 0  # a term on the clock TIME has one entry for each step from this one on
    implied: bool = False  # whether a transform brings it, so that the user did not write it
    extent: Extent | None = None  # of the slice that gives its steps, if one does

    def at(self, step: int) -> At:
        """Return the window that holds the entries of ``step``."""
        return step - self.first_step if self.clock is TIME else RowsAt(self.clock, step)

    def steps(self, concrete: Concrete) -> NDArray[np.int64]:
        """Return the step that each entry along ``axis`` belongs to."""
        if self.clock is not TIME:
            return concrete.value(self.clock)
        return self.first_step + np.arange(concrete.shape(self.density)[self.axis])


def find_terms(model: Any, axes: Axes, data_names: dict[Variable, str]) -> list[Term]:
    """Return the model's terms, and add the tensors that hold their observed values to ``data_names``."""
    terms = [term for potential in model.potentials for term in _potential(model, potential, axes)]
    for variable, transform in restricting_transforms(model).items():
        if axes.clocks(variable):
            reached = abs(transform.forward(variable, *variable.owner.inputs)) < np.inf
            term = _timed(f"transform of {variable.name}", pt.switch(reached, 0.0, -np.inf), axes)
            terms.append(replace(term, implied=True))
    for observation in find_observations(model):
        value = pytensor.shared(observation.values, name=observation.name)
        data_names[value] = observation.name
        if bare(observation.holder) in data_names:
            data_names[bare(observation.holder)] = observation.name
        terms.append(_observed(model, observation, value, axes))
    return terms


def _potential(model: Any, potential: Variable, axes: Axes) -> list[Term]:
    """A potential that sums over a path is a term for each sum."""
    reads_path = any(axes.is_series(v) for v in ancestors([potential]) if v in model.free_RVs)
    parts = summands_in_time(potential, axes) if reads_path else [potential]
    if len(parts) > 1 and not all(map(axes.clocks, parts)):
        raise UnfilterableModelError(
            f"Cannot filter {potential.name!r}: it adds a sum over time to something that has no step. "
            "Move that inside the sum, as each step's share, or to a Potential of its own if it counts once."
        )
    names = [potential.name, *(f"{potential.name}, part {k}" for k in range(2, len(parts) + 1))]
    return [_timed(name, part, axes) for name, part in zip(names, parts, strict=True)]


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
    extent = None
    if clock is TIME and (length := axes.concrete.shape(density)[axis]) != axes.steps:
        if length > axes.steps:
            raise UnfilterableModelError(
                f"Cannot filter {name!r}: it has {length} entries for {axes.steps} steps. "
                "Give it one for each step, or tie its rows to steps by an index."
            )
        # Observed values that are cut from a series, as in observed=data[1:], come at their own steps.
        read = [density, observation.holder] if observation and observation.holder.owner else [density]
        (latest, extent), first = latest_steps(read, axis, axes), axes.steps - length
        if np.array_equal(latest, np.arange(first, axes.steps)):
            return Term(name, density, axis, TIME, observation, value, first_step=first, extent=extent)
        clock = axes.index(pt.constant(latest))
    if clock is not None and clock is not TIME:
        steps = None if clock.owner or clock.ndim != 1 else axes.concrete.value(clock)
        if steps is None or np.any(steps < 0) or np.any(steps >= axes.steps):
            raise UnfilterableModelError(
                f"Cannot filter {name!r}: its rows must be tied to time by a vector of pm.Data that holds "
                f"step numbers from 0 to {axes.steps - 1}."
            )
    return Term(name, density, axis, clock, observation, value, extent=extent)

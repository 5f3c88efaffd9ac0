"""A PyMC model as a sequence of steps."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pymc as pm
import xarray as xr
from numpy.typing import NDArray

from ..errors import UnfilterableModelError
from ..numerics.arrays import Array
from ..numerics.counter_rng import normal_noise
from .check import check_joint_density
from .feeds import Feeds, StepData
from .stage import Stage
from .stages import StageBuilder
from .steps import UnrolledModel


@dataclass(frozen=True)
class Description:
    """A named variable over the model's own data."""

    dims: tuple[str, ...]
    shape: tuple[int, ...]
    time_axis: int | None  # or, for an observed variable, the axis of its rows

    @property
    def other_dims(self) -> tuple[str, ...]:
        return tuple(dim for axis, dim in enumerate(self.dims) if axis != self.time_axis)


@dataclass(frozen=True, eq=False)
class StateSpace:
    """All that a filter needs of a model. It keeps no reference to the model, and its data are copies."""

    stages: tuple[Stage, ...]
    feeds: Feeds
    steps: int  # in the model's own data
    time_dim: str
    variables: dict[str, Description]
    free: tuple[str, ...]
    coords: dict[str, NDArray[Any]]
    constant_data: xr.Dataset  # PyMC looks here to tell whether a result is of the model's present data
    data_memory: int  # how many past steps' data a step may read, and at least 1

    @classmethod
    def from_model(cls, model: pm.Model, time_dim: str = "time") -> Self:
        """Derive the steps of ``model`` and check them against its joint log density.

        Raises
        ------
        UnfilterableModelError
        """
        if not isinstance(model, pm.Model):
            raise ValueError(f"Expected a pm.Model, not a {type(model).__name__}.")
        with pm.Model(model=None):  # so that nothing is added to a model whose block the caller is inside
            try:
                unrolled = UnrolledModel(model, time_dim)
                built = StageBuilder(unrolled).build()
            except NotImplementedError as error:  # outside any one variable
                raise UnfilterableModelError(f"Cannot filter the model: {error}.") from error
            stages = tuple(stage for stage, _, _ in built)
            space = cls(
                stages=stages,
                feeds=unrolled.feeds,
                steps=unrolled.axes.steps,
                time_dim=time_dim,
                variables=_describe(unrolled, {*stages[-1].reports, *(v.name for v in unrolled.free)}),
                free=tuple(variable.name for variable in unrolled.free),
                coords={
                    dim: np.asarray(labels) for dim, labels in model.coords.items() if labels is not None
                },
                constant_data=_constant_data(unrolled),
                data_memory=max([1, *(lag for stage in stages for _, lag in stage.reads)]),
            )
            check_joint_density(space, unrolled, [(audit, names) for _, audit, names in built])
        return space

    def stage(self, step: int) -> Stage:
        """Return the functions of the step with this number, counting from 0."""
        return self.stages[step if step < len(self.stages) else -1]

    @property
    def reported(self) -> list[str]:
        """The named variables that every step can report."""
        return [name for name in self.variables if all(name in stage.reports for stage in self.stages)]

    def report(self, name: str, step: int, state: Array, recent: Sequence[StepData]) -> Array:
        """Return a named variable at ``step``, of shape (..., particles)."""
        stage = self.stage(step)
        return stage.reports[name](state, *stage.arguments(recent))[0]

    def outline(self) -> str:
        """Describe what a state holds and what a step takes."""
        takes = {name: feed.values.shape[1:] for name, feed in sorted(self.feeds.by_name.items())}
        widths = [stage.width for stage in self.stages]
        return f"variables {sorted(self.free)}, states of width {widths} and data {takes}"

    def respond_to(self, probe: Sequence[StepData]) -> Array:
        """Return the model's fingerprint: the states and likelihoods that fixed noise gives on some data."""
        state, response = np.empty((0, 3)), []
        for now in range(max(len(probe), len(self.stages))):
            stage = self.stage(now)
            arguments = stage.arguments(
                [probe[-1] | probe[min(now, len(probe) - 1)]] * (self.data_memory + 1)
            )
            noise = normal_noise(now, stage.noise_size, 3) * [1.0, 0.1, 0.001]
            (state,) = stage.advance(state, noise, *arguments, seed=now)
            response += [state.ravel(), stage.raw_likelihood(state, *arguments)[0]]
        return np.concatenate(response)

    def free_values(self, states: Sequence[Array]) -> dict[str, Array]:
        """Join the states of the model's own steps into its free variables, of shape (..., paths)."""
        count, values, recent = states[0].shape[1], {}, list[StepData]()
        for step, state in enumerate(states):
            stage, recent = self.stage(step), [*recent[-self.data_memory :], self.feeds.own(step)]
            entries = stage.paths(state, *stage.arguments(recent))
            for (name, axis, lead), entry in zip(stage.path_keys, entries, strict=True):
                if name not in values:
                    values[name] = np.full((*self.variables[name].shape, count), np.nan)
                by_time = np.moveaxis(values[name], axis, 0)
                if step + lead < len(by_time):
                    by_time[step + lead] = entry.squeeze(axis)
        for name in self.free:
            if name not in values and name in self.stages[-1].reports:
                values[name] = self.report(name, len(states) - 1, states[-1], recent)
        return values


def _constant_data(unrolled: UnrolledModel) -> xr.Dataset:
    dataset, model, concrete = xr.Dataset(), unrolled.model, unrolled.axes.concrete
    for data in model.data_vars:
        if data.name not in unrolled.feeds.aliases:
            values = concrete.value(data)
            dims = [
                dim if dim and concrete.value(model.dim_lengths[dim]) == length else f"{data.name}_dim_{axis}"
                for axis, (dim, length) in enumerate(zip(unrolled.axes.dims[data], values.shape, strict=True))
            ]
            dataset[data.name] = dims, values
    return dataset


def _describe(unrolled: UnrolledModel, names: set[str]) -> dict[str, Description]:
    axes, described = unrolled.axes, {}
    observed = {term.name: term for term in unrolled.terms if term.observation}
    for name, variable in unrolled.model.named_vars.items():
        if name in names or name in observed:
            term = observed.get(name)
            axis = unrolled.time_axes.get(name) if term is None else None if term.clock is None else term.axis
            by_time = term is None or isinstance(term.clock, str)
            dims = tuple(
                axes.time_dim if a == axis and by_time else dim or f"{name}_dim_{a}"
                for a, dim in enumerate(axes.dims[variable])
            )
            described[name] = Description(dims, axes.concrete.shape(variable), axis)
    return described

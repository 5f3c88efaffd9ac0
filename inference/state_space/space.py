"""A PyMC model as a sequence of steps."""

import zlib
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd
import pymc as pm
import xarray as xr

from ..errors import UnfilterableModelError
from ..graph.interpreter import BatchedFunction
from ..numerics.arrays import Array
from .chart import Chart
from .check import AUDITED_STEPS, NOISE_SCALES, check_compiled, check_densities, check_forward_draws
from .cutting import StageBuilder, StepsDifferError
from .echoes import Echo, find_echoes
from .feedback import Widening, allowing_gaps
from .feeds import Feeds, StepData
from .missing import completed
from .named_tensors import without_named_tensors
from .parameters import Prior
from .stage import Stage
from .steps import UnrolledModel
from .whole_paths import PathFunction

_MEMORIES = (1, 4, 12)  # steps


@dataclass(frozen=True)
class Description:
    """A named variable over the model's own data."""

    dims: tuple[str, ...]
    shape: tuple[int, ...]
    time_axis: int | None  # or, for an observed variable, the axis of its rows
    dtype: str

    @property
    def other_shape(self) -> tuple[int, ...]:
        return tuple(length for axis, length in enumerate(self.shape) if axis != self.time_axis)

    @property
    def other_dims(self) -> tuple[str, ...]:
        return tuple(dim for axis, dim in enumerate(self.dims) if axis != self.time_axis)


@dataclass(frozen=True, eq=False)
class StateSpace:
    """All that a filter needs of a model. It keeps no reference to the model, and its data are copies."""

    stages: tuple[Stage, ...]
    prior: Prior
    feeds: Feeds
    steps: int  # in the model's own data
    time_dim: str
    variables: dict[str, Description]
    free: tuple[str, ...]
    potentials: tuple[str, ...]  # the terms that are not observed variables
    coords: dict[str, pd.Index]
    constant_data: xr.Dataset  # PyMC looks here to tell whether a result is of the model's present data
    data_memory: int  # how many past steps' data a step may read, and at least 1
    of_whole_paths: dict[str, tuple[Description, PathFunction]] | None = None  # what no step reports

    @classmethod
    def from_model(cls, model: pm.Model, time_dim: str = "time", *, fixed_indexes: bool = False) -> Self:
        """Derive the steps of ``model`` and check them against its joint log density.

        ``fixed_indexes`` gives the states that checkpoints of formats 1 and 2 hold: with no late rows, no
        entries of a slower walk past the model's own, and times in any order.

        Raises
        ------
        UnfilterableModelError
        """
        if not isinstance(model, pm.Model):
            raise ValueError(f"Expected a pm.Model, not a {type(model).__name__}.")
        with pm.Model(model=None):  # so that nothing is added to a model whose block the caller is inside
            try:
                builder, built = _cut(without_named_tensors(model), time_dim, fixed_indexes)
            except NotImplementedError as error:  # outside any one variable
                raise UnfilterableModelError(f"Cannot filter the model: {error}.") from error
            unrolled = builder.unrolled
            stages = tuple(stage for stage, _, _ in built)
            functions = {
                variable.name: PathFunction.of(variable, unrolled)
                for variable in unrolled.deterministics
                if not all(variable.name in stage.reports for stage in stages)
            }
            described = _describe(unrolled, set(functions))
            space = cls(
                stages=stages,
                prior=builder.prior(),
                feeds=unrolled.feeds,
                steps=unrolled.axes.steps,
                time_dim=unrolled.axes.time_dim,
                variables=_describe(unrolled, {*stages[-1].reports, *(v.name for v in unrolled.free)}),
                free=tuple(variable.name for variable in unrolled.free),
                potentials=tuple(term.name for term in unrolled.terms if term.observation is None),
                coords={dim: pd.Index(list(x), tupleize_cols=False) for dim, x in model.coords.items() if x},
                constant_data=_constant_data(unrolled),
                data_memory=max([1, *(read.lag for stage in stages for read in stage.reads)]),
                of_whole_paths={name: (described[name], f) for name, f in functions.items() if f},
            )
            states, densities = space._audit([(audit, names) for _, audit, names in built])
            check_densities(unrolled, space.free_values(states), densities)
            check_compiled([(space.stage(k), space.own_segment(k)) for k in range(len(states))], states)
            check_forward_draws(unrolled, space._simulate)
        return space

    def _audit(self, audits: list[tuple[BatchedFunction, list[str]]]) -> tuple[list[Array], dict[str, Array]]:
        """Simulate a few paths step by step, and return their states and their densities by step."""
        steps = min(self.steps, max(AUDITED_STEPS, 2 * len(self.stages)))
        rng, count = np.random.default_rng(0), len(NOISE_SCALES)
        densities: dict[str, Array] = defaultdict(lambda: np.zeros((steps, count)))
        states = [np.empty((0, count))]
        for step in range(steps):
            stage, (audit, names) = self.stage(step), audits[min(step, len(audits) - 1)]
            noise = rng.standard_normal((stage.noise_size, count)) * NOISE_SCALES
            state, *found = audit(states[-1], noise, *stage.arguments(self.own_segment(step)), seed=step)
            states.append(state)
            for name, density in zip(names, found, strict=True):
                densities[name][step] = density
        return states[1:], dict(densities)

    def _simulate(self, count: int, steps: int) -> dict[str, Array]:
        """Return the free variables of many short paths that share one tame draw of the parameters."""
        rng, first = np.random.default_rng(0), self.stages[0]
        noise, arguments = (
            0.3 * rng.standard_normal((first.noise_size, 8)),
            first.arguments(self.own_segment(0)),
        )
        statics = first.advance(np.empty((0, 8)), noise, *arguments)[0][: self.prior.width]
        states = [np.repeat(statics[:, [np.isfinite(statics).all(axis=0).argmax()]], count, axis=1)]
        for step in range(min(steps, self.steps)):
            stage = self.stage(step)
            noise, segment = rng.standard_normal((stage.transition_noise, count)), self.own_segment(step)
            states += stage.transition(states[-1], noise, *stage.arguments(segment), seed=step)
        return self.free_values(states[1:])

    def stage(self, step: int) -> Stage:
        """Return the functions of the step with this number, counting from 0."""
        return self.stages[step if step < len(self.stages) else -1]

    def chart(self, step: int) -> Chart:
        """Return a step's coordinates, or raise ``NotImplementedError``."""
        if (chart := self.stage(step).chart) is None:
            raise NotImplementedError("its steps have no density")
        return chart

    @property
    def is_smooth(self) -> bool:
        """Whether every unknown is continuous, and has a density."""
        return (
            all(stage.chart and stage.chart.is_whole for stage in self.stages)
            and not self.prior.discrete.any()
        )

    @cached_property
    def reported(self) -> list[str]:
        """The named variables that every step can report."""
        return [name for name in self.variables if all(name in stage.reports for stage in self.stages)]

    @cached_property
    def echoes(self) -> tuple[Echo, ...]:
        """The observed variables that the model reads back."""
        return find_echoes(self.stages, self.feeds)

    @cached_property
    def fed_back(self) -> "StateSpace":
        """The same model with its :attr:`echoes` in the state, where they are drawn if they are missing."""
        if not self.echoes:
            return self
        stages = [Widening(stage, k, self.echoes, self.feeds).build() for k, stage in enumerate(self.stages)]
        return replace(self, stages=tuple(stages), feeds=allowing_gaps(self.feeds, self.echoes))

    @cached_property
    def completions(self) -> dict[Stage, dict[str, BatchedFunction]]:
        """For each stage and observed variable: (state) -> its value, drawn where it is missing."""
        return {
            stage: {
                name: BatchedFunction(f.particle_inputs, f.data_inputs, [completed(stage, self.feeds, name)])
                for name, f in stage.predictions.items()
            }
            for stage in self.stages
        }

    def __getstate__(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self)}

    def own_recent(self, step: int) -> list[StepData]:
        """Return the model's own data at ``step``, after those of the earlier steps that it may read."""
        return [self.feeds.own(then) for then in range(max(step - self.data_memory, 0), step + 1)]

    def own_segment(self, step: int) -> Array:
        return self.stage(step).segment(self.own_recent(step))

    @cached_property
    def is_ordered(self) -> bool:
        """Whether the steps are times, and not merely groups: they are dated, or each reads the last."""
        stage, labels = self.stages[-1], self.coords.get(self.time_dim, pd.Index([]))
        is_dated = labels.inferred_type.startswith(("date", "period"))
        if (self.time_dim == "time" and len(labels)) or is_dated or any(read.lag for read in stage.reads):
            return True
        before = np.full((stage.transition.particle_inputs[0].type.shape[0], 1), 0.5)
        other, noise = before.copy(), np.zeros((stage.transition_noise, 1))
        other[self.prior.width :] = 1.0
        arguments = stage.arguments(stage.segment([self.feeds.own(self.steps - 1)] * (self.data_memory + 1)))
        states = [stage.transition(x, noise, *arguments)[0] for x in (before, other)]
        return not np.array_equal(states[0], states[1], equal_nan=True)

    def digests(self) -> Array:
        """Return a checksum of the model's own data at each step."""
        segments = (np.nan_to_num(self.own_segment(step), nan=np.inf) + 0.0 for step in range(self.steps))
        return np.array([zlib.crc32(segment.tobytes()) for segment in segments], np.int64)

    def report(self, name: str, step: int, state: Array, segment: Array) -> Array:
        """Return a named variable at ``step``, of shape (..., particles)."""
        stage = self.stage(step)
        return stage.reports[name](state, *stage.arguments(segment))[0]

    def outline(self) -> str:
        """Describe what a state holds and what a step takes."""
        takes = {name: feed.values.shape[1:] for name, feed in sorted(self.feeds.by_name.items())}
        widths = [stage.width for stage in self.stages]
        return f"variables {sorted(self.free)}, states of width {widths} and data {takes}"

    def free_values(self, states: Sequence[Array]) -> dict[str, Array]:
        """Join the states of the model's first steps into its free variables, of shape (..., paths).

        Entries of later steps are NaN.
        """
        count, values = states[0].shape[1], {}
        for step, state in enumerate(states):
            stage, segment = self.stage(step), self.own_segment(step)
            entries = stage.paths(state, *stage.arguments(segment))
            for (name, axis, lead), entry in zip(stage.path_keys, entries, strict=True):
                if name not in values:
                    values[name] = np.full((*self.variables[name].shape, count), np.nan)
                by_time = np.moveaxis(values[name], axis, 0)
                if step + lead < len(by_time):
                    by_time[step + lead] = entry.squeeze(axis)
        for name in self.free:
            if name not in values and name in self.stages[-1].reports:
                values[name] = self.report(name, len(states) - 1, states[-1], segment)
        return values


def _cut(
    model: pm.Model, time_dim: str, fixed_indexes: bool
) -> tuple[StageBuilder, list[tuple[Stage, BatchedFunction, list[str]]]]:
    """Unroll more steps until the cuts repeat: along a chain of compartments, each matters a step later."""
    for memory in _MEMORIES[:-1]:
        with suppress(StepsDifferError):
            builder = StageBuilder(UnrolledModel(model, time_dim, memory, fixed_indexes))
            return builder, builder.build()
    builder = StageBuilder(UnrolledModel(model, time_dim, _MEMORIES[-1], fixed_indexes))
    return builder, builder.build()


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
            by_time = term is None or (isinstance(term.clock, str) and not term.first_step)
            dims = tuple(
                axes.time_dim if a == axis and by_time else dim or f"{name}_dim_{a}"
                for a, dim in enumerate(axes.dims[variable])
            )
            described[name] = Description(dims, axes.concrete.shape(variable), axis, variable.dtype)
    return described

"""Forecasts: draws of the steps to come, given the data so far and any later values that are known.

For a state ``x`` that includes the static parameters, a filter at step ``T`` and later values ``g``,

    p(x[T+1:T+h] | y[:T], g) ∝ ∫ p(x[T] | y[:T]) ∏ p(x[t] | x[t-1]) p(g[t] | x[t]) dx[T].

The filter itself takes the steps up to the last value of ``g``, and smooths back over them, so those are as
exact as it is. The rest are simulated. It cannot pass a gap in a series that the model reads back; from there
on the simulation is a bootstrap filter of whole paths.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from scipy.special import logsumexp

from ..errors import ImpossibleObservationError
from ..numerics.arrays import Array, Indices
from ..numerics.resampling import equal_weight
from ..numerics.weights import normalise
from ..state_space.echoes import Echo, has_gap, reads_gap, withheld
from ..state_space.feedback import with_echoes
from ..state_space.feeds import StepData
from ..state_space.space import StateSpace
from .handover import step_on
from .sampler import Sampler

_MOST_PATHS, _MOST_VALUES = 2**18, 2**25
"""Limits on the simulation, where given values make it draw more paths than it returns."""

_ENOUGH, _TOO_FEW = 0.5, 0.05
"""Effective sample sizes, as shares of the draws or of the particles."""


class Forecast(NamedTuple):
    values: dict[str, Array]  # with the model's axes, and then draws
    trouble: str  # why they are not to be trusted, or nothing


class _Step(NamedTuple):
    """Draws of the state at one step, and the data that go with them."""

    space: StateSpace
    number: int
    recent: tuple[StepData, ...]
    state: Array

    @property
    def arguments(self) -> list[Any]:
        stage = self.space.stage(self.number)
        return stage.arguments(stage.segment(self.recent))


def forecast(sampler: Sampler[Any], past: Sequence[Any], future: Sequence[StepData], draws: int) -> Forecast:
    """Draw the steps whose data are ``future``, in which an observation that is NaN is to be drawn."""
    space, first = sampler.space, past[-1].steps
    given = [_is_given(space, data) for data in future]
    echoes = space.echoes if any(reads_gap(space.echoes, data) for data in future) else ()
    gap = next((k for k, data in enumerate(future) if has_gap(echoes, data)), len(future))
    filtered = max((k + 1 for k in range(gap) if given[k]), default=0)
    states = list(past)
    for data in future[:filtered]:
        sampler, state, _ = step_on(sampler, states[-1], data)
        states.append(state)
    taken = states[len(past) :]
    trouble = next((f"At step {state.steps - 1} {state.trouble}" for state in taken if state.trouble), "")

    rng, count = sampler.settings.rng(first), draws
    most = min(_MOST_PATHS, _MOST_VALUES // (len(future) * (space.fed_back.stages[-1].width or 1)))
    while True:
        path = _paths(sampler, states, max(filtered, 1), count, rng)
        later, origins = _simulate(
            space, _origin(space, echoes, states[-1], path[-1]), future[filtered:], rng
        )
        distinct = count**2 / np.square(np.bincount(origins)).sum()
        if not any(given[filtered:]) or distinct >= _ENOUGH * draws or count >= most:
            break
        count = min(int(count * max(2, draws / distinct)), most)
    if any(given[filtered:]) and distinct < _TOO_FEW * draws:
        trouble = trouble or (
            f"Only about {distinct:.0f} of {count} simulated paths agree with the values that were given, so "
            "the forecast is not to be trusted. Give fewer or likelier values, or leave no gap before them."
        )

    kept = rng.permutation(count)[:draws]
    steps = [
        _Step(space, state.steps - 1, state.recent, part[:, origins[kept]])
        for state, part in zip(taken, path, strict=False)
    ]
    steps += [step._replace(state=step.state[:, kept]) for step in later]
    return Forecast(_values(steps, rng), trouble)


def _is_given(space: StateSpace, data: StepData) -> bool:
    return any(not np.isnan(data[name]).all() for name in space.variables.keys() & data.keys())


def _paths(
    sampler: Sampler[Any], past: Sequence[Any], steps: int, draws: int, rng: np.random.Generator
) -> list[Array]:
    return sampler.paths(past, steps, draws, rng)[0] if past[-1].steps else [np.empty((0, draws))]


def _origin(space: StateSpace, echoes: Sequence[Echo], last: Any, state: Array) -> _Step:
    """Return draws from the filter ``last`` as the start of a simulation that feeds the ``echoes`` back."""
    widened = with_echoes(echoes, state, last.recent)
    return _Step(space.fed_back if echoes else space, last.steps - 1, last.recent, widened)


def _simulate(
    space: StateSpace, step: _Step, future: Sequence[StepData], rng: np.random.Generator
) -> tuple[list[_Step], Indices]:
    """Carry draws of the state on from a step. Also return which of them each path is from."""
    steps, parents, count = [], [], step.state.shape[1]
    for data in future:
        step, chosen = _advance(step, data, rng), np.arange(count)
        if space.potentials or not step.number or _is_given(space, data):
            weights, _, ess = normalise(_log_likelihood(space, step))
            if not ess and _is_given(space, data):
                raise ImpossibleObservationError(
                    f"No simulated path can explain the values that were given for step {step.number}."
                )
            if 0 < ess < count - 1e-6:
                chosen = equal_weight(weights, count, rng)
                step = step._replace(state=step.state[:, chosen])
        steps.append(step)
        parents.append(chosen)
    line = np.arange(count)
    for k in reversed(range(len(steps))):
        steps[k] = steps[k]._replace(state=steps[k].state[:, line])
        line = parents[k][line]
    return steps, line


def _advance(last: _Step, data: StepData, rng: np.random.Generator) -> _Step:
    step = last._replace(number=last.number + 1, recent=(*last.recent[-last.space.data_memory :], data))
    stage = step.space.stage(step.number)
    noise = rng.standard_normal((stage.noise_size, last.state.shape[1]))
    try:
        (state,) = stage.advance(last.state, noise, *step.arguments, seed=int(rng.integers(2**63)))
    except NotImplementedError as error:
        raise ValueError(
            f"The model reads its own observations, and one of {list(stage.predictions)} cannot be drawn. "
            "Give its CustomDist a dist or a random function."
        ) from error
    return step._replace(state=state)


def _log_likelihood(space: StateSpace, step: _Step) -> Array:
    """An invalid parameter rules a path out. An echo may be NaN, where the model skips missing values."""
    own = step.state[: space.stage(step.number).width]
    is_valid = np.isfinite(own[: space.prior.width]).all(axis=0) & ~np.isnan(own).any(axis=0)
    total = sum(term(step.state, *step.arguments)[0] for term in step.space.stage(step.number).terms.values())
    return np.where(is_valid & ~np.isnan(total), total, -np.inf)


def _values(steps: Sequence[_Step], rng: np.random.Generator) -> dict[str, Array]:
    """Return the named paths and the observed variables along some steps."""
    space, values = steps[0].space, {}
    for name in space.reported:
        if (axis := space.variables[name].time_axis) is not None:
            parts = [s.space.stage(s.number).reports[name](s.state, *s.arguments)[0] for s in steps]
            values[name] = np.stack(parts, axis)
    for name in space.stages[-1].predictions:
        try:
            parts = [_observation(step, name, int(rng.integers(2**63))) for step in steps]
        except NotImplementedError:  # a CustomDist with a density but no way to draw
            continue
        values[name] = np.concatenate(parts, space.variables[name].time_axis)
    return values


def _observation(step: _Step, name: str, seed: int) -> Array:
    space, stage, variable = step.space, step.space.stage(step.number), step.space.variables[name]
    if name not in stage.predictions:  # its first step is yet to come
        missing = np.full((*variable.other_shape, step.state.shape[1]), np.nan)
        return np.expand_dims(missing, variable.time_axis or 0)
    is_plain = np.isnan(step.recent[-1][name]).all() and name not in space.feeds.skippable
    function = stage.predictions[name] if is_plain else space.completions[stage][name]
    return function(step.state, *step.arguments, seed=seed)[0]


def log_scores(
    sampler: Sampler[Any], past: Sequence[Any], future: Sequence[StepData], names: Sequence[str], draws: int
) -> list[dict[str, float]]:
    """Return for each later step the log density of each named observation, with none seen since ``past``.

    That is the filter's own evidence for the value, after steps with nothing observed. Where the filter
    cannot take such steps, it is the likelihood averaged over ``draws`` simulated paths.
    """
    space = sampler.space
    blanks = withheld(space.echoes, space.feeds, future)
    if all(echo.read_from <= space.feeds.skippable for echo in space.echoes):
        return list(_filtered_scores(sampler, past[-1], future, blanks, names))
    rng = sampler.settings.rng(past[-1].steps)
    origin = _origin(space, space.echoes, past[-1], _paths(sampler, past, 1, draws, rng)[0])
    scores = list(_simulated_scores(space, origin, future, blanks, names, rng))
    if len(names) == 1 and not space.potentials:  # the first step then has no gap
        scores[0] = {names[0]: _evidence(sampler, past[-1], future[0])}
    return scores


def _filtered_scores(
    sampler: Sampler[Any],
    state: Any,
    future: Sequence[StepData],
    blanks: Sequence[StepData],
    names: Sequence[str],
) -> Iterator[dict[str, float]]:
    for data, blank in zip(future, blanks, strict=True):
        totals = {
            name: _evidence(sampler, state, blank | {name: data[name]}) for name in names if name in data
        }
        state, info = _without_moves(sampler).step(state, blank)  # whose evidence is that of any potentials
        yield {name: total - info.log_evidence_increment for name, total in totals.items()}


def _simulated_scores(
    space: StateSpace,
    step: _Step,
    future: Sequence[StepData],
    blanks: Sequence[StepData],
    names: Sequence[str],
    rng: np.random.Generator,
) -> Iterator[dict[str, float]]:
    for data, blank in zip(future, blanks, strict=True):
        seen = {name: _advance(step, blank | {name: data[name]}, rng) for name in names if name in data}
        step = _advance(step, blank, rng)
        weights, baseline, _ = normalise(_log_likelihood(space, step))
        yield {name: float(logsumexp(_log_likelihood(space, one)) - baseline) for name, one in seen.items()}
        step = step._replace(state=step.state[:, equal_weight(weights, len(weights), rng)])


def _without_moves(sampler: Sampler[Any]) -> Sampler[Any]:
    return sampler.with_settings(replace(sampler.settings, ess_threshold=0.0))


def _evidence(sampler: Sampler[Any], state: Any, data: StepData) -> float:
    """Return a step's log evidence. Moves go over all the past, so they are made only if they are needed."""
    try:
        _, info = _without_moves(sampler).step(state, data)
        if info.ess < _TOO_FEW * sampler.settings.particles:
            _, _, info = step_on(sampler, state, data)
    except ImpossibleObservationError:
        return -np.inf
    return info.log_evidence_increment

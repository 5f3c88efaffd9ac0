"""Looking ahead from the filter: draws of the next step's observations, and forecasts."""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from ..numerics.arrays import Array
from ..numerics.resampling import equal_weight
from ..numerics.weights import normalise
from ..state_space.feeds import StepData
from ..state_space.space import StateSpace


def predict_steps(
    space: StateSpace,
    first: int,
    parents: Array,
    recents: Sequence[Sequence[StepData]],
    rng: np.random.Generator,
) -> dict[str, list[Array]]:
    """Draw each step's observations from the states before it, of shape (steps, width, draws), in one stage.

    Each draw has the model's axes, with one step or that step's rows, and then draws.
    """
    stage, (steps, _, draws) = space.stage(first), parents.shape
    segments = [stage.segment([*recent[:-1], space.feeds.unobserved(recent[-1])]) for recent in recents]
    function, size = (
        (stage.transition, stage.transition_noise) if first else (stage.advance, stage.noise_size)
    )
    noise = rng.standard_normal((steps, size, draws))
    states: Array = np.asarray(
        stage.evaluate_steps(function, segments, rng.integers(2**63, size=(steps,)), parents, noise)
    )
    if space.potentials or not first:
        states = np.stack(
            [x[:, _allowed(space, first, x, s, rng)] for x, s in zip(states, segments, strict=True)]
        )
    found = {}
    for name, function in stage.predictions.items():
        variable, keys = space.variables[name], rng.integers(2**63, size=(steps,))
        shape = [-1 if axis == variable.time_axis else length for axis, length in enumerate(variable.shape)]
        with suppress(NotImplementedError):  # a CustomDist with a density but no way to draw
            found[name] = [
                x.reshape(*shape, draws) for x in stage.evaluate_steps(function, segments, keys, states)
            ]
    return found


def _allowed(space: StateSpace, step: int, state: Array, segment: Array, rng: np.random.Generator) -> Array:
    """Choose among draws by the model's potentials and transforms, which apply with nothing observed."""
    is_valid = np.isfinite(state[: space.prior.width]).all(axis=0)
    weights, _, ess = normalise(np.where(is_valid, space.stage(step).log_likelihood(state, segment), -np.inf))
    return (
        equal_weight(weights, len(weights), rng) if 0 < ess < len(weights) - 1e-6 else np.arange(len(weights))
    )


def forecast(
    space: StateSpace,
    first: int,
    state: Array,
    recent: Sequence[StepData],
    future: Sequence[StepData],
    rng: np.random.Generator,
) -> dict[str, Array]:
    """Simulate the steps whose data is ``future``. Each result has the model's axes, then draws."""
    names = [name for name in space.reported if space.variables[name].time_axis is not None]
    results: dict[str, list[Array]] = {name: [] for name in (*names, *space.stages[-1].predictions)}
    for now, data in enumerate(future, start=first):
        stage, recent = space.stage(now), (*recent[-space.data_memory :], data)
        segment = stage.segment(recent)
        arguments = stage.arguments(segment)
        noise = rng.standard_normal((stage.noise_size, state.shape[1]))
        (state,) = stage.advance(state, noise, *arguments, seed=int(rng.integers(2**63)))
        if space.potentials or not now:
            chosen = _allowed(
                space, now, state, stage.segment([*recent[:-1], space.feeds.unobserved(data)]), rng
            )
            state, results = (
                state[:, chosen],
                {name: [x[..., chosen] for x in parts] for name, parts in results.items()},
            )
        for name in names:
            results[name].append(
                np.expand_dims(space.report(name, now, state, segment), space.variables[name].time_axis or 0)
            )
        for name in [n for n in results if n not in names]:
            if name not in stage.predictions:  # its first step is yet to come
                missing = np.full((*space.variables[name].other_shape, state.shape[1]), np.nan)
                results[name].append(np.expand_dims(missing, space.variables[name].time_axis or 0))
                continue
            try:
                results[name] += stage.predictions[name](state, *arguments, seed=int(rng.integers(2**63)))
            except NotImplementedError:
                del results[name]
    return {
        name: np.concatenate(parts, axis=space.variables[name].time_axis) for name, parts in results.items()
    }

"""Draws of each step's observations, given the steps before it."""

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
    if skippable := space.feeds.skippable:  # their distributions are blanked out wherever they are missing
        present = {name: np.ones(space.feeds.by_name[name].values.shape[1:]) for name in skippable}
        segments = [stage.segment([*recent[:-1], recent[-1] | present]) for recent in recents]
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

"""Tell whether a state is of a given model and its data."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ..filters.inner import Effort
from ..filters.record import Keys, Record
from ..numerics.arrays import Array
from .cloud import CloudSampler
from .fitting import equally_weighted
from .nested import NestedSampler
from .path_sampler import PathSampler, PathState
from .population import Origin, Target
from .sampler import Sampler

_PROBED = 32  # points


def parameter_draws(sampler: Sampler[Any], state: Any) -> tuple[dict[str, Array], Array]:
    """Return the static parameters that have particles, by name and of equal weight.

    If the filters are exact, also return :func:`heights_of` them.
    """
    if not isinstance(sampler, NestedSampler):
        return {}, np.empty(0)
    space, chosen, last = sampler.space, equally_weighted(sampler, state), state.steps - 1
    theta, states = state.population.theta[:, chosen], np.zeros((space.stage(last).width, len(chosen)))
    states[sampler.inner.prior.rows] = sampler.inner.values(theta)
    segment = sampler.inner.segment(state.record, last)
    draws = {name: space.report(name, last, states, segment) for name in sampler.inner.prior.names}
    if sampler.inner.is_random or state.origin.first:
        return draws, np.empty(0)
    return draws, heights_of(sampler, state.record, draws)


def scattered(points: Array) -> Array:
    """Return some of the points, four times as far from their median."""
    some = np.nan_to_num(points[:, :: max(points.shape[1] // _PROBED, 1)], posinf=0.0, neginf=0.0)
    centre = np.median(some, axis=1, keepdims=True)
    return centre + 4 * (some - centre)


def heights_of(sampler: NestedSampler, record: Record, draws: Mapping[str, Array]) -> Array:
    """Return numbers that tell one posterior given a whole record from another.

    They are the log density at the first few draws, and then whether the model allows each scattered point.
    """
    theta = sampler.inner.prior.unconstrain(draws)
    few, target = min(theta.shape[1], 4), Target(sampler.inner, Origin(), record, Effort(1, False))
    theta = np.hstack([theta[:, :few], scattered(theta)]) if len(theta) else theta[:, :few]
    population = target.run(theta, Keys.fresh(theta.shape[1], np.random.default_rng(0)))
    heights = target.log_prior(theta) + target.log_likelihood(population)
    return np.r_[heights[:few], heights[few:] > -np.inf]


def is_reproduced(sampler: Sampler[Any], state: Any) -> bool:
    """Whether a few particles, computed again from their parameters and the record, come out the same.

    They do not if the model differs, or if the code lays states out in another way.
    """
    if isinstance(sampler, CloudSampler) or not state.steps:
        return True
    few = np.argsort(-np.nan_to_num(state.weights.log, nan=-np.inf))[:2]
    if isinstance(sampler, PathSampler):
        last = state.steps - 1
        (present,) = sampler.density.states(state.record, range(last, last + 1), state.points[:, few])
        rows = sampler.density.determined(last)
        held, again = [state.present[rows][:, few]], [present[rows]]
    else:
        assert isinstance(sampler, NestedSampler)
        if sampler.inner.is_random or state.origin.first:  # their history of efforts and origins is not kept
            return True
        some = state.population.take(few)
        held, again = list(some.inner), list(sampler.target(state).run(some.theta, some.keys).inner)
    return all(
        np.allclose(a, b, rtol=1e-6, atol=1e-9, equal_nan=True) for a, b in zip(held, again, strict=True)
    )


def is_past_of(old: Sampler[Any], state: Any, sampler: Sampler[Any]) -> bool:
    """Whether a state suits another sampler, and has absorbed just the first of its own steps."""
    if type(old) is not type(sampler) or isinstance(old, CloudSampler) or state.record.first:
        return False
    is_laid_out = 0 < state.steps <= sampler.space.steps and old.outline() == sampler.outline()
    if not (is_laid_out and sampler.fits(state)):
        return False
    record = old.plain_record(state) if isinstance(old, NestedSampler) else state.record
    if not all(
        np.array_equal(record.segment(step), sampler.space.own_segment(step), equal_nan=True)
        for step in range(state.steps)
    ):
        return False
    if isinstance(old, PathSampler) and isinstance(sampler, PathSampler):
        return _is_same_density(old, sampler, state)
    assert isinstance(sampler, NestedSampler)
    draws, heights = parameter_draws(old, state)
    return not state.origin.first and (
        not len(heights) or bool(np.allclose(heights_of(sampler, state.record, draws), heights, 1e-9, 1e-7))
    )


def _is_same_density(old: PathSampler, new: PathSampler, state: PathState) -> bool:
    points = np.hstack([state.points[:, :4], scattered(state.points)])
    before, now = (one.posterior(state.record, 1)(points)[0] for one in (old, new))
    return bool(np.allclose(before, now, 1e-9, 1e-7, equal_nan=True))

"""Inner filters over the model's own data at parameter values from elsewhere."""

import math
from collections.abc import Collection, Mapping

import numpy as np
from scipy.special import logsumexp

from ..filters.inner import Effort, InnerFilter
from ..filters.record import Keys, Record
from ..numerics.arrays import Array
from ..numerics.threads import one_blas_thread
from ..state_space.space import StateSpace
from .inner_sites import record_with_sites
from .moves import importance_sampled
from .nested import NestedSampler
from .nested_draws import NestedState
from .population import Origin, Target
from .sampler import GUIDE, MOVE, FilterSettings

_BATCH_PARTICLES = 2**21
_PILOTS = 200  # filters to whose paths the sites are fitted


class OwnLikelihood:
    """The log likelihood of a model's own data, given the parameters with these ``names``.

    Raises
    ------
    ValueError
        If another parameter cannot be integrated out.
    """

    def __init__(self, space: StateSpace, settings: FilterSettings, names: Collection[str]) -> None:
        self._inner = InnerFilter(space, names, marginalise=settings.proposal == "auto").lean
        self._settings = settings
        self._effort = Effort(settings.particles, settings.proposal == "guided")
        if missing := [name for name in self._inner.prior.names if name not in names]:
            raise ValueError(
                f"The likelihood needs values for {missing} too, which cannot be integrated out."
            )
        self._record = Record.of(0, [space.own_segment(step) for step in range(space.steps)])

    def __call__(self, values: Mapping[str, Array], threads: int) -> Array:
        """Return it for each of a batch of values, which is their last axis."""
        inner, particles, rng = self._inner, self._effort.particles, self._settings.rng(0, MOVE)
        theta = inner.prior.unconstrain(values)

        def run(columns: Array, record: Record) -> Array:
            target = Target(inner, Origin(), record, self._effort, threads=threads)
            found = target.log_likelihood(target.run(columns, Keys.fresh(columns.shape[1], rng)))
            return np.where(np.isnan(columns).any(axis=0), -np.inf, found)

        if inner.is_random and not inner.sampled:  # each filter is a single path, so average many
            with one_blas_thread():
                paths = [
                    run(
                        np.repeat(x, particles, axis=1),
                        record_with_sites(inner, np.repeat(x, _PILOTS, axis=1), rng),
                    )
                    for x in theta.T[:, :, None]
                ]
            return logsumexp(paths, axis=1) - np.log(particles)
        size = max(_BATCH_PARTICLES // (particles if inner.sampled else 100), 1)
        return np.concatenate(
            [run(theta[:, low : low + size], self._record) for low in range(0, theta.shape[1], size)]
        )


def taken_up(sampler: NestedSampler, values: Mapping[str, Array], threads: int) -> NestedState:
    """Return the filter after the model's own data, with parameters from these draws and no evidence yet."""
    inner, space, rng = sampler.inner, sampler.space, sampler.settings.rng(sampler.space.steps, GUIDE)
    theta = inner.prior.unconstrain(values)
    theta = theta[:, np.arange(sampler.filters) * theta.shape[1] // sampler.filters]
    with one_blas_thread():
        record = record_with_sites(inner, theta[:, :: max(sampler.filters // _PILOTS, 1)].copy(), rng)
        return sampler.settled(theta, record, space.own_recent(space.steps - 1), math.nan, threads)


def from_posterior(
    sampler: NestedSampler, values: Mapping[str, Array], threads: int
) -> tuple[NestedState, float]:
    """Return the filter after the model's own data, from posterior draws of its parameters along a last axis.

    Also return how far the moves that follow shift a parameter's mean, in SDs, which is little if the draws
    are of this posterior.
    """
    inner, rng = sampler.inner, sampler.settings.rng(sampler.space.steps, MOVE)
    if not np.isfinite(inner.prior.log_density(inner.prior.unconstrain(values))).all():
        raise ValueError(f"The trace has values of {inner.prior.names} that the model's prior rules out.")
    sampler = sampler.with_general(None)
    state = taken_up(sampler, values, threads)
    if not state.weights.ess:
        raise ValueError("No draw in the trace can explain the model's data. Fit the trace to this model.")
    theta = state.population.theta
    with one_blas_thread():
        state = sampler.moved(state, 1.0, rng, threads)
        _, weights = importance_sampled(sampler.target(state, threads), state.population.theta, rng)
    after = state.population.theta
    shift = np.abs(after.mean(axis=1) - theta.mean(axis=1)) / np.maximum(after.std(axis=1), 1e-300)
    return state._replace(log_evidence=weights.log_total), float(shift.max())

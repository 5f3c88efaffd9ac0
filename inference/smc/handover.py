"""Go on by another sampler: from a fit's draws, or where one route gives way to another."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from ..errors import ImpossibleObservationError
from ..hmc.tempering import TooFarError
from ..numerics.arrays import Array
from ..state_space.feeds import StepData
from .checks import distance
from .fitting import evidence_of, fit_paths, own_record
from .nested import NestedSampler
from .offline import taken_up
from .path_sampler import PathSampler
from .pilot import general_route, has_gradient
from .runs import run_filter, sampler_after
from .sampler import Sampler, SlowRouteError, StepInfo, too_far

_SAME_STATE = 0.4  # a distance of 0.2 SDs, which is three Monte Carlo errors


def taking_over(
    sampler: Sampler[Any], values: Mapping[str, Array], threads: int
) -> tuple[Sampler[Any], Sequence[Any]]:
    """Return a sampler and its last states after the model's own data, from draws of the free variables.

    Inner filters draw the state anew, and after a surprise they may not find it. So they take over only if
    they agree with the draws, and otherwise whole paths do. The evidence may be NaN.
    """
    nested = sampler if isinstance(sampler, NestedSampler) and sampler.inner.prior.parameters else None
    if nested and not nested.inner.is_random:
        return nested, [taken_up(nested, values, threads)]
    general = sampler if isinstance(sampler, PathSampler) else general_route(sampler.space, sampler.settings)
    if general is None or not has_gradient(general):
        run = run_filter(sampler, draws=1, smooth=False, threads=threads)
        return sampler_after(sampler, run), run.past
    settings, (record, recent) = sampler.settings, own_record(sampler.space)
    points = general.points_of_values(values, record, settings.particles, settings.seed)
    exact = general.settled(points, record, recent, math.nan)
    if general is sampler:
        return general, [exact]
    with suppress(ImpossibleObservationError):
        states = (
            [taken_up(nested, values, threads)]
            if nested
            else run_filter(sampler, draws=1, smooth=False, threads=threads).past
        )
        if states[-1].weights.ess:
            drawn = sampler.paths(states, 1, settings.particles, settings.rng(record.last))[0][0]
            varies = np.ptp(exact.present, axis=1) > 1e-9 * np.abs(exact.present).max(axis=1)
            if not varies.any() or distance(exact.present[varies], drawn[varies]) <= _SAME_STATE:
                return sampler, states
    return general.because("cheaper filters did not find the state that the fit had found"), [exact]


def step_on(
    sampler: Sampler[Any], state: Any, data: StepData, threads: int = 1
) -> tuple[Sampler[Any], Any, StepInfo]:
    """Absorb one step. Return the sampler that goes on, which is another if this one had to give way."""
    try:
        return sampler, *sampler.step(state, data, threads)
    except SlowRouteError as reason:
        assert isinstance(sampler, NestedSampler)
        general, recent = (
            reason.successor,
            (*state.recent[-sampler.space.data_memory :], data),
        )
        record = sampler.plain_record(state).appended(sampler.space.stage(state.steps).segment(recent))
        fitted = fit_paths(general, record, recent, None, threads, lambda share: None)
        assert fitted.chains is not None
        if not fitted.chains.has_converged:
            raise too_far(
                state.steps, TooFarError(f"{reason}, and chains over whole paths do not converge")
            ) from None
        evidence = evidence_of(general, fitted.state, threads)
        info = StepInfo(
            min(fitted.chains.ess, general.settings.particles), evidence - state.log_evidence, True, False
        )
        return general, fitted.state._replace(log_evidence=evidence), info

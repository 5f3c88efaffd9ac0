"""The posterior of a few static parameters given a whole record, by tempering (Neal, 2001; Chopin, 2002).

It starts from the prior, or from a mixture fitted to other draws, and so shares no particle with a filter.
"""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from ..filters.record import Keys
from ..hmc.tempering import MOST_TEMPERATURES, TooFarError, largest_rise
from ..numerics.arrays import Array
from ..numerics.resampling import equal_weight
from .fitted_mixture import FittedMixture
from .loop import Weights
from .moves import importance_sampled, rejuvenate
from .population import Population, Target

PRECISE = 0.15
"""The ESS, as a share, at which a direct importance sample gives a better evidence than a running sum."""

_KEPT_ESS = 0.5


def prior_draws(target: Target, count: int, rng: np.random.Generator) -> tuple[Array, float]:
    """Return ``theta`` from the prior, and the share of it that no transform rules out."""
    prior = target.inner.prior
    theta, allowed = prior.draw_valid(count, rng)
    return theta + prior.discrete[:, None] * rng.uniform(-0.49999, 0.49999, theta.shape), allowed


def tempered(
    target: Target,
    start: FittedMixture | None,
    count: int,
    rng: np.random.Generator,
    *,
    most: int = MOST_TEMPERATURES,
    is_rough: bool = False,
    report: Callable[[float], None] = lambda share: None,
    epochs: tuple[int, ...] = (0,),
) -> tuple[Population, float]:
    """Return particles of equal weight and the record's log evidence.

    A rough result has had fewer moves. It shows where the mass is, and no more.

    Raises
    ------
    TooFarError
        If that takes more than ``most`` temperatures.
    """
    whole, target = target, target.lean()
    start = start or target.origin.prior
    theta, allowed = (start.draw(count, rng), 1.0) if start else prior_draws(target, count, rng)
    target, log_evidence = replace(target, power=0.0, is_whole=True, start=start), math.log(allowed)
    population = target.run(theta, Keys.fresh(count, rng, epochs))
    for _ in range(most):
        slope = target.slope(population)
        rise = largest_rise(np.zeros(count), slope, 1 - target.power, _KEPT_ESS)
        weights = Weights.equal(count).times(rise * slope)
        if not weights.ess:
            break
        log_evidence += weights.log_total
        target = replace(target, power=1.0 if rise == 1 - target.power else target.power + rise)
        population = population.take(np.sort(equal_weight(weights.normalised, count, rng)))
        sweeps = 3 + len(theta) // 2 if is_rough else None
        population = rejuvenate(target, population, rng, sweeps).population
        report(target.power)
        if target.power == 1:
            if not is_rough:
                direct = importance_sampled(target, population.theta, rng)[1]
                log_evidence = direct.log_total if direct.ess > PRECISE * count else log_evidence
            if whole.inner is not target.inner and not is_rough:
                population = whole.run(population.theta, population.keys)
            return population, log_evidence
    raise TooFarError(f"tempering reached a power of {target.power:.2g}")


def exchanged(
    target: Target, draws: Array, rng: np.random.Generator, epochs: tuple[int, ...] = (0,)
) -> tuple[Population, Weights]:
    """Return particles with the inner filters of ``target``, in place of ``draws`` that had other filters.

    A filter cannot simply be swapped, since its particle was chosen partly for its estimate. So the draws
    only shape a proposal, and new particles are weighed against it; by degrees, if one step leaves too few.
    The weights' total is the evidence of the steps that are scored.

    Raises
    ------
    TooFarError
    """
    count = draws.shape[1]
    population, weights = importance_sampled(target, draws, rng, epochs)
    if weights.ess >= PRECISE * count:
        return population, weights
    start = FittedMixture.fit(draws, rng).with_tails() if len(draws) else None
    population, log_evidence = tempered(target, start, count, rng, epochs=epochs)
    return population, Weights.equal(count).times(np.full(count, log_evidence))

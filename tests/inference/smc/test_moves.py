"""Moves and tempering, on a posterior that is known: a gamma for each of two Poisson rates."""

from dataclasses import replace

import numpy as np
import pymc as pm
import pytest
from scipy import special, stats

import driftbayes as db
from driftbayes.inference import filters, smc
from driftbayes.inference.smc.moves import rejuvenate
from driftbayes.inference.smc.tempering import tempered

COUNTS = np.array([[0, 7], [1, 4], [0, 9], [3, 30]])
PARTICLES = 4000


@pytest.fixture(scope="module")
def target():
    with pm.Model(coords={"time": range(4), "unit": range(2)}) as model:
        pm.Poisson("y", pm.Gamma("rate", 2, 1, dims="unit"), observed=COUNTS, dims=("time", "unit"))
    sampler = db.ParticleFilter(model, random_seed=0)._known.held.sampler
    return sampler.whole_target(smc.own_record(sampler.space)[0], threads=1)


def exact(power):
    """With the last step's likelihood raised to ``power``."""
    return stats.gamma((2 + COUNTS[:3].sum(axis=0) + power * COUNTS[3])[:, None], scale=1 / (4 + power))


def assert_draws_of(theta, distribution):
    for ranks in distribution.cdf(np.exp(theta)):
        assert stats.kstest(ranks, "uniform").statistic < 0.04  # 0.1% for 2,400 independent draws


@pytest.mark.parametrize("power", [0.3, 1.0])
def test_moves_renew_the_particles_and_leave_their_target_unchanged(target, power):
    rng, target = np.random.default_rng(0), replace(target, power=power)
    start = np.log(exact(power).rvs((2, PARTICLES), rng))
    population = target.run(start, filters.Keys.fresh(PARTICLES, rng))
    for _ in range(10):
        population = rejuvenate(target, population, rng).population
    assert (population.theta != start).all()
    assert_draws_of(population.theta, exact(power))


def test_tempering_from_the_prior_gives_the_posterior_and_the_evidence(target):
    population, log_evidence = tempered(target, None, PARTICLES, np.random.default_rng(1))
    shapes = 2 + COUNTS.sum(axis=0)
    expected = (special.gammaln(shapes) - shapes * np.log(5)).sum() - special.gammaln(COUNTS + 1).sum()
    assert log_evidence == pytest.approx(expected, abs=4 / np.sqrt(PARTICLES))
    assert_draws_of(population.theta, exact(1.0))


def test_a_likelihood_carries_only_what_it_reads():
    y = np.random.default_rng(2).normal(size=9).cumsum()
    with pm.Model(coords={"time": range(9)}) as model:
        first, steps = pm.Normal("first", shape=4), pm.Normal("steps", dims="time")
        level = pm.math.concatenate([first.sum()[None], pm.HalfNormal("drift") * steps[1:]]).cumsum()
        pm.Normal("y", level, 0.5, observed=y, dims="time")
    pf = db.ParticleFilter(model)
    inner = pf._known.held.sampler.inner
    assert inner.lean.parts[0].live[-1] == 2 < inner.parts[0].live[-1]
    covariance = 4 + 0.49 * np.minimum.outer(np.arange(9), np.arange(9)) + 0.25 * np.eye(9)
    assert pf.log_likelihood(drift=0.7) == pytest.approx(stats.multivariate_normal(cov=covariance).logpdf(y))

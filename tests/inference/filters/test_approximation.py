"""Paths of a Gaussian approximation in place of particles, against integration on a grid."""

from dataclasses import replace
from functools import cache

import numpy as np
import pymc as pm
import pytest
from scipy import special, stats

import driftbayes as db
from driftbayes.inference import filters, smc
from driftbayes.inference.smc.effort import approximation_serves, can_approximate
from driftbayes.inference.smc.tempering import exchanged

T = 40
RNG = np.random.default_rng(0)
LEVEL = (0.25 * RNG.normal(size=T)).cumsum()
COUNTS = RNG.poisson(np.exp(1 + LEVEL))
RETURNS = np.exp(LEVEL / 2) * RNG.standard_t(5, T)
DAYS = np.sort(RNG.integers(0, T, 150))
DOSES = RNG.normal(size=150)
CURED = RNG.random(150) < special.expit(LEVEL[DAYS] + DOSES)
GRID = np.linspace(-6, 6, 401)
SCALES = stats.lognorm(0.5, scale=np.exp(-1.5)).ppf((np.arange(60) + 0.5) / 60)  # equally likely beforehand


def returns(h):
    pm.StudentT("y", nu=5, sigma=pm.math.exp(h / 2), observed=RETURNS, dims="time")


def rows(h):
    pm.Bernoulli("y", logit_p=h[pm.Data("day", DAYS)] + pm.Data("dose", DOSES), observed=CURED)


def counts(h):
    pm.Poisson("y", pm.math.exp(1 + h), observed=COUNTS, dims="time")


LIKELIHOODS = {
    counts: stats.poisson(np.exp(1 + GRID)).pmf(COUNTS[:, None]),
    returns: stats.t(5, scale=np.exp(GRID / 2)).pdf(RETURNS[:, None]),
    rows: np.array([
        stats.bernoulli(special.expit(GRID + DOSES[own, None])).pmf(CURED[own, None]).prod(axis=0)
        for own in np.arange(T)[:, None] == DAYS
    ]),
}  # fmt: skip
BY_NAME = {"ids": lambda function: function.__name__}


def build(likelihood, is_centred=True):
    with pm.Model(coords={"time": range(T)}) as model:
        scale = pm.LogNormal("scale", -1.5, 0.5)
        if is_centred:
            h = pm.GaussianRandomWalk("h", sigma=scale, init_dist=pm.Normal.dist(), dims="time")
        else:
            z = pm.Normal("z", dims="time")
            h = pm.Deterministic("h", pm.math.concatenate([z[:1], scale * z[1:]]).cumsum(), dims="time")
        likelihood(h)
    return model


@cache
def on_grid(likelihood, scale):
    """Return the log likelihood, and the smoothed path's mean and mean square."""
    move, beliefs, total = stats.norm(GRID, scale).pdf(GRID[:, None]) * 0.03, [], 0.0
    for factor in LIKELIHOODS[likelihood]:
        mass = (move @ beliefs[-1] if beliefs else stats.norm.pdf(GRID) * 0.03) * factor
        total += np.log(mass.sum())
        beliefs.append(mass / mass.sum())
    later, smoothed = np.ones(len(GRID)), []
    for belief, factor in zip(beliefs[::-1], LIKELIHOODS[likelihood][::-1], strict=True):
        smoothed.insert(0, belief * later / (belief @ later))
        later = move.T @ (later * factor)
    return total, np.array(smoothed) @ GRID, np.array(smoothed) @ GRID**2


def posterior(likelihood):
    totals, means, squares = map(np.array, zip(*(on_grid(likelihood, s) for s in SCALES), strict=True))
    weights = special.softmax(totals)
    path = weights @ means
    return (
        special.logsumexp(totals) - np.log(len(SCALES)),
        weights,
        path,
        np.sqrt(weights @ squares - path**2),
    )


def target_of(model):
    sampler = db.ParticleFilter(model, random_seed=0)._known.held.sampler
    return sampler.whole_target(smc.own_record(sampler.space)[0], threads=1)


@pytest.mark.parametrize("approximated", [T, T // 2])
@pytest.mark.parametrize("likelihood", LIKELIHOODS, **BY_NAME)
def test_the_estimate_is_unbiased_at_each_value(likelihood, approximated):
    target = replace(target_of(build(likelihood)), effort=filters.Effort(64, False, approximated))
    for scale in 0.08, 0.5:
        keys = filters.Keys.fresh(3000, np.random.default_rng(1))
        found = target.run(np.full((1, 3000), np.log(scale)), keys).log_likelihood
        ratios = np.exp(found - on_grid(likelihood, scale)[0])
        assert stats.sem(ratios) < 0.03
        assert abs(ratios.mean() - 1) < 4 * stats.sem(ratios) + 1e-4


def test_a_filter_depends_neither_on_its_neighbours_nor_on_the_threads():
    target = replace(target_of(build(returns)), effort=filters.Effort(64, False, T))
    theta, keys = np.linspace(-6, 2, 600)[None], filters.Keys.fresh(600, np.random.default_rng(2))
    together = replace(target, threads=2).run(theta, keys).log_likelihood
    some = np.array([0, 299, 599])
    np.testing.assert_array_equal(target.run(theta[:, some], keys.take(some)).log_likelihood, together[some])


@pytest.mark.parametrize(
    "likelihood",
    [
        lambda h: pm.Normal("y", h**2, 0.1, observed=(2 + LEVEL) ** 2, dims="time"),
        lambda h: pm.StudentT("y", nu=4, mu=h, sigma=0.2, observed=LEVEL, dims="time"),
        lambda h: pm.ZeroInflatedPoisson("y", 0.7, pm.math.exp(h), observed=np.arange(T) % 3, dims="time"),
    ],
    ids=["two roots", "outliers", "extra zeros"],
)
def test_a_likelihood_that_may_give_several_modes_keeps_its_particles(likelihood):
    target = target_of(build(likelihood))
    assert target.inner.approximations
    assert not can_approximate(target, target.inner.typical, np.random.default_rng(3))


@pytest.mark.parametrize(
    "likelihood",
    [
        lambda h: pm.Poisson("y", pm.math.exp(5 * h), observed=np.zeros(T), dims="time"),
        lambda h: pm.Bernoulli("y", logit_p=5 * h, observed=np.arange(T) >= 20, dims="time"),
        lambda h: pm.Censored("y", pm.Normal.dist(h, 0.3), 0, None, observed=np.arange(T) // 20, dims="time"),
        lambda h: pm.Uniform("y", h - 1, h + 1, observed=LEVEL, dims="time"),
    ],
    ids=["zeros", "a switch", "censored", "walls"],
)
def test_so_does_one_that_levels_off_or_ends(likelihood):
    target = target_of(build(likelihood))
    assert target.inner.approximations
    assert not approximation_serves(target, target.inner.typical, np.random.default_rng(3))


def assert_right(pf, draws, likelihood):
    """To four Monte Carlo errors of 300 effective draws."""
    evidence, weights, path, sds = posterior(likelihood)
    mean, error = weights @ SCALES, 4 / np.sqrt(300)
    sd = np.sqrt(weights @ SCALES**2 - mean**2)
    assert "paths of a Gaussian" in pf.describe()
    assert abs(pf.log_evidence - evidence) < error
    assert abs(pf.mean("scale") - mean) < error * sd
    assert abs(np.log(pf.sd("scale") / sd)) < error
    assert (abs(draws["h"].mean(("chain", "draw")) - path) < error * sds).all()
    assert (abs(np.log(draws["h"].std(("chain", "draw")) / sds)) < error).all()


@pytest.mark.parametrize(("likelihood", "is_centred"), [(returns, True), (rows, True), (counts, False)])
def test_fit_gives_the_posterior_and_whole_paths(likelihood, is_centred, monkeypatch):
    monkeypatch.setattr("driftbayes.filtering.fitting._LONG_WALK", T)
    pf = db.ParticleFilter(build(likelihood, is_centred), random_seed=0)
    result = pf.fit()
    assert "paths of a Gaussian" in result.attrs["summary"]
    assert_right(pf, result["posterior"], likelihood)


@pytest.mark.slow
@pytest.mark.parametrize("history", [0, 6])
def test_run_gives_them_too_and_goes_on_exactly_from_a_checkpoint(history, tmp_path):
    pf = db.ParticleFilter(build(returns), history=history, ess_threshold=1.0, random_seed=0)
    assert_right(pf, pf.run(smooth=True, draws=1000)["posterior"], returns)
    _, _, path, sds = posterior(returns)
    assert abs(pf.mean("h", lag=history) - path[-1 - history]) < 0.23 * sds[-1 - history]
    pf.save(tmp_path / "state")
    loaded = db.load(tmp_path / "state", model=build(returns))
    for value in 0.3, -25.0, np.nan, 8.0:
        assert loaded.step(y=value) == pf.step(y=value)


def test_an_exchange_is_exact_even_from_draws_that_are_not_the_posterior_s():
    rng, target = np.random.default_rng(4), target_of(build(returns))
    evidence, weights, _, _ = posterior(returns)
    mean = weights @ np.log(SCALES)
    sd = np.sqrt(weights @ np.log(SCALES) ** 2 - mean**2)
    population, found = exchanged(target, rng.normal(mean + sd, sd, (1, 2000)), rng)
    assert found.ess > 300
    assert abs(found.normalised @ population.theta[0] - mean) < 4 * sd / np.sqrt(found.ess)
    assert abs(found.log_total - evidence) < 4 / np.sqrt(found.ess)

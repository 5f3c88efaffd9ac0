"""The Kalman filter under diffuse priors and in many dimensions, and the sites' search for other modes."""

import numpy as np
import pymc as pm
import pytest
from scipy import stats

import driftbayes as db
from driftbayes.inference.filters import kalman
from driftbayes.inference.filters.factored import FactoredGaussian
from driftbayes.inference.filters.sites import fit_site
from driftbayes.inference.graph import scalars
from driftbayes.inference.numerics.gaussian_draws import draw_in_turn


def covariance_of(gaussian):
    factors = np.zeros((len(gaussian.mean),) * 2)
    factors[np.tril_indices(len(factors))] = [x.value for line in gaussian.lower for x in line]
    unit = np.tril(factors, -1) + np.eye(len(factors))
    return unit * factors.diagonal() @ unit.T


@pytest.mark.parametrize("seed", range(8))
def test_the_factors_follow_the_textbook_filter(seed):
    """A tape folds constants, so its formulas are numbers here. The first covariance may be singular."""
    rng, tape = np.random.default_rng(seed), scalars.Tape()
    size = rng.integers(2, 6)
    mean, root, seen = (
        rng.normal(size=size),
        rng.normal(size=(size, rng.integers(1, 7))),
        rng.normal(size=size),
    )
    move, shocks = (rng.normal(size=(size, n)) * (rng.random((size, n)) < 0.6) for n in (size, 2))
    slots = [*map(tape.constant, [*mean, *(root @ root.T)[np.tril_indices(size)]])]
    found = FactoredGaussian.from_slots(slots, size, tape.zero)
    rows = [[dict(enumerate(map(tape.constant, row))) for row in matrix] for matrix in (move, shocks, [seen])]
    found = found.moved(found.mean, *rows[:2]).observe(tape.constant(0.7), rows[2][0], tape.constant(4.0))
    again = FactoredGaussian.from_slots(found.slots, size, tape.zero)

    prior = move @ root @ root.T @ move.T + shocks @ shocks.T
    spread, residual = seen @ prior @ seen + 0.25, 0.7 + seen @ mean
    gain = prior @ seen / spread
    np.testing.assert_allclose(covariance_of(again), prior - spread * np.outer(gain, gain), atol=1e-9)
    np.testing.assert_allclose([x.value for x in again.mean], mean - gain * residual, atol=1e-9)
    assert found.log_mass.value == pytest.approx(-(np.log(4 * spread) + residual**2 / spread) / 2)


@pytest.mark.parametrize(
    ("size", "prior_sd", "drift"), [(12, 1e7, 0), pytest.param(3, 1e6, 0.02, marks=pytest.mark.slow)]
)
def test_a_diffuse_prior_gives_the_least_squares_answer(size, prior_sd, drift):
    rng, steps, noise = np.random.default_rng(0), 20, 0.01
    X, y = rng.normal(size=(steps, size)), rng.normal(size=steps) * noise
    with pm.Model(coords={"time": range(steps), "term": range(size)}) as model:
        beta = pm.Normal("beta", 0, prior_sd, dims="term")
        level = drift * pm.Normal("z", dims="time").cumsum() if drift else 0
        pm.Normal("y", pm.Data("X", X, dims=("time", "term")) @ beta + level, noise, observed=y, dims="time")
    pf = db.ParticleFilter(model, particles=4000, random_seed=0)
    posterior = pf.run(draws=4000, smooth=True, predictive=False)["posterior"]

    design = np.c_[X, drift * np.tri(steps)] / noise
    prior = np.r_[np.full(size, prior_sd**-2), np.ones(steps)]
    covariance = np.linalg.inv(design.T @ design + np.diag(prior))
    mean, sd = covariance @ design.T @ y / noise, np.sqrt(covariance.diagonal())
    log_root = (np.linalg.slogdet(covariance)[1] + np.log(prior).sum()) / 2
    exact = stats.norm.logpdf(y, noise * design @ mean, noise).sum() - prior @ mean**2 / 2 + log_root
    assert pf.log_evidence == pytest.approx(exact, abs=1e-5)
    drawn = np.hstack([posterior[name][0] for name in ("beta", "z") if name in posterior])
    scores = (drawn - mean[: drawn.shape[1]]) / sd[: drawn.shape[1]]
    assert np.abs([scores.mean(axis=0), scores.std(axis=0) - 1]).max() < 4.5 / 4000**0.5


@pytest.mark.parametrize("seed", range(4))
def test_draws_on_arrays_are_those_that_are_written_out(seed):
    rng, tape = np.random.default_rng(seed), scalars.Tape()
    root, values = rng.normal(size=(5, 3 + seed)), rng.normal(size=5)
    moments = np.r_[rng.normal(size=5), (root @ root.T)[np.tril_indices(5)]]
    gaussian = kalman.Gaussian.from_slots([*map(tape.constant, moments)], 5, tape.zero)
    written = gaussian.draw(*([*map(tape.constant, part)] for part in (values[:2], values[2:])))
    drawn = draw_in_turn(5, 2, np.r_[moments, values][:, None])
    np.testing.assert_allclose(drawn[:, 0], [x.value for x in written], atol=1e-9)


def walks(size, counts=False):
    X = np.random.default_rng(0).normal(size=(4, size))
    with pm.Model(coords={"time": range(4), "term": range(size)}) as model:
        beta = pm.GaussianRandomWalk("beta", init_dist=pm.Normal.dist(), dims=("term", "time"))
        mean = (beta.T * pm.Data("X", X, dims=("time", "term"))).sum(axis=1) * pm.HalfNormal("scale")
        if counts:
            pm.Poisson("y", pm.math.exp(mean), observed=np.ones(4), dims="time")
        else:
            pm.Normal("y", mean, observed=X[:, 0], dims="time")
    return model


@pytest.mark.slow
def test_a_filter_that_draws_on_arrays_gives_the_same_paths(monkeypatch):
    def paths():
        return db.ParticleFilter(walks(3), particles=300, random_seed=0).run(smooth=True, draws=200)[
            "posterior"
        ]

    written = paths()
    monkeypatch.setattr(kalman, "_MOST_WRITTEN_OUT", 0)
    np.testing.assert_allclose(paths()["beta"], written["beta"], atol=1e-8)


@pytest.mark.slow
def test_a_kalman_filter_that_is_too_large_is_found_when_it_is_built(monkeypatch):
    monkeypatch.setattr(scalars, "LARGEST_RESERVE", 100)
    assert "Kalman filter of 4 dimensions has too many" in db.ParticleFilter(walks(4, counts=True)).describe()


@pytest.mark.parametrize(
    ("likelihood", "has_other_modes"),
    [
        (lambda x: -50 * (x[0] ** 2 - 1) ** 2, True),
        (lambda x: -50 * ((x[0] + 3) ** 2 - 9) ** 2, False),  # the other is six SDs away
        (lambda x: -200 * (np.hypot(x[0] + 4, x[1]) - 4) ** 2, False),  # a curved ridge
        (lambda x: -np.logaddexp(0, 5 * x[0] - 8 * x[1]) - np.logaddexp(0, 9 * x[1]), False),
    ],
    ids=["two roots", "a distant root", "an arc", "concave"],
)
def test_only_a_true_second_mode_is_reported(likelihood, has_other_modes):
    assert fit_site(likelihood, np.array([0.1, 0.0]), np.eye(2))[1] == has_other_modes

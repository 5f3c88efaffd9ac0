"""Finite chains that share a continuous state, against importance sampling with a forward pass in NumPy."""

from functools import cache

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from scipy.special import expit

import driftbayes as db

YEARS, SITES, DRAWS = 5, 12, 200_000
FOUND = (np.random.default_rng(0).random((YEARS, SITES)) < np.linspace(0.1, 0.6, SITES)).astype(float)
FOUND[2, :3] = np.nan
ARRIVAL = 0.2


def yearly(spread):
    return pm.math.invlogit(1 + spread * pm.Normal("effect", dims="time"))


def wandering(spread):
    walk = pm.GaussianRandomWalk("effect", sigma=spread, init_dist=pm.Normal.dist(1, 0.5), dims="time")
    return pm.math.invlogit(walk)


def bounded(spread):
    return pm.Beta("effect", 2 / spread, 1 / spread, dims="time")


PRIORS = {
    yearly: lambda rng, spread: expit(1 + spread * rng.normal(size=(YEARS, DRAWS))),
    wandering: lambda rng, spread: expit(
        np.vstack([rng.normal(1, 0.5, DRAWS), spread * rng.normal(size=(YEARS - 1, DRAWS))]).cumsum(axis=0)
    ),
    bounded: lambda rng, spread: rng.beta(2 / spread, 1 / spread, (YEARS, DRAWS)),
}


def build(shared=yearly, found=FOUND, scale=0.4):
    def year(stay, present):
        now = pm.Bernoulli.dist(p=pt.switch(present, stay, ARRIVAL))
        return now, pm.pytensorf.collect_default_updates([now])

    def years(first, stay, size):
        return pytensor.scan(year, sequences=[stay], outputs_info=[first])[0]

    with pm.Model(coords={"time": range(len(found)), "site": range(found.shape[1])}) as model:
        stay = pm.Deterministic("stay", shared(pm.LogNormal("spread", -0.7, scale)), dims="time")
        first = pm.Bernoulli("first", 0.6, dims="site")
        present = pm.CustomDist("present", first, stay, dist=years, dims=("time", "site"), dtype="int64")
        pm.Bernoulli("found", pm.Beta("detect", 3, 3) * present, observed=found, dims=("time", "site"))
    return model


@cache
def oracle(shared):
    """Return the log evidence, means and SDs by name, and the chance of presence at each year and site."""
    rng = np.random.default_rng(1)
    spread, detect = rng.lognormal(-0.7, 0.4, DRAWS), rng.beta(3, 3, DRAWS)
    stay = PRIORS[shared](rng, spread)

    def likelihood(site, known=None):
        absent, present = 0.4, 0.6
        for year, seen in enumerate(FOUND[:, site]):
            arrived = absent * ARRIVAL + present * stay[year]
            absent, present = (absent + present - arrived) * (year != known), arrived
            if not np.isnan(seen):
                absent, present = absent * (1 - seen), present * (detect if seen else 1 - detect)
        return absent + present

    by_site = np.array([likelihood(site) for site in range(SITES)])
    total = by_site.prod(axis=0)
    weights, moments = total / total.sum(), {}
    assert 1 / (weights @ weights) > 10_000
    for name, values in {"spread": spread, "detect": detect, "stay": stay}.items():
        moments[name] = values @ weights, np.sqrt(values**2 @ weights - (values @ weights) ** 2)
    chances = [[likelihood(s, year) / by_site[s] @ weights for s in range(SITES)] for year in range(YEARS)]
    return np.log(total.mean()), moments, np.array(chances)


pytestmark = pytest.mark.filterwarnings(
    "ignore:Scan return signature", "ignore::pymc.exceptions.ImputationWarning", "ignore:invalid value"
)


def assert_is_the_posterior(pf, result, shared):
    """With 400 effective draws, a mean's error is 0.05 SD, and a chance's at most 0.025. Four are allowed."""
    log_evidence, moments, chances = oracle(shared)
    posterior = result["posterior"]
    for name, (mean, sd) in moments.items():
        assert np.all(np.abs(posterior[name].mean(("chain", "draw")) - mean) < 0.2 * sd), name
        assert np.allclose(posterior[name].std(("chain", "draw")), sd, rtol=0.2), name
    assert np.abs(posterior["present"].mean(("chain", "draw")) - chances).max() < 0.1
    assert pf.log_evidence == pytest.approx(log_evidence, abs=0.3)


@pytest.mark.parametrize("shared", PRIORS, ids=lambda function: function.__name__)
def test_a_fit_sums_out_each_chain(shared):
    pf = db.ParticleFilter(build(shared), random_seed=0)
    assert f"each of {SITES} finite chains" in pf.describe()
    assert_is_the_posterior(pf, pf.fit(), shared)


def test_so_does_a_run():
    pf = db.ParticleFilter(build(wandering), random_seed=0)
    assert_is_the_posterior(pf, pf.run(smooth=True, draws=1000), wandering)


def test_it_is_saved_stepped_and_updated(tmp_path, capsys):
    pf = db.ParticleFilter(build(found=FOUND[:4]), random_seed=0)
    pf.fit()
    pf.save(tmp_path / "state")
    loaded = db.load(tmp_path / "state", model=build(found=FOUND[:4]))
    assert loaded.step(found=FOUND[4]) == pf.step(found=FOUND[4])
    mean, sd = oracle(yearly)[1]["stay"]
    assert pf.mean("stay") == pytest.approx(mean[-1], abs=0.2 * sd[-1])

    pf = db.load(tmp_path / "state", model=build(), update=True)
    capsys.readouterr()
    assert_is_the_posterior(pf, pf.update(build()), yearly)
    assert "Nothing has changed" in capsys.readouterr().err
    pf.update(build(scale=0.1))
    assert pf.sd("spread") == pytest.approx(0.05, rel=0.2)


def test_a_state_that_follows_the_chains_is_left_to_particles():
    with pm.Model(coords={"time": range(YEARS), "site": range(SITES)}) as model:
        wet = pm.Bernoulli("wet", 0.5, dims=("time", "site"))
        flow = pm.Normal("flow", wet.sum(axis=1), dims="time")
        pm.Poisson("count", pm.math.exp(flow / 5), observed=np.arange(YEARS), dims="time")
    assert "whole paths" not in db.ParticleFilter(model).describe()


def test_the_reference_sums_them_out_too():
    trace = db.sample_reference(build(), random_seed=0)
    assert (trace.attrs["sampler"], trace.attrs["converged"]) == ("HMC", True)
    assert np.abs(trace["posterior"]["present"].mean(("chain", "draw")) - oracle(yearly)[2]).max() < 0.1

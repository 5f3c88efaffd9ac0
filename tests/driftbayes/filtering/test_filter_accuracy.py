"""The plain particle filter against exact answers: Gaussian conditioning, and integration on a grid."""

from functools import partial

import numpy as np
import pymc as pm
import pytest
from scipy import special, stats

import driftbayes as db

pytestmark = pytest.mark.usefixtures("with_the_kernel")

CloudFilter = partial(db.ParticleFilter, parameters="kernel")  # which marginalises nothing
T, REPLICATES = 25, 16
TIME = {"time": range(T)}


def assert_agrees(replicates, exact):
    """Within the Monte Carlo error of independent replicates, at 0.1% over all entries."""
    errors = np.abs(np.mean(replicates, axis=0) - exact) / stats.sem(replicates)
    assert errors.max() < stats.t(len(replicates) - 1).isf(0.0005 / errors.size)


def assert_evidence_agrees(tree, exact):
    assert_agrees(np.exp(tree["filter_stats"]["log_evidence"].values - exact), 1.0)


def kalman(y, transition, step_covariance, noise_covariance):
    """Return filtered means and SDs, smoothed means and the log evidence, from a standard normal start."""
    mean, covariance, evidence, past = np.zeros(y.shape[1]), np.eye(y.shape[1]), 0.0, []
    for now, row in enumerate(y):
        if now:
            mean, covariance = transition * mean, transition**2 * covariance + step_covariance
        if (seen := ~np.isnan(row)).any():
            total = (covariance + noise_covariance)[np.ix_(seen, seen)]
            evidence += stats.multivariate_normal(mean[seen], total).logpdf(row[seen])
            gain = covariance[:, seen] @ np.linalg.inv(total)
            mean, covariance = mean + gain @ (row - mean)[seen], covariance - gain @ covariance[seen]
        past.append((mean, covariance))
    smoothed = [mean]
    for mean, covariance in past[-2::-1]:
        gain = transition * covariance @ np.linalg.inv(transition**2 * covariance + step_covariance)
        smoothed.insert(0, mean + gain @ (smoothed[0] - transition * mean))
    means, sds = np.array([m for m, _ in past]), np.sqrt([np.diag(c) for _, c in past])
    return means, sds, np.array(smoothed), evidence


def series(seed, width=1):
    rng = np.random.default_rng(seed)
    return (0.5 * rng.normal(size=(T, width))).cumsum(axis=0) + rng.normal(size=(T, width))


def local_level(y, scale=lambda: 0.5, noise=1.0):
    with pm.Model(coords=TIME) as model:
        h = pm.GaussianRandomWalk("h", sigma=scale(), init_dist=pm.Normal.dist(), dims="time")
        pm.Normal("y", h, noise, observed=y[:, 0], dims="time")
    return model


@pytest.mark.parametrize(
    "options",
    [
        {"resampling": "systematic", "ess_threshold": 1.0},
        {"resampling": "stratified", "ess_threshold": 0.2},
        {"resampling": "residual"},
        {"resampling": "multinomial"},
        {"proposal": "guided"},
    ],
    ids=str,
)
def test_kalman(options):
    means, sds, _, evidence = kalman(y := series(0), 1.0, 0.25, 1.0)
    tree = CloudFilter(local_level(y), particles=2000, random_seed=0, **options).run(replicates=REPLICATES)
    assert_agrees(tree["filtered"]["h"].mean("draw").values, means[:, 0])
    assert_agrees(tree["filtered"]["h"].std("draw").values, sds[:, 0])
    assert_evidence_agrees(tree, evidence)


def test_a_sharp_likelihood_is_guided_without_being_asked():
    means, _, _, evidence = kalman(y := series(1) / 3, 1.0, 0.25, 1e-8)
    tree = CloudFilter(local_level(y, noise=1e-4), ess_threshold=1, random_seed=0).run(replicates=8)
    assert tree["filter_stats"]["ess"].min() > 500
    assert_agrees(tree["filtered"]["h"].mean("draw").values, means[:, 0])
    assert_evidence_agrees(tree, evidence)


def test_a_step_that_few_parents_can_reach_keeps_its_particles_and_says_so():
    y = series(7)
    y[-1] = kalman(y, 1.0, 0.25, 1.0)[0][-2] + 4.5  # 3.5 predictive SDs away
    means, sds, _, evidence = kalman(y, 1.0, 0.25, 1.0)
    pf = CloudFilter(local_level(y), particles=4000, proposal="guided", random_seed=0)
    tree = pf.run(replicates=REPLICATES)
    assert_agrees(tree["filtered"]["h"].mean("draw").values, means[:, 0])
    assert_agrees(tree["filtered"]["h"].std("draw").values, sds[:, 0])
    assert_evidence_agrees(tree, evidence)
    assert pf.ess > 3000
    assert len(np.unique(pf.values("h"))) == 4000
    assert tree["filter_stats"]["ess"].isel(time=-1).median() < 1000  # about a tenth of the parents reach


@pytest.mark.filterwarnings("ignore::pymc.exceptions.ImputationWarning")
@pytest.mark.slow
def test_kalman_with_correlated_series_and_missing_entries():
    y, steps, noise = series(2, 2), np.array([[0.25, 0.1], [0.1, 0.3]]), np.array([[1.0, -0.4], [-0.4, 1.2]])
    y[3, 0] = y[7] = y[-1, 1] = np.nan
    with pm.Model(coords=TIME | {"series": range(2)}) as model:
        start = pm.MvNormal.dist(np.zeros(2), np.eye(2))
        h = pm.MvGaussianRandomWalk("h", np.zeros(2), cov=steps, init_dist=start, dims=("time", "series"))
        pm.MvNormal("y", h, noise, observed=y, dims=("time", "series"))
    means, _, smoothed, evidence = kalman(y, 1.0, steps, noise)
    pf = CloudFilter(model, particles=3000, random_seed=0)
    tree = pf.run(replicates=REPLICATES, smooth=True, draws=100)
    assert_agrees(tree["filtered"]["h"].mean("draw").values, means)
    assert_agrees(tree["posterior"]["h"].mean("draw").values, smoothed)
    assert_evidence_agrees(tree, evidence)
    assert len(np.unique(tree["posterior"]["h"][0, :, 0, 0])) > 80  # parents alone would have merged


@pytest.mark.slow
def test_fixed_lag_smoothing_and_forecasts():
    means, sds, smoothed, _ = kalman(y := series(3), 1.0, 0.25, 1.0)
    model, found = local_level(y), []
    for seed in range(10):
        pf = CloudFilter(model, particles=2000, history=4, random_seed=seed)
        pf.run()
        ahead = pf.forecast(3)["predictions"]["y"].isel(time=-1)
        paths = pf.sample_paths()["posterior"]["h"]
        found.append([pf.mean("h", lag=4), paths.sel(time=T - 3).mean(), ahead.mean(), ahead.var()])
    exact = [smoothed[-5, 0], smoothed[-3, 0], means[-1, 0], sds[-1, 0] ** 2 + 3 * 0.25 + 1]
    assert_agrees(np.array(found, dtype=float), exact)


@pytest.mark.parametrize("centred", [True, False])
@pytest.mark.slow
def test_a_drift_scale_is_learned_and_stays_diverse(centred):
    y, scales = series(4), np.exp(np.linspace(-3, 1.5, 60))
    log_joint = [kalman(y, 1.0, s**2, 1.0)[3] + stats.norm(-1, 0.5).logpdf(np.log(s)) for s in scales]
    posterior = special.softmax(log_joint)
    with pm.Model(coords=TIME) as model:
        scale = pm.LogNormal("scale", -1, 0.5)
        if centred:
            h = pm.GaussianRandomWalk("h", sigma=scale, init_dist=pm.Normal.dist(), dims="time")
        else:
            h = pm.Normal("start") + scale * (pm.Normal("z", dims="time") * (np.arange(T) > 0)).cumsum()
        pm.Normal("y", h, 1.0, observed=y[:, 0], dims="time")
    pf = CloudFilter(model, particles=4000, random_seed=0)
    draws = pf.run(replicates=REPLICATES)["posterior"]["scale"]
    assert_agrees(draws.mean("draw").values, posterior @ scales)
    assert_agrees(draws.var("draw").values, posterior @ scales**2 - (posterior @ scales) ** 2)
    assert len(np.unique(pf.values("scale"))) == 4000


def test_smoothed_paths_average_over_a_learned_scale():
    y, scales = series(6), stats.lognorm(0.8, scale=np.exp(-1)).ppf((np.arange(60) + 0.5) / 60)
    _, _, smoothed, evidence = zip(*(kalman(y, 1.0, scale**2, 1.0) for scale in scales), strict=True)
    pf = CloudFilter(local_level(y, lambda: pm.LogNormal("scale", -1, 0.8)), random_seed=0)
    paths = pf.run(replicates=REPLICATES, smooth=True, draws=200)["posterior"]["h"]
    assert_agrees(paths.mean("draw").values, special.softmax(evidence) @ np.array(smoothed)[..., 0])


@pytest.mark.parametrize("proposal", ["bootstrap", "guided"])
@pytest.mark.parametrize("family", ["volatility", "counts"])
@pytest.mark.slow
def test_grid_filter(family, proposal):
    rng, grid = np.random.default_rng(5), np.linspace(-6, 6, 1201)
    given = (
        (lambda h: stats.poisson(np.exp(h)))
        if family == "counts"
        else (lambda h: stats.norm(0, np.exp(h / 2)))
    )
    y = given(1 + np.sin(np.arange(T) / 4)).rvs(random_state=rng)
    mass, means, evidence = stats.norm.pdf(grid) * 0.01, [], 0.0
    transition = stats.norm(0.9 * grid, 0.4).pdf(grid[:, None]) * 0.01
    for value in y:
        mass = mass * (given(grid).pmf(value) if family == "counts" else given(grid).pdf(value))
        evidence += np.log(mass.sum())
        means.append(grid @ mass / mass.sum())
        mass = transition @ mass / mass.sum()
    with pm.Model(coords=TIME) as model:
        h = pm.AR("h", [0.9], sigma=0.4, init_dist=pm.Normal.dist(), dims="time")
        if family == "counts":
            pm.Poisson("y", pm.math.exp(h), observed=y, dims="time")
        else:
            pm.Normal("y", 0, pm.math.exp(h / 2), observed=y, dims="time")
    tree = CloudFilter(model, particles=2000, proposal=proposal, random_seed=0).run(replicates=REPLICATES)
    assert_agrees(tree["filtered"]["h"].mean("draw").values, means)
    assert_evidence_agrees(tree, evidence)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::driftbayes.CollapseWarning")
def test_the_guide_keeps_particles_alive_on_batches_where_the_bootstrap_cannot():
    batches = db.simulate.rotating(steps=30, rows_per_class=50, random_seed=1).batches()
    model = db.models.drifting_gaussians(batches)
    ess = {
        proposal: CloudFilter(model, proposal=proposal, random_seed=0).run()["filter_stats"]["ess"].median()
        for proposal in ("auto", "bootstrap")
    }
    assert ess["auto"] > 100
    assert ess["bootstrap"] < 50


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::driftbayes.CollapseWarning")
@pytest.mark.parametrize(
    "options",
    [
        {"velocity_drift": None, "share_drift": None, "common_drift": 0.5},
        {"covariance": "full", "tail_df": 5, "components": 2},
        {"covariance": "spherical", "mean_drift": 0.0, "variance_drift": 0.0},
    ],
    ids=str,
)
@pytest.mark.parametrize("parameters", ["auto", "kernel"])
def test_the_drift_models_options_are_filterable(options, parameters):
    batches = db.simulate.rotating(steps=100, rows_per_class=10, random_seed=0).batches()[:4]
    batches[2].X[0, 1] = np.nan
    pf = db.ParticleFilter(
        db.models.drifting_gaussians(batches, **options), particles=500, parameters=parameters, random_seed=0
    )
    pf.run()
    assert pf.mean("mean")[0, 0] > 0 > pf.mean("mean")[-1, 0]  # the classes start at 3 and -3


def test_a_row_of_the_drift_model_may_lack_a_feature():
    batches = db.simulate.rotating(steps=2, rows_per_class=10, random_seed=0).batches()
    pf = CloudFilter(db.models.drifting_gaussians(batches), proposal="bootstrap", random_seed=0)
    increment = pf.step(dt=0, x=[[np.nan, 0.5]], label=[1]).log_evidence_increment
    feature = stats.norm(pf.values("mean")[:, 1, 1], np.exp(pf.values("log_variance")[:, 1, 1] / 2))
    assert increment == pytest.approx(np.log(0.5 * feature.pdf(0.5).mean()))

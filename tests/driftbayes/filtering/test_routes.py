"""Each route to the exact posterior: against closed forms and grids, by calibration, and in checkpoints."""

import itertools
import pickle
from functools import cache

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
import xarray as xr
from pymc.pytensorf import collect_default_updates
from scipy import special, stats

import driftbayes as db
from driftbayes.filtering.knowledge import Stream
from driftbayes.inference.filters import laplace
from driftbayes.inference.smc import nested, routes

pytestmark = [
    pytest.mark.filterwarnings("ignore:Scan return signature"),
    pytest.mark.usefixtures("with_the_kernel"),
]
T, REPLICATES = 12, 8
RNG = np.random.default_rng(0)
Y = (0.5 * RNG.normal(size=(T, 3))).cumsum(axis=0) + 0.7 * RNG.normal(size=(T, 3))
COUNTS, X = RNG.poisson(np.exp(1 + Y / 3)), RNG.normal(size=T)
COORDS = {"time": range(T), "unit": range(3)}
SCALES = stats.lognorm(0.5, scale=np.exp(-1)).ppf((np.arange(200) + 0.5) / 200)  # equally likely beforehand
STEPS = np.minimum.outer(np.arange(T), np.arange(T))


def assert_agrees(replicates, exact):
    """Within the Monte Carlo error of independent replicates, at 0.1% over all entries.

    That error must itself be small, or noise would pass for agreement.
    """
    assert np.all(stats.sem(replicates) < 0.1 * np.maximum(np.abs(exact), 1))
    errors = np.abs(np.mean(replicates, axis=0) - exact) / stats.sem(replicates)
    assert np.max(errors) < stats.t(len(replicates) - 1).isf(0.0005 / np.size(errors))


def scale():
    return pm.LogNormal("scale", -1, 0.5)


def walk(sigma, dims="time"):
    return pm.GaussianRandomWalk("h", sigma=sigma, init_dist=pm.Normal.dist(), dims=dims)


def chain(stay, steps=T):
    def step(last, stay):
        state = pm.Bernoulli.dist(p=pt.switch(last, stay, 1 - stay))
        return state, collect_default_updates([state])

    def path(first, stay, size):
        return pytensor.scan(step, outputs_info=[first], non_sequences=[stay], n_steps=steps)[0]

    return pm.CustomDist("h", pm.Bernoulli("first", 0.5), stay, dist=path, dims="time", dtype="int64")


# Each oracle returns, for one scale, the log evidence and the smoothed mean of h.


def gaussian(prior, y, noise):
    seen = ~np.isnan(y)
    total = (prior + noise)[np.ix_(seen, seen)]
    return stats.multivariate_normal(cov=total).logpdf(y[seen]), prior[:, seen] @ np.linalg.solve(
        total, y[seen]
    )


def forward_backward(start, transition, likelihoods, values):
    beliefs, evidence, later = [], 0.0, np.ones(len(start))
    for likelihood in likelihoods:
        mass = (transition @ beliefs[-1] if beliefs else start) * likelihood
        evidence += np.log(mass.sum())
        beliefs.append(mass / mass.sum())
    means = []
    for belief, likelihood in zip(beliefs[::-1], likelihoods[::-1], strict=True):
        means.insert(0, values @ (belief * later) / (belief @ later))
        later = transition.T @ (later * likelihood)
    return evidence, np.array(means)


GRID = np.linspace(-5, 5, 251)


def on_grid(scale, likelihoods):
    return forward_backward(
        stats.norm.pdf(GRID) * 0.04, stats.norm(GRID, scale).pdf(GRID[:, None]) * 0.04, likelihoods, GRID
    )


@cache
def counts_oracle(scale):
    units = [on_grid(scale, stats.poisson(np.exp(1 + GRID)).pmf(counts[:, None])) for counts in COUNTS.T]
    return sum(evidence for evidence, _ in units), np.array([means for _, means in units])


def kalman():
    """A static coefficient, which is integrated out too, and a non-centred walk."""
    h = pm.Deterministic(
        "h", pm.Normal("start") + scale() * pm.Normal("z", dims="time").cumsum(), dims="time"
    )
    pm.Normal("y", h + pm.Normal("slope") * pm.Data("x", X, dims="time"), 0.7, observed=Y[:, 0], dims="time")


def forward():
    pm.Normal("y", chain(pt.as_tensor(0.8)) - 1, 2 * scale(), observed=Y[:, 0], dims="time")


def conditional_kalman():
    wide = pm.Bernoulli("wide", 0.2, dims="time") * pm.Data("early", 1 * (np.arange(T) < 4), dims="time")
    pm.Normal("y", walk(scale()), 0.7 + wide, observed=Y[:, 0], dims="time")


def conditional_oracle(scale):
    cases = np.array(list(itertools.product([0, 1], repeat=4)))
    noises = [np.diag((0.7 + np.r_[case, np.zeros(T - 4)]) ** 2) for case in cases]
    evidence, means = map(
        np.array, zip(*(gaussian(1 + scale**2 * STEPS, Y[:, 0], noise) for noise in noises), strict=True)
    )
    evidence += stats.bernoulli(0.2).logpmf(cases).sum(axis=1)
    return special.logsumexp(evidence), special.softmax(evidence) @ means


def particles():
    pm.Normal("y", walk(scale()) ** 3 / 4, 0.7, observed=Y[:, 0], dims="time")


def units():
    pm.Poisson("y", pt.exp(1 + walk(scale(), ("unit", "time"))), observed=COUNTS.T, dims=("unit", "time"))


def sites():
    """The same counts as rows, which hides that the units are independent."""
    step, unit = (
        pm.Data(name, x.ravel()) for name, x in zip(("step", "which"), np.indices(COUNTS.shape), strict=True)
    )
    pm.Poisson("y", pt.exp(1 + walk(scale(), ("unit", "time"))[unit, step]), observed=COUNTS.ravel())


def observed_series():
    pm.GaussianRandomWalk("y", sigma=3 * scale(), init_dist=pm.Normal.dist(), observed=Y[:, 0], dims="time")


def regime_oracle(scale):
    likelihoods = stats.norm([-1, 0], 2 * scale).pdf(Y[:, :1])
    return forward_backward(np.full(2, 0.5), np.array([[0.8, 0.2], [0.2, 0.8]]), likelihoods, np.arange(2))


ROUTES = {
    kalman: (
        "marginalises",
        lambda s: gaussian(1 + s**2 * (STEPS + 1), Y[:, 0], 0.49 * np.eye(T) + np.outer(X, X)),
    ),
    forward: ("forward algorithm", regime_oracle),
    conditional_kalman: ("Gaussian given the rest", conditional_oracle),
    particles: ("State: 'h' is sampled", lambda s: on_grid(s, stats.norm(GRID**3 / 4, 0.7).pdf(Y[:, :1]))),
    units: ("3 independent units", counts_oracle),
    sites: ("proposes its paths", counts_oracle),
    observed_series: ("IBIS", lambda s: (gaussian(1 + 9 * s**2 * STEPS, Y[:, 0], 0)[0], np.zeros(0))),
}
every_route = pytest.mark.parametrize(
    "declare",
    [
        pytest.param(route, marks=pytest.mark.slow if route in (conditional_kalman, units, sites) else ())
        for route in ROUTES
    ],
    ids=lambda declare: declare.__name__,
)


def build(declare):
    with pm.Model(coords=COORDS) as model:
        declare()
    return model


@cache
def exact(declare):
    """Return the log evidence, the scale's mean and variance, and the smoothed mean of h."""
    evidence, means = map(np.array, zip(*map(ROUTES[declare][1], SCALES), strict=True))
    weights = special.softmax(evidence)
    mean = weights @ SCALES
    return (
        special.logsumexp(evidence) - np.log(len(SCALES)),
        mean,
        weights @ (SCALES - mean) ** 2,
        np.tensordot(weights, means, 1),
    )


def step_data(declare, now):
    extra = {
        kalman: {"x": X[now]},
        conditional_kalman: {"early": int(now < 4)},
        sites: {"which": np.arange(3)},
    }
    return {"y": COUNTS[now] if declare in (units, sites) else Y[now, 0]} | extra.get(declare, {})


def assert_posterior(posterior, declare):
    _, mean, variance, path = exact(declare)
    assert_agrees(posterior["scale"].mean("draw").values, mean)
    assert_agrees(((posterior["scale"] - mean) ** 2).mean("draw").values, variance)
    if path.size:
        assert_agrees(posterior["h"].mean("draw").values, path)


@every_route
def test_parameters_evidence_and_paths_are_exact(declare):
    pf = db.ParticleFilter(build(declare), particles=500, random_seed=0)
    assert ROUTES[declare][0] in pf.describe()
    tree = pf.run(replicates=REPLICATES, smooth=True)
    assert_posterior(tree["posterior"], declare)
    evidence = tree["filter_stats"]["log_evidence"].values
    assert_agrees(np.exp(evidence - exact(declare)[0]), 1.0)
    assert evidence.std() < 0.2


@pytest.mark.slow
def test_the_evidence_gathers_no_error_over_many_moves():
    """Unknown variances have a closed form. A running sum over these moves has an SD of about 0.3."""
    y = np.random.default_rng(0).normal(size=(1000, 4)) * [0.1, 0.5, 2, 5]
    with pm.Model(coords={"time": range(len(y))}) as model:
        pm.Normal("y", 0, pt.sqrt(pm.InverseGamma("variance", 1, 1, shape=4)), observed=y)
    shape, rate = 1 + len(y) / 2, 1 + (y**2).sum(axis=0) / 2
    exact = np.sum(special.gammaln(shape) - shape * np.log(rate) - len(y) / 2 * np.log(2 * np.pi))
    tree = db.ParticleFilter(model, particles=500, random_seed=0).run(replicates=REPLICATES, predictive=False)
    errors = tree["filter_stats"]["log_evidence"].values - exact
    assert_agrees(np.exp(errors), 1.0)
    assert errors.std() < 0.1


@pytest.mark.slow
def test_the_inner_guide_is_exact_too():
    declare = particles
    tree = db.ParticleFilter(build(declare), particles=300, proposal="guided", random_seed=0).run(
        replicates=REPLICATES, smooth=True
    )
    assert_posterior(tree["posterior"], declare)
    assert_agrees(np.exp(tree["filter_stats"]["log_evidence"].values - exact(declare)[0]), 1.0)


@pytest.mark.slow
def test_a_sharp_likelihood_switches_the_inner_filters_to_the_guide():
    with pm.Model(coords=COORDS) as model:
        pm.Normal("y", pt.sinh(walk(scale())), 0.001, observed=np.sinh(Y[:, 0] / 2), dims="time")
    tree = db.ParticleFilter(model, particles=300, random_seed=0).run(replicates=4)
    weights = special.softmax([stats.norm(0, s).logpdf(np.diff(Y[:, 0] / 2)).sum() for s in SCALES])
    assert tree["filter_stats"]["guided"].isel(time=-1).all()
    assert_agrees(tree["posterior"]["scale"].mean("draw").values, weights @ SCALES)


@every_route
def test_the_likelihood_of_a_batch_of_values(declare):
    pf, values = db.ParticleFilter(build(declare), random_seed=0), np.array([0.2, 0.6])
    found = pf.log_likelihood(scale=np.tile(values, (10, 1))) - [ROUTES[declare][1](s)[0] for s in values]
    if declare in (kalman, forward, observed_series):
        np.testing.assert_allclose(found, 0, atol=1e-8)
    else:
        assert_agrees(np.exp(found), 1.0)
    assert pf.log_likelihood(scale=-1.0) == -np.inf
    assert pf.steps == 0


def test_the_likelihood_takes_an_integrated_parameter_if_given_and_names_what_is_wrong():
    pf = db.ParticleFilter(build(kalman))
    expected = [
        gaussian(1 + 0.09 * (STEPS + 1), Y[:, 0] - slope * X, 0.49 * np.eye(T))[0] for slope in (0, 1)
    ]
    np.testing.assert_allclose(pf.log_likelihood(scale=0.3, slope=[0, 1]), expected)
    for values, message in [
        ({"slope": 1}, r"needs values for \['scale'\]"),
        ({"h": 1}, "no static parameter 'h'"),
        ({"scale": [1, 2], "slope": [1, 2, 3]}, "broadcast"),
    ]:
        with pytest.raises(ValueError, match=message):
            pf.log_likelihood(**values)


@every_route
@pytest.mark.slow
def test_checkpoints_pickles_threads_and_looking_change_nothing(declare, tmp_path, monkeypatch):
    for module in "numerics.threads", "graph.program":
        monkeypatch.setattr(f"driftbayes.inference.{module}.LEAST_SHARED", 1.0)
    model = build(declare)
    whole, broken = (
        db.ParticleFilter(model, particles=600, history=2, threads=n, random_seed=1) for n in (1, 3)
    )
    scores = []
    for now in range(T):
        if now == 4:
            broken.mean("scale"), broken.sample_paths(5)
            broken = pickle.loads(pickle.dumps(broken))
        elif now == 7:
            broken.save(tmp_path / "filter.ckpt")
            broken = db.load(tmp_path / "filter.ckpt", model=model)
        info = whole.step(**step_data(declare, now))
        assert broken.step(**step_data(declare, now)) == info
        scores.append(info.log_evidence_increment)
    xr.testing.assert_identical(broken.sample_paths(), whole.sample_paths())
    run = db.ParticleFilter(model, particles=600, history=2, random_seed=1).run()["filter_stats"]
    assert run["log_evidence_increment"][0].values.tolist() == scores


@pytest.mark.slow
@pytest.mark.parametrize("declare", [kalman, forward, particles, sites], ids=lambda declare: declare.__name__)
def test_lagged_values_go_with_the_weights(declare):
    found = []
    for seed in range(REPLICATES):
        pf = db.ParticleFilter(build(declare), history=3, random_seed=seed)
        pf.run(predictive=False)
        assert pf.values("h", lag=3).shape[0] == len(pf.weights) == 1000
        found.append(pf.mean("h", lag=3))
    assert_agrees(np.array(found), exact(declare)[3][..., -4])


@pytest.mark.slow
@every_route
def test_calibration_passes_at_the_defaults(declare):
    assert db.calibrate_filter(build(declare), simulations=60, random_seed=0).passed


def test_a_very_vague_prior_and_a_shock_are_tempered():
    y = np.r_[Y[:-1, 0], Y[-2, 0] + 40]
    with pm.Model(coords=COORDS) as model:
        pm.Normal(
            "y",
            walk(pm.Deterministic("scale", pm.Gamma("precision", 0.01, 0.01) ** -0.5)),
            0.7,
            observed=y,
            dims="time",
        )
    logs = np.linspace(-12, 5, 400)
    joint = stats.gamma(0.01, scale=100).logpdf(np.exp(logs)) + logs
    joint += [gaussian(1 + np.exp(-x) * STEPS, y, 0.49 * np.eye(T))[0] for x in logs]
    tree = db.ParticleFilter(model, random_seed=0).run(replicates=REPLICATES)
    assert_agrees(tree["posterior"]["scale"].mean("draw").values, special.softmax(joint) @ np.exp(-logs / 2))
    assert_agrees(
        np.exp(tree["filter_stats"]["log_evidence"].values - special.logsumexp(joint)), logs[1] - logs[0]
    )
    assert tree["filter_stats"]["ess"].min() > 100


def test_a_discrete_parameter_is_moved():
    with pm.Model(coords=COORDS) as model:
        later = pm.Data("day", np.arange(T), dims="time") >= pm.DiscreteUniform("change", 0, 2000) / 100
        pm.Normal("y", -1.0 * later, 0.7, observed=Y[:, 0], dims="time")
    changes = np.arange(2001)
    weights = special.softmax(
        stats.norm(-1.0 * (np.arange(T) >= changes[:, None] / 100), 0.7).logpdf(Y[:, 0]).sum(axis=1)
    )
    draws = db.ParticleFilter(model, random_seed=0).run(replicates=REPLICATES)["posterior"]["change"]
    assert_agrees(draws.mean("draw").values, weights @ changes)


def test_singular_noise_and_a_diffuse_start_keep_their_digits():
    with pm.Model(coords=COORDS) as model:
        level = pm.Normal("level", 0, 1e6) + pm.Normal("slope", 0, 1) * pt.arange(T)
        pm.Normal(
            "y",
            pm.Deterministic("h", level, dims="time"),
            1e-3,
            observed=5 + 2 * np.arange(T) + 1e-3 * X,
            dims="time",
        )
    pf = db.ParticleFilter(model, random_seed=0)
    paths = pf.run(smooth=True)["posterior"]["h"]
    fitted = stats.linregress(np.arange(T), 1e-3 * X)
    assert (pf.mean("slope") - 2 - fitted.slope) / pf.sd("slope") == pytest.approx(0, abs=0.02)
    assert pf.sd("slope") == pytest.approx(1e-3 / np.sqrt(T * np.arange(T).var()), rel=0.1)
    assert abs(paths.diff("time", 2)).max() < 1e-7


@pytest.mark.slow
def test_past_the_window_memory_is_flat_and_the_posterior_holds(monkeypatch):
    monkeypatch.setattr(nested, "EXACT_WINDOW", 256)
    rng, found = np.random.default_rng(1), []
    y = (0.4 * rng.normal(size=1200)).cumsum() + 0.7 * rng.normal(size=1200)
    with pm.Model() as model:
        pm.Normal(
            "y",
            pm.GaussianRandomWalk("h", sigma=scale(), init_dist=pm.Normal.dist(), shape=len(y)),
            0.7,
            observed=y,
        )
    grid = np.linspace(0.25, 0.6, 200)
    pf = db.ParticleFilter(model, random_seed=0)
    weights = special.softmax(
        pf.log_likelihood(scale=grid) + stats.lognorm(0.5, scale=np.exp(-1)).logpdf(grid)
    )
    found = pf.run(replicates=REPLICATES, draws=200, predictive=False)["posterior"]["scale"]
    assert_agrees(found.mean("draw").values, weights @ grid)
    assert_agrees(found.var("draw").values, weights @ grid**2 - (weights @ grid) ** 2)
    record = pf._known.held.states[-1].record
    assert record.last - record.first <= 256 < record.last
    assert pickle.loads(pickle.dumps(pf)).step(y=y[-1]) == pf.step(y=y[-1])


@pytest.mark.slow
@pytest.mark.parametrize("declare", [particles, sites], ids=lambda declare: declare.__name__)
def test_the_other_routes_go_past_their_windows(declare, monkeypatch):
    monkeypatch.setattr(nested, "SAMPLED_WINDOW", 64)
    monkeypatch.setattr(laplace, "SHORTEST_TRAIL", 8)
    found = []
    for window in 0, 200:
        pf = db.ParticleFilter(build(declare), particles=400, history=1, random_seed=window)
        sampler, states = pf._known.held
        pf._known.held = Stream(sampler.with_settings(sampler.settings, window), states)
        for now in range(100):
            pf.step(**step_data(declare, abs(now % (2 * T - 2) - T + 1)))
        assert (pf._known.held.states[-1].origin.first > 0) == (window == 0)
        assert np.isfinite(pf.mean("h", lag=1)).all()
        found.append((pf.mean("scale"), pf.sd("scale")))
    assert abs(found[0][0] - found[1][0]) < 4 * found[1][1] * np.sqrt(
        3 / 100
    )  # at least 100 effective draws, thrice


@pytest.mark.slow
def test_past_the_window_a_state_still_depends_on_its_parameters_and_a_discrete_one_stays_put(monkeypatch):
    monkeypatch.setattr(nested, "EXACT_WINDOW", 256)
    day, rng = np.arange(600), np.random.default_rng(4)
    y = 0.01 * day + 9 * (day >= 20) + rng.normal(size=600)
    with pm.Model() as model:
        slope, change = pm.Uniform("slope", -1, 1), pm.DiscreteUniform("change", 15, 25)
        h = pm.GaussianRandomWalk("h", mu=slope, sigma=1e-6, init_dist=pm.Normal.dist(0, 10), shape=600)
        pm.Normal("y", h + 9 * (day >= change), observed=y)
    posterior = db.ParticleFilter(model, random_seed=0).run(replicates=6, predictive=False)["posterior"]
    assert (posterior["change"] == 20).all()
    assert_agrees(posterior["slope"].mean("draw").values, stats.linregress(day, y - 9 * (day >= 20)).slope)
    assert_agrees(posterior["slope"].var("draw").values, 1 / (600 * day.var()))


@pytest.mark.slow
def test_sites_are_right_for_a_state_that_never_forgets_a_vague_start():
    """The walks all but stand still, so the oracle is a logistic regression, by importance sampling."""
    rng = np.random.default_rng(2)
    x = rng.normal(size=(70, 3))
    y = rng.random(70) < special.expit(x @ [1.0, -1.5, 0.5])
    with pm.Model() as model:
        h = pm.GaussianRandomWalk("h", sigma=1e-4, init_dist=pm.Normal.dist(0, 5), shape=(3, 70))
        pm.Bernoulli("y", logit_p=(h.T * x).sum(axis=1), observed=y)
    proposal = stats.multivariate_t([1.0, -1.5, 0.5], 0.4 * np.eye(3), df=5)
    draws = proposal.rvs(200_000, random_state=rng)
    heights = special.log_expit((2 * y - 1) * (draws @ x.T)).sum(axis=1) - proposal.logpdf(draws)
    heights += stats.norm(0, 5).logpdf(draws).sum(axis=1)
    pf = db.ParticleFilter(model, particles=400, random_seed=0)
    assert "proposes its paths" in pf.describe()
    tree = pf.run(replicates=16, predictive=False)
    assert_agrees(tree["posterior"]["h"].mean("draw").values[..., 0], special.softmax(heights) @ draws)
    errors = tree["filter_stats"]["log_evidence"].values - special.logsumexp(heights, b=1 / len(draws))
    assert_agrees(np.exp(errors), 1.0)
    assert errors.std() < 0.5


def test_sites_say_when_they_follow_one_mode_of_two(monkeypatch):
    monkeypatch.setattr(routes, "general_route", lambda *_: None)
    with pm.Model(coords=COORDS) as model:
        pm.Normal("y", walk(0.1, ("unit", "time")).sum(axis=0) ** 2, 0.5, observed=np.full(T, 4.0))
    with pytest.warns(db.CollapseWarning, match="more than one mode"):
        db.ParticleFilter(model, particles=200, random_seed=0).run()


def mostly_zeros(spread):
    with pm.Model(coords=COORDS) as model:
        start = pm.Normal.dist(0, spread)
        levels = pm.GaussianRandomWalk("h", sigma=0.05, init_dist=start, dims=("unit", "time"))
        pm.Poisson("y", pt.exp(levels + levels.mean(axis=0)), observed=np.eye(3, T))
    return model


@pytest.mark.slow
def test_the_evidence_is_kept_when_a_vague_prior_and_zero_counts_waste_the_sites_paths():
    """The oracle is the mean likelihood of paths from the prior."""
    rng, heights = np.random.default_rng(0), 0
    levels = 3 * rng.standard_normal((3, 400_000))
    for counts in np.eye(3, T).T:
        rates = levels + levels.mean(axis=0)
        heights += counts @ rates - np.exp(rates).sum(axis=0)
        levels += 0.05 * rng.standard_normal(levels.shape)
    tree = db.ParticleFilter(mostly_zeros(3), random_seed=0).run(replicates=REPLICATES, predictive=False)
    errors = tree["filter_stats"]["log_evidence"].values - special.logsumexp(heights, b=1 / len(heights))
    assert_agrees(np.exp(errors), 1.0)
    assert errors.std() < 0.3


def test_sites_say_when_too_many_of_their_paths_are_wasted(monkeypatch):
    monkeypatch.setattr(routes, "general_route", lambda *_: None)
    with pytest.warns(db.CollapseWarning, match="paths are wasted"):
        db.ParticleFilter(mostly_zeros(30), particles=200, random_seed=0).run(predictive=False)


@pytest.mark.slow
def test_ordered_parameters_fill_the_particles_and_lose_their_share_of_the_prior():
    with pm.Model(coords=COORDS) as model:
        cuts = pm.Normal(
            "cuts", shape=6, transform=pm.distributions.transforms.ordered, initval=np.arange(6.0)
        )
        pm.Normal("y", cuts.sum(), observed=Y[:, 0], dims="time")
    tree = db.ParticleFilter(model, random_seed=0).run(replicates=4)
    exact = gaussian(np.full((T, T), 6.0), Y[:, 0], np.eye(T))[0] - special.gammaln(7)
    assert_agrees(np.exp(tree["filter_stats"]["log_evidence"].values - exact), 1.0)
    assert (tree["posterior"]["cuts"].std("draw") > 0.1).all()


def test_smoothed_results_hold_a_variable_that_is_longer_than_time():
    with pm.Model(coords=COORDS) as model:
        shocks = pm.Normal("shocks", shape=T + 1)
        pm.Normal(
            "y", pm.Deterministic("h", shocks[1:] + 0.5 * shocks[:-1], dims="time"), 0.3, observed=Y[:, 0]
        )
    posterior = db.ParticleFilter(model, random_seed=0).run(smooth=True)["posterior"]
    shocks = posterior["shocks"].to_numpy()
    np.testing.assert_allclose(shocks[..., 1:] + 0.5 * shocks[..., :-1], posterior["h"], atol=1e-6)


def test_the_kernel_says_when_it_has_degenerated():
    rng = np.random.default_rng(0)
    pf = db.ParticleFilter(build(kalman), particles=200, parameters="kernel", random_seed=0)
    with pytest.warns(db.CollapseWarning) as caught:
        [pf.step(y=y, x=0.0) for y in (0.4 * rng.normal(size=300)).cumsum() + 0.7 * rng.normal(size=300)]
    assert 1 <= sum("degenerated" in str(warning.message) for warning in caught) <= 4


@pytest.mark.slow
@pytest.mark.parametrize("parameters", ["auto", "kernel"])
def test_neither_of_two_modes_is_lost(parameters):
    y = np.full(T, 4.0)
    with pm.Model(coords=COORDS) as model:
        pm.Normal(
            "y",
            pm.AR("h", [0.5], sigma=2.0, init_dist=pm.Normal.dist(0, 2), dims="time") ** 2,
            0.5,
            observed=y,
            dims="time",
        )
    tree = db.ParticleFilter(model, particles=4000, parameters=parameters, random_seed=0).run(
        replicates=REPLICATES
    )
    positive = (tree["filtered"]["h"] > 0).mean("draw")
    assert_agrees(positive.values, 0.5)
    assert positive.std() < 0.05


def test_paths_with_no_transition_density_do_not_merge():
    with pm.Model(coords={"time": range(150)}) as model:
        h = pm.AR("h", [0.5, 0.3], sigma=1.0, init_dist=pm.Normal.dist(), dims="time")
        pm.Poisson("y", pt.exp(h), observed=np.resize(COUNTS[:, 0], 150), dims="time")
    paths = db.ParticleFilter(model, random_seed=0).run(smooth=True, draws=200)["posterior"]["h"]
    assert len(np.unique(paths.isel(time=0))) > 150


@pytest.mark.slow
@pytest.mark.parametrize("declare", [kalman, particles, sites], ids=lambda declare: declare.__name__)
def test_streaming_on_from_a_posterior(declare):
    model = build(declare)
    evidence, _, variance, _ = exact(declare)
    weights = special.softmax([ROUTES[declare][1](s)[0] for s in SCALES])
    trace = xr.Dataset(
        {"scale": (("chain", "draw"), np.random.default_rng(0).choice(SCALES, (4, 500), p=weights))}
    )
    filters = [
        db.ParticleFilter.from_posterior(model, trace, particles=500, random_seed=seed) for seed in range(5)
    ]
    assert_agrees(np.array([pf.mean("h") for pf in filters]), exact(declare)[3][..., -1])
    assert_agrees(np.array([pf.sd("scale") ** 2 for pf in filters]), variance)
    assert_agrees(np.exp([pf.log_evidence - evidence for pf in filters]), 1.0)
    filters[0].step(**step_data(declare, T - 1))
    assert filters[0].steps == T + 1
    with pytest.warns(db.CollapseWarning, match="not this model's posterior"):
        db.ParticleFilter.from_posterior(model, trace * 2, random_seed=0)
    with pytest.raises(ValueError, match=r"no draws of \['scale'\]"):
        db.ParticleFilter.from_posterior(model, trace.rename(scale="other"))


@pytest.mark.slow
@every_route
def test_particle_mcmc_is_exact(declare):
    trace = db.sample_particle_mcmc(build(declare), chains=8, draws=300, tune=200, random_seed=0)
    assert trace.attrs["converged"]
    assert_posterior(posterior := trace["posterior"], declare)
    if declare is kalman:
        np.testing.assert_allclose(
            posterior["start"] + posterior["scale"] * posterior["z"].cumsum("time"), posterior["h"], atol=1e-4
        )


@pytest.mark.slow
def test_chains_are_the_same_in_workers_and_short_ones_are_not_called_converged():
    with pytest.warns(db.ReferenceWarning, match="bulk ESS"):
        traces = [
            db.sample_particle_mcmc(build(particles), draws=50, workers=n, random_seed=0) for n in (None, 2)
        ]
    xr.testing.assert_identical(*traces)


@pytest.mark.slow
def test_validation_uses_particle_mcmc_where_nuts_cannot_run():
    report = db.validate_filter(build(forward), steps=[5], random_seed=0)
    assert (report.verdict, report.references[5].attrs["sampler"]) == ("passed", "PMMH")
    assert report.references[5]["posterior"].sizes["time"] == 6

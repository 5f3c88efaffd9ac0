"""Models as people write them, each against a closed form or an enumeration."""

import warnings

import numpy as np
import pandas as pd
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from pymc.pytensorf import collect_default_updates
from scipy import integrate, special, stats

import driftbayes as db
from driftbayes.inference.state_space.unroll import recursion

pytestmark = pytest.mark.filterwarnings("ignore:Scan return signature")
T = 16
Y, X = np.random.default_rng(3).normal(size=(2, T))
WALK = 1 + 0.25 * np.minimum.outer(np.arange(T), np.arange(T))


def walk(name="h", **options):
    return pm.GaussianRandomWalk(name, sigma=0.5, init_dist=pm.Normal.dist(), **options)


def evidence_of(model, **options):
    pf = db.ParticleFilter(model, random_seed=0, **options)
    pf.run(draws=10)
    return pf.log_evidence


def gaussian_evidence(mean=0.0, covariance=0.0, y=Y):
    return stats.multivariate_normal(np.zeros(T) + mean, WALK + np.eye(T) + covariance).logpdf(y)


def assert_estimates(model, exact, **options):
    found = db.ParticleFilter(model, random_seed=0, **options).run(replicates=10, draws=10)["filter_stats"][
        "log_evidence"
    ]
    ratios = np.exp(found.values - exact)
    assert abs(ratios.mean() - 1) < 4.8 * stats.sem(ratios) < 0.3


def recursion_of(step, start, *parameters, steps=T, output=None):
    def body(*values):
        drawn = step(*values)
        return drawn, collect_default_updates(drawn if isinstance(drawn, list) else [drawn])

    def path(*given):
        paths = pytensor.scan(body, outputs_info=start, non_sequences=list(given[:-1]), n_steps=steps)[0]
        return paths if output is None else paths[output]

    return pm.CustomDist("h", *parameters, dist=path, dims="time", dtype="int64")


# Time


@pytest.mark.parametrize("dim", [None, "year"])
def test_time_is_found_without_its_name(dim):
    with pm.Model(coords={"year": range(2000, 2000 + T)} if dim else None) as model:
        pm.Normal("y", walk(shape=T, dims=dim), 1, observed=Y, dims=dim)
    result = db.ParticleFilter(model, random_seed=0).run()
    assert result["filter_stats"]["log_evidence"].item() == pytest.approx(gaussian_evidence())
    assert result["filtered"]["h"].dims == ("chain", "draw", dim or "time")


@pytest.mark.parametrize("named", [False, True])
def test_a_square_panel_takes_time_from_its_walks(named):
    y, dims = np.random.default_rng(0).normal(size=(T, T)), ("shop", "week") if named else None
    with pm.Model(coords={"shop": range(T), "week": range(T)} if named else None) as model:
        pm.Normal("y", walk(shape=(T, T), dims=dims), 1, observed=y, dims=dims)
    assert evidence_of(model) == pytest.approx(sum(gaussian_evidence(y=row) for row in y))


def test_an_ambiguous_time_is_asked_for():
    with pm.Model(coords={"a": range(3), "b": range(4)}) as model:
        pm.Normal("y", pm.Normal("mean"), observed=np.ones((3, 4)), dims=("a", "b"))
    with pytest.raises(db.UnfilterableModelError, match=r"lengths \[3, 4\].*time_dim="):
        db.ParticleFilter(model).run()
    assert evidence_of(model, time_dim="b") == pytest.approx(
        stats.multivariate_normal(cov=1 + np.eye(12)).logpdf(np.ones(12))
    )


# Arrays and operations


def test_numpy_arrays_serve_the_models_own_steps_and_are_named_past_them():
    with pm.Model() as model:
        pm.Normal("y", walk(shape=T) + X + pm.Normal("season", shape=4)[np.arange(T) % 4], 1, observed=Y)
    pf = db.ParticleFilter(model, random_seed=0)
    for value in Y:
        pf.step(y=value)
    assert pf.log_evidence == pytest.approx(gaussian_evidence(X, np.equal.outer(*[np.arange(T) % 4] * 2)))
    for past_the_end in lambda: pf.step(y=0.0), pf.forecast:
        with pytest.raises(ValueError, match=r"array of shape \(16,\) in 'y' that starts.*pm.Data"):
            past_the_end()
    assert pf.steps == T


def test_numpy_indices_tie_rows_to_steps():
    step, y = np.repeat(np.arange(T), 2), np.c_[Y, X].ravel()
    with pm.Model() as model:
        h = walk(shape=(2, T))
        pm.Normal("y", h[np.tile([0, 1], T), step] + 0 * h[0, step], 1, observed=y)
    assert evidence_of(model) == pytest.approx(gaussian_evidence() + gaussian_evidence(y=X))


def test_ifelse_and_integer_operations():
    flags = np.arange(T) % 7
    with pm.Model(coords={"time": range(T)}) as model:
        data, sign = pm.Data("flags", flags, dims="time"), pm.Bernoulli("sign", 0.25)
        pm.Normal(
            "y",
            walk(dims="time") + pytensor.ifelse(sign > 0, 1.0, -1.0) * ((data & 2) + data // 3),
            1,
            observed=Y,
        )
    both = [gaussian_evidence(sign * ((flags & 2) + flags // 3)) for sign in (1, -1)]
    assert_estimates(model, special.logsumexp(both, b=[0.25, 0.75]))


@pytest.mark.filterwarnings("ignore:.*experimental")
def test_named_tensors():
    import pymc.dims as pmd

    with pm.Model(coords={"time": range(T), "shop": ["a", "b"]}) as model:
        start, x = pmd.Normal("start", 0, 0.75**0.5, dims="shop"), pmd.Data("x", X, dims="time")
        level = pmd.Deterministic("h", start + pmd.Normal("z", 0, 0.5, dims=("time", "shop")).cumsum("time"))
        y = pmd.as_xtensor(np.c_[Y, X], dims=("time", "shop"))
        pmd.Normal("y", level + x, pmd.HalfNormal("noise", 1.0), observed=y, dims=("time", "shop"))
    pf = db.ParticleFilter(model, random_seed=0)
    assert pf.log_likelihood(noise=1.0) == pytest.approx(gaussian_evidence(X) + gaussian_evidence(X, y=X))
    pf.step(y=[0.0, 1.0], x=0.3)
    assert pf.mean("h").shape == (2,)


# PyMC's meaning


@pytest.mark.parametrize("bounds", [(0, np.inf), (-0.5, 0.2)])
def test_a_transform_restricts_a_path(bounds):
    transforms = pm.distributions.transforms
    transform = transforms.log if bounds[1] == np.inf else transforms.Interval(*bounds)
    with pm.Model(coords={"time": range(3)}) as model:
        pm.Normal(
            "y", pm.Normal("h", dims="time", transform=transform, initval=np.full(3, 0.1)), 1, observed=Y[:3]
        )
    masses = [
        integrate.quad(lambda h, y=y: stats.norm.pdf(h) * stats.norm.pdf(y - h), *bounds)[0] for y in Y[:3]
    ]
    assert_estimates(model, np.log(masses).sum())
    pf = db.ParticleFilter(model, random_seed=0)
    pf.run()
    assert pf.forecast(2)["predictions"]["h"].min() > bounds[0]
    with pytest.raises(ValueError, match="transform that restricts 'h'"):
        db.calibrate_filter(model)


@pytest.mark.parametrize(
    ("innovation", "jump"),
    [
        *((lambda: pm.Laplace.dist(0, 0.1), jump) for jump in (-5, 5)),
        *((lambda: pm.Logistic.dist(0, 0.1), jump) for jump in (-5, 5)),
        (lambda: pm.Exponential.dist(10), 5),
        (lambda: pm.Gumbel.dist(0, 0.1), 5),
    ],
)
def test_both_tails_of_an_innovation_are_reached(innovation, jump):
    """Each tail falls by 10 a unit, which pulls the state back by 10 times the noise's variance."""
    with pm.Model(coords={"time": range(2)}) as model:
        h = pm.RandomWalk("h", init_dist=pm.Normal.dist(0, 0.01), innovation_dist=innovation(), dims="time")
        pm.Normal("y", h, 0.1, observed=[0, jump], dims="time")
    pf = db.ParticleFilter(model, particles=4000, random_seed=0)
    pf.run()
    assert pf.mean("h") == pytest.approx(jump - 0.1 * np.sign(jump), abs=4 * 0.1 / np.sqrt(pf.ess))


def test_deterministics_are_stabilised():
    with pm.Model() as model:
        h = walk(shape=T)
        pm.Deterministic("softplus", pt.log(1 + pt.exp(h + 800)))
        pm.Normal("y", h, 1, observed=Y)
    pf = db.ParticleFilter(model, random_seed=0)
    assert pf.run()["summary"]["softplus"].sel(statistic="mean")[-1] == pytest.approx(800 + pf.mean("h"))
    assert pf.mean("softplus") == pytest.approx(800 + pf.mean("h"))


def test_calibration_refuses_a_potential_by_name():
    with pm.Model() as model:
        pm.Normal("y", h := walk(shape=T), 1, observed=Y)
        pm.Potential("pull", -(h**2))
    with pytest.raises(ValueError, match="Potential 'pull'"):
        db.calibrate_filter(model)


# Observed series


@pytest.mark.parametrize("order", [1, 2])
def test_an_observed_autoregression_feeds_back_its_draws(order):
    rho = np.array([0.9, -0.2])[:order]
    with pm.Model() as model:
        pm.AR("y", rho, sigma=0.5, init_dist=pm.Normal.dist(), observed=Y)
    pf = db.ParticleFilter(model, random_seed=0)
    predictive = pf.run(draws=4000)["one_step_predictive"]["y"]
    assert pf.log_evidence == pytest.approx(pm.logp(model["y"], Y).eval(mode="FAST_COMPILE"))
    assert predictive[..., -1].mean() == pytest.approx(rho @ Y[-2::-1][:order], abs=4 * 0.5 / np.sqrt(4000))
    ahead = pf.forecast(2, draws=4000)["predictions"]["y"][0].to_numpy()
    fitted = stats.linregress(ahead[:, 0], ahead[:, 1])
    assert fitted.slope == pytest.approx(0.9, abs=4 * fitted.stderr)


def test_a_gap_in_an_observed_autoregression_is_integrated_out():
    with pm.Model() as model:
        pm.AR("y", [0.9], sigma=0.5, init_dist=pm.Normal.dist(), observed=Y)
    pf = db.ParticleFilter(model, random_seed=0)
    pf.step(y=1.0), pf.step()
    assert pf.step(y=0.3).log_evidence_increment == pytest.approx(
        stats.norm(0.81, 0.5 * np.hypot(1, 0.9)).logpdf(0.3)
    )


def test_an_observed_garch_feeds_back_its_draws():
    with pm.Model() as model:
        pm.GARCH11(
            "y", omega=0.1, alpha_1=pm.Uniform("alpha", 0.2, 0.4), beta_1=0.5, initial_vol=1.0, observed=Y
        )
    pf, variances = db.ParticleFilter(model, random_seed=0), [1.0]
    for value in Y[:-1]:
        variances.append(0.1 + 0.3 * value**2 + 0.5 * variances[-1])
    assert pf.log_likelihood(alpha=0.3) == pytest.approx(stats.norm(0, np.sqrt(variances)).logpdf(Y).sum())
    pf.run()
    squares = pf.forecast(2, draws=4000)["predictions"]["y"][0].to_numpy() ** 2
    assert stats.spearmanr(*squares.T, alternative="greater").pvalue < 1e-3


# Discrete dynamics


def forward(start, moves, likelihoods):
    evidence = 0.0
    for likelihood in likelihoods:
        mass = start * likelihood
        evidence, start = evidence + np.log(mass.sum()), mass @ moves / mass.sum()
    return evidence


MOVES = np.array([[0.8, 0.2, 0.0], [0.1, 0.6, 0.3], [0.3, 0.3, 0.4]])


def test_a_markov_chain_in_a_scan():
    with pm.Model(coords={"time": range(T)}) as model:
        h = recursion_of(
            lambda last: pm.Categorical.dist(pt.as_tensor(MOVES)[last]), [pt.constant(0, dtype="int64")]
        )
        pm.Normal("y", h - 1, 1, observed=Y, dims="time")
    exact = forward(MOVES[0], MOVES, stats.norm([-1, 0, 1]).pdf(Y[:, None]))
    assert evidence_of(model) == pytest.approx(exact)
    assert_estimates(model, exact, proposal="bootstrap")


def births_and_deaths():
    def step(size):
        return pm.Binomial.dist(pm.Binomial.dist(size, 0.9), 0.8) + pm.Poisson.dist(1.5)

    with pm.Model(coords={"time": range(T)}) as model:
        pm.Normal("y", recursion_of(step, [pt.constant(4, dtype="int64")]), 1.5, observed=5 + Y, dims="time")
    return model


def test_a_count_with_several_draws_a_step_and_no_density():
    sizes = np.arange(40)
    moves = stats.binom(sizes[:, None], 0.72).pmf(sizes) @ stats.poisson(1.5).pmf(sizes - sizes[:, None])
    assert_estimates(
        births_and_deaths(), forward(moves[4], moves, stats.norm(sizes, 1.5).pdf(5 + Y[:, None]))
    )


def chaos():
    with pm.Model(coords={"time": range(120)}) as model:
        shocks, start = pm.Normal("shocks", 0, 1e-3, dims="time"), pt.constant(0.3, dtype="float64")
        path = pytensor.scan(
            lambda e, x: 3.9 * x * (1 - x) * (1 + e), [shocks], [start], return_updates=False
        )
        pm.Normal("y", path, 1, observed=np.zeros(120), dims="time")
    return model


def long_walk():
    with pm.Model() as model:
        pm.Normal("y", pm.AR("h", [0.9], init_dist=pm.Normal.dist(), shape=3000), 1, observed=np.zeros(3000))
    return model


@pytest.mark.parametrize(
    ("declare", "message"),
    [(births_and_deaths, "another distribution"), (chaos, "add up to"), (long_walk, "add up to")],
)
def test_the_check_passes_a_right_derivation_and_catches_a_wrong_one(declare, message, monkeypatch):
    db.ParticleFilter(declare())
    iterate = recursion._iterate

    def from_a_wrong_past(unroller, op, inputs):
        last = op.info.n_seqs
        return iterate(
            unroller, op, [(0.5 * x).astype(x.dtype) if i == last else x for i, x in enumerate(inputs)]
        )

    monkeypatch.setattr(recursion, "_iterate", from_a_wrong_past)
    with pytest.raises(db.UnfilterableModelError, match=message):
        db.ParticleFilter(declare()).run()


# pymc-extras


@pytest.fixture
def extras():
    with warnings.catch_warnings(action="ignore"):
        import pymc_extras.statespace

        yield pymc_extras


def test_a_discrete_markov_chain(extras):
    with pm.Model(coords={"time": range(T)}) as model:
        start = pm.Categorical.dist(MOVES[1])
        h = extras.distributions.DiscreteMarkovChain("h", P=MOVES, init_dist=start, steps=T - 1, dims="time")
        pm.Normal("y", h - 1, 1, observed=Y, dims="time")
    assert evidence_of(model) == pytest.approx(
        forward(MOVES[1], MOVES, stats.norm([-1, 0, 1]).pdf(Y[:, None]))
    )


@pytest.mark.slow
def test_a_structural_model(extras):
    parts = extras.statespace.structural
    structure = (parts.LevelTrend(order=1, name="level") + parts.MeasurementError(name="noise")).build(
        verbose=False
    )
    with pm.Model(coords=structure.coords) as model:
        pm.Deterministic("P0", pt.eye(1), dims=structure.param_dims["P0"])
        pm.Deterministic("initial_level", pt.zeros(1), dims=structure.param_dims["initial_level"])
        pm.HalfNormal("sigma_level", dims=structure.param_dims["sigma_level"])
        pm.HalfNormal("sigma_noise")
        structure.build_statespace_graph(pd.DataFrame({"y": Y}, index=pd.date_range("2020", periods=T)))
    pf = db.ParticleFilter(model, random_seed=0)
    assert pf.log_likelihood(sigma_level=[0.5], sigma_noise=1.0) == pytest.approx(
        gaussian_evidence(), abs=1e-5
    )
    assert "Compiled: every step" in pf.describe()
    pf.run()
    assert np.isfinite(pf.step(obs=[0.3]).log_evidence_increment)

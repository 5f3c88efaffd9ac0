"""A model means to the filter what it means to PyMC: at invalid and extreme parameters, in any precision."""

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from scipy import stats

import driftbayes as db
from driftbayes.inference import state_space
from driftbayes.inference.graph import operations, tracing
from driftbayes.inference.graph.interpreter import BatchedFunction
from driftbayes.inference.numerics import variates
from driftbayes.inference.state_space.noise import SLOW_QUANTILES, Noise

Y = np.array([0.1, -0.4, 1.2, 0.7, 0.9, 1.5])
WALK = 0.25 * np.minimum.outer(np.arange(6), np.arange(6))
TRANSFORMS = pm.distributions.transforms


def over(steps):
    return pm.Model(coords={"time": range(steps)})


def filtered(model, **options):
    pf = db.ParticleFilter(model, random_seed=0, **options)
    pf.run(draws=2, predictive=False)
    return pf


def draws(distribution, parameters, values, direct=()):
    """Return a draw for each column of ``values``, as a step would make it."""
    noise = Noise(direct)
    function = BatchedFunction([parameters, noise.vector], [], noise.substitute([distribution]))
    return function(values, np.random.default_rng(0).standard_normal((noise.size, values.shape[1])))[0]


FAMILIES = {
    "HalfNormal": lambda a, b: pm.HalfNormal.dist(a),
    "Gamma": pm.Gamma.dist,
    "Uniform": pm.Uniform.dist,
    "Weibull": pm.Weibull.dist,
    "TruncatedNormal": lambda a, b: pm.TruncatedNormal.dist(lower=a, upper=b),
    "Exponential": lambda a, b: pm.Exponential.dist(a),
    "InverseGamma": pm.InverseGamma.dist,
    "Pareto": pm.Pareto.dist,
    "Beta": pm.Beta.dist,
    "Kumaraswamy": pm.Kumaraswamy.dist,
    "Gumbel": pm.Gumbel.dist,
    "ExGaussian": lambda a, b: pm.ExGaussian.dist(0, sigma=a, nu=b),
}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (k > 3)) for k, name in enumerate(FAMILIES)]
)
def test_a_draw_is_nan_just_where_pymc_rules_its_parameters_out(name):
    parameters, values = pt.vector(shape=(2,)), np.random.default_rng(1).uniform(-2, 3, (2, 40))
    distribution = FAMILIES[name](parameters[0], parameters[1])
    points = np.linspace(-2, 3.1, 500)
    (density,) = BatchedFunction([parameters], [], [pm.logp(distribution, points)])(values)
    for direct in (), SLOW_QUANTILES:
        drawn = draws(distribution, parameters, values, direct)
        np.testing.assert_array_equal(np.isnan(drawn), ~np.isfinite(density).any(axis=0))


@pytest.mark.parametrize("varies", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_an_invalid_draw_loses_its_weight_though_nothing_is_observed(varies):
    with over(3) as model:
        scale = pm.Normal("scale", dims="time")
        z = pm.Weibull("z", 2, scale, dims="time") if varies else pm.Normal("z", 0, scale, dims="time")
        pm.StudentT("y", nu=5, mu=scale + z, observed=np.zeros(3), dims="time")
    pf = db.ParticleFilter(model, particles=4000, proposal="bootstrap", random_seed=0)
    for _ in range(2):
        assert pf.step().log_evidence_increment == pytest.approx(np.log(0.5), abs=0.1)  # 4 errors
        assert pf.values("scale")[pf.weights > 0].min() > 0


@pytest.mark.parametrize(("low", "high"), [(50, np.inf), (-np.inf, -300), (30, 30.01), (25, 40), (-1, 2)])
def test_a_truncated_normal_keeps_its_distribution_in_any_tail(low, high):
    bounds = pt.vector(shape=(2,))
    distribution = pm.TruncatedNormal.dist(lower=bounds[0], upper=bounds[1])
    drawn = draws(distribution, bounds, np.tile([[low], [high]], 200).astype(float))
    chances = stats.norm.cdf(np.random.default_rng(0).standard_normal(200))
    np.testing.assert_allclose(stats.truncnorm.cdf(drawn, low, high), chances, atol=1e-5)


@pytest.mark.parametrize(("a", "b"), [(0.001, 0.001), (0.001, 0.004), (0.3, 0.6), (0.01, 5), (2, 3)])
def test_beta_draws_of_any_shapes_have_their_distribution(a, b):
    drawn, points = (
        np.array([variates.beta(key, a, b) for key in range(4000)]),
        np.array([1e-50, 0.1, 0.5, 0.9]),
    )
    assert np.isfinite(drawn).all()
    found = (drawn[:, None] <= points).mean(axis=0)
    np.testing.assert_allclose(found, stats.beta.cdf(points, a, b), atol=4 * 0.5 / 4000**0.5)


def test_a_gamma_of_shape_zero_is_zero():
    shape = pt.vector(shape=(1,))
    assert not draws(pm.Gamma.dist(shape[0], 1), shape, np.zeros((1, 20))).any()
    assert variates.gamma(1, 0.0) == 0


def test_a_sparse_dirichlet_has_its_marginals_and_no_zeros():
    shapes = pt.vector(shape=(10,))
    drawn = draws(pm.Dirichlet.dist(shapes), shapes, np.full((10, 2000), 0.02))
    assert drawn.min() > 0
    for point in 1e-60, 1e-20, 0.5:
        expected = stats.beta.cdf(point, 0.02, 0.18)
        assert (drawn[-1] < point).mean() == pytest.approx(expected, abs=4 * 0.5 / 2000**0.5)


def test_a_singular_covariance_is_drawn_from_if_its_method_allows():
    rng, mean = np.random.default_rng(2), pt.vector(shape=(4,))
    loadings = rng.normal(size=(4, 2))[[0, 0, 1, 2]]
    drawn = draws(pm.MvNormal.dist(mean, loadings @ loadings.T, method="eigh"), mean, np.zeros((4, 500)))
    factors, residual, *_ = np.linalg.lstsq(loadings, drawn)
    assert residual.max() < 1e-20
    np.testing.assert_allclose(np.cov(factors), np.eye(2), atol=4 * (2 / 500) ** 0.5)


def floored_model():
    rng = np.random.default_rng(0)
    t, unit = rng.integers(-40, 40, 30) / 2, rng.choice([0.1, -0.1, 0.3, 2], 30)
    with over(30) as model:
        given = pm.Data("t", t, dims="time"), pm.Data("unit", unit, dims="time")
        mean = given[0] // given[1] + 10 * (given[0] % given[1])
        pm.Normal("y", mean, pm.HalfNormal("s"), observed=t // unit + 10 * (t % unit), dims="time")
    return model


def test_whole_division_and_remainder_are_numpys():
    assert db.ParticleFilter(floored_model()).log_likelihood(s=1.0) == pytest.approx(
        30 * stats.norm.logpdf(0)
    )


def test_the_check_at_building_runs_the_compiled_code(monkeypatch):
    monkeypatch.setattr(tracing, "FORMULAS", operations.FORMULAS.keys() - {"IntDiv"})
    monkeypatch.setitem(tracing._COMPOSED, "IntDiv", lambda a, b: a.tape.apply("Floor", a / b))
    with pytest.raises(db.UnfilterableModelError, match="compiled likelihood"):
        state_space.StateSpace.from_model(floored_model())


@pytest.mark.parametrize("seed", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_single_precision_gives_the_same_model(seed):
    y = np.random.default_rng(seed).normal(size=6)
    with pytensor.config.change_flags(floatX="float32"):
        with over(6) as model:
            drift = pm.HalfNormal("drift")
            x = pm.GaussianRandomWalk("x", sigma=drift, init_dist=pm.Normal.dist(), dims="time")
            pm.Normal("y", x, 0.5, observed=y, dims="time")
            pm.Potential("nothing", (0 * x**2).sum().astype("float32"))
        pf = filtered(model, particles=2000)
    grid = np.linspace(0.005, 5, 500)
    logs = [stats.multivariate_normal.logpdf(y, cov=1 + 4 * s**2 * WALK + 0.25 * np.eye(6)) for s in grid]
    weights = np.exp(logs) * stats.halfnorm.pdf(grid)
    assert pf.log_likelihood(drift=grid[30]) == pytest.approx(logs[30], rel=1e-5)
    assert pf.mean("drift") == pytest.approx(np.average(grid, weights=weights), abs=0.05)  # 5 errors


def test_the_rounding_of_single_precision_is_not_taken_for_another_density():
    with pytensor.config.change_flags(floatX="float32"):
        with over(6) as model:
            level = pm.Normal("start", 1000, 100) + pm.HalfNormal("s") * pm.Normal("z", dims="time").cumsum()
            pm.StudentT("y", 4, mu=level, sigma=0.1, observed=1000 + Y, dims="time")
        assert not state_space.StateSpace.from_model(model).prior.discrete.any()


def test_a_known_start_a_known_constant_and_a_branch_that_is_switched_off():
    y = np.where(np.arange(6) == 2, np.nan, Y)
    with over(6) as model:
        x = pm.GaussianRandomWalk("x", sigma=0.5, init_dist=pm.DiracDelta.dist(0.0), dims="time")
        density = pm.logp(pm.Normal.dist(x + pm.DiracDelta("offset", 0.5), 0.5), pt.as_tensor(y))
        pm.Potential("y", pt.switch(np.isnan(y), 0, density))
    seen = ~np.isnan(y)
    expected = stats.multivariate_normal.logpdf(y[seen] - 0.5, cov=(WALK + 0.25 * np.eye(6))[seen][:, seen])
    pf = filtered(model)
    assert (pf.log_evidence, pf.mean("offset")) == pytest.approx((expected, 0.5))


def clipped(size):
    return pt.clip(pm.Normal.dist(size=size), 0, 1)


@pytest.mark.parametrize(
    ("declare", "reason"),
    [
        (lambda: pm.Uniform("a", shape=3, default_transform=TRANSFORMS.simplex)[0], "transform"),
        (lambda: pm.Normal("a", shape=3, transform=TRANSFORMS.ZeroSumTransform([-1]))[0], "transform"),
        (lambda: pm.Normal("a", transform=TRANSFORMS.circular), "transform"),
        (lambda: pm.Censored("a", pm.Normal.dist(), lower=0, upper=None), "single values"),
        (lambda: pm.HurdleGamma("a", 0.5, 2, 1, default_transform=None), "single values"),
        (lambda: pm.CustomDist("a", dist=clipped), "single values"),
        (lambda: pm.Normal("a", observed=Y, total_size=60, dims="time").shape[0], "total_size"),
    ],
    ids=["simplex", "zero sum", "circular", "censored", "hurdle", "clipped", "total_size"],
)
def test_what_draws_and_moves_cannot_follow_is_refused_by_name(declare, reason):
    with over(6) as model:
        pm.Normal("y", declare(), observed=Y, dims="time")
    with pytest.raises(db.UnfilterableModelError, match=f"'a'.*{reason}"):
        state_space.StateSpace.from_model(model)


def test_counts_stay_integers():
    with over(3) as model:
        pm.Poisson("y", pm.HalfNormal("rate", 3), observed=[0, 1, 2], dims="time")
    pf = db.ParticleFilter(model, random_seed=0)
    result = pf.run(draws=5)
    groups = result["observed_data"], result["one_step_predictive"], pf.forecast(2)["predictions"]
    assert [group["y"].dtype.kind for group in groups] == ["i"] * 3

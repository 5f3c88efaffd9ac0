"""Many ways to write a model, each derived, checked against PyMC's own joint density, and filtered."""

import warnings

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from pymc.pytensorf import collect_default_updates
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.traversal import ancestors
from scipy import stats

import driftbayes as db
from driftbayes.inference import smc, state_space
from driftbayes.inference.graph.interpreter import Plan
from driftbayes.inference.graph.nodes import is_tensor, substitute

T = 7
RNG = np.random.default_rng(1)
Y, Y2, X = RNG.normal(size=T), RNG.normal(size=(T, 2)), RNG.normal(size=(T, 3))
STEP = np.array([0, 0, 1, 3, 3, 3, 6, 5, 1])  # unsorted, with empty steps
COORDS = {"time": range(T), "gap": range(T - 1), "series": ["a", "b"], "row": range(len(STEP))}
COV = np.array([[1.0, 0.6], [0.6, 2.0]])

pytestmark = pytest.mark.filterwarnings("ignore::pymc.exceptions.ImputationWarning")


def walk(name="h", **options):
    return pm.GaussianRandomWalk(name, init_dist=pm.Normal.dist(), **{"sigma": 0.5, "dims": "time"} | options)


def observe(mean, **options):
    pm.Normal("y", mean, 1.0, **{"observed": Y, "dims": "time"} | options)


def learned_scale():
    observe(walk(mu=pm.Normal("trend"), sigma=pm.HalfNormal("scale")))


def batch_of_walks():
    observe(walk(sigma=[0.2, 0.7], dims=("series", "time")).T, observed=Y2, dims=("time", "series"))


def multivariate_walk():
    start = pm.MvNormal.dist(np.zeros(2), np.eye(2))
    h = pm.MvGaussianRandomWalk("h", np.zeros(2), cov=COV, init_dist=start, dims=("time", "series"))
    pm.MvNormal("y", h, COV, observed=Y2, dims=("time", "series"))


def learned_covariance():
    chol, _, _ = pm.LKJCholeskyCov("chol", n=2, eta=2, sd_dist=pm.Exponential.dist(2.0))
    start = pm.MvNormal.dist(np.zeros(2), np.eye(2))
    h = pm.MvGaussianRandomWalk("h", np.zeros(2), chol=chol, init_dist=start, dims=("time", "series"))
    observe(h, observed=Y2, dims=("time", "series"))


def innovations(distribution):
    observe(pm.RandomWalk("h", init_dist=pm.Normal.dist(), innovation_dist=distribution, dims="time"))


def student_innovations():
    innovations(pm.StudentT.dist(nu=4, sigma=0.5))


def laplace_innovations():
    innovations(pm.Laplace.dist(0, pm.Gamma("scale", 4, 8)))


def mixture_innovations():
    innovations(pm.NormalMixture.dist(w=[0.9, 0.1], mu=0.0, sigma=[0.2, 2.0]))


def second_order_autoregression():
    rho = pm.Normal("rho", [0.1, 0.5, -0.2], 0.1)
    observe(pm.AR("h", rho, sigma=0.5, constant=True, init_dist=pm.Normal.dist(), dims="time"))


def batch_of_autoregressions():
    h = pm.AR("h", [[0.9], [0.2]], sigma=0.5, init_dist=pm.Normal.dist(), dims=("series", "time"))
    observe(h.sum(axis=0))


def non_centred():
    z = pm.Normal("z", dims="time")
    observe(pm.Deterministic("h", pm.Normal("start") + pm.HalfNormal("scale") * z.cumsum(), dims="time"))


def uneven_gaps():
    steps = pm.Normal("z", dims="gap") * pt.sqrt(pm.Data("dt", np.arange(1.0, T), dims="gap"))
    observe(pm.Deterministic("h", pt.concatenate([pm.Normal("start")[None], steps]).cumsum(), dims="time"))


def first_step_set_apart():
    z = pm.Normal("z", dims="time")
    observe(pm.Deterministic("h", (0.3 * z)[0].set(2 * z[0]).cumsum(), dims="time"))


def lagged_velocity():
    velocity = walk("velocity")
    observe(walk() + pt.concatenate([pt.zeros(1), velocity[:-1].cumsum()]))


def regression():
    start = pm.Normal.dist()
    beta = pm.GaussianRandomWalk("h", sigma=0.2, init_dist=start, shape=(3, T))
    x = pm.Data("x", X, dims=("time", None))
    observe((x * beta.T).sum(axis=1) + x @ pm.Normal("fixed", shape=3) + 0.01 * pt.arange(T), dims=None)


def seasons():
    season = pm.Data("season", np.arange(T) % 3, dims="time")
    observe(walk() + pm.ZeroSumNormal("effect", shape=3)[season])


def scanned():
    def autoregression(rho, size):
        def step(last, rho):
            new = pm.Normal.dist(rho * last, 0.5)
            return new, collect_default_updates([new])

        return pytensor.scan(step, outputs_info=[pt.zeros(())], non_sequences=[rho], n_steps=T)[0]

    observe(pm.CustomDist("h", pm.Uniform("rho"), dist=autoregression, dims="time"))


def local_outliers():
    pm.Normal("y", walk(), pm.InverseGamma("spread", 5, 5, dims="time"), observed=Y, dims="time")


def switching():
    regime = pm.Bernoulli("regime", 0.3, dims="time")
    observe(walk() + pt.as_tensor([0.0, 1.5])[regime])


def counts():
    pm.Poisson("y", pt.exp(walk()), observed=pm.Data("counts", np.arange(T) % 4, dims="time"), dims="time")


def classes():
    scores = walk(dims=("series", "time")).T
    pm.Categorical("y", logit_p=scores, observed=np.arange(T) % 2, dims="time")


def mixture_likelihood():
    h = walk()
    pm.Mixture("y", [0.8, 0.2], [pm.Normal.dist(h, 0.5), pm.StudentT.dist(3, mu=h)], observed=Y, dims="time")


def censored():
    pm.Censored("y", pm.Normal.dist(walk()), lower=0, upper=None, observed=np.maximum(Y, 0), dims="time")


def truncated_counts():
    pm.Truncated("y", pm.Poisson.dist(pt.exp(walk())), lower=1, observed=1 + np.arange(T) % 3, dims="time")


def custom_density():
    pm.CustomDist("y", walk(), logp=lambda y, h: -pt.log(pt.cosh(y - h) * np.pi), observed=Y, dims="time")


def potential():
    h = walk()
    observe(h)
    pm.Potential("soft_bound", -pt.softplus(h))
    pm.Deterministic("average", h.mean())  # not reported, and no obstacle


def imputed():
    observed = np.where(np.arange(2 * T).reshape(T, 2) % 5 == 1, np.nan, Y2)
    pm.Normal("y", walk()[:, None], pm.Gamma("noise", 8, [8, 4]), observed=observed, dims=("time", "series"))


def rows():
    step, group = pm.Data("step", STEP, dims="row"), pm.Data("group", np.arange(9) % 2, dims="row")
    h = walk(dims=("series", "time"))
    pm.Normal("y", h[group, step], pm.HalfNormal("noise"), observed=X.ravel()[:9], dims="row")


def rows_of_classes():
    weights = walk(dims=("series", "time"))[:, pm.Data("step", STEP, dims="row")].T
    scores = weights * pm.Data("x", X.ravel()[:9], dims="row")[:, None]
    pm.Categorical("y", logit_p=scores, observed=np.arange(9) % 2, dims="row")


FILTERABLE = [
    learned_scale, batch_of_walks, multivariate_walk, learned_covariance, student_innovations,
    laplace_innovations, mixture_innovations, second_order_autoregression, batch_of_autoregressions,
    non_centred, uneven_gaps, first_step_set_apart, lagged_velocity, regression, seasons, scanned,
    local_outliers, switching, counts, classes, mixture_likelihood, censored, custom_density, potential,
    truncated_counts, imputed, rows, rows_of_classes,
]  # fmt: skip


def build(declare):
    with pm.Model(coords=COORDS) as model:
        declare()
    return model


every_form = pytest.mark.parametrize("declare", FILTERABLE, ids=lambda declare: declare.__name__)


def importance_sampled_evidence(model, count):
    """Return the log evidence and its error, from whole paths of the model's own graph."""
    terms = [potential.sum() for potential in model.potentials]
    for observed in model.observed_RVs:
        stand_ins = {variable: variable.type() for variable in model.free_RVs}
        density = pm.logp(substitute([observed], stand_ins)[0], model.rvs_to_values[observed]).sum()
        terms += substitute([density], {stand_in: variable for variable, stand_in in stand_ins.items()})
    data = [v for v in ancestors(terms) if isinstance(v, SharedVariable) and is_tensor(v)]
    with np.errstate(all="ignore"):
        heights = sum(Plan([], data, terms).run([shared.get_value() for shared in data], count))
    weights = np.exp(heights - heights.max())
    return heights.max() + np.log(weights.mean()), stats.sem(weights) / weights.mean()


def learned_covariance_evidence(count=20_000):
    """Return the log evidence and its error, with the walk integrated out at each draw of its covariance."""
    rng = np.random.default_rng(0)
    sd, correlation = rng.exponential(0.5, (count, 2)), 2 * rng.beta(2, 2, (count, 1, 1)) - 1
    moves = sd[:, :, None] * sd[:, None] * np.where(np.eye(2), 1, correlation)
    covariance = np.kron(np.minimum.outer(np.arange(T), np.arange(T)), moves)
    covariance += np.kron(1 + np.eye(T), np.eye(2))
    squares = np.linalg.solve(covariance, Y2.ravel()) @ Y2.ravel()
    densities = np.exp(-(squares + np.linalg.slogdet(2 * np.pi * covariance)[1]) / 2)
    return np.log(densities.mean()), stats.sem(densities) / densities.mean()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Scan return signature")
@every_form
def test_every_sampler_gives_the_models_own_evidence(declare):
    """Building runs the check of the joint density. The errors would show a bias of a quarter.

    Each proposal runs with the default, exact treatment of the parameters.
    """
    space = state_space.StateSpace.from_model(model := build(declare))
    is_lkj = declare is learned_covariance
    exact, error = learned_covariance_evidence() if is_lkj else importance_sampled_evidence(model, 200_000)
    for proposal in "auto", "bootstrap", "guided":
        settings = smc.FilterSettings(
            500 if space.prior.parameters else 3000, proposal, "systematic", 0.5, 0, "auto"
        )
        sampler = smc.choose_sampler(space, settings)
        runs = [
            smc.run_filter(sampler.with_settings(settings.replicate(i)), draws=5, smooth=i == 0)
            for i in range(8)
        ]
        ratios = np.exp([run.past[-1].log_evidence - exact for run in runs])
        assert abs(ratios.mean() - 1) < 4.5 * np.hypot(stats.sem(ratios), error) < 0.25
        assert runs[0].posterior["h"].shape == (*space.variables["h"].shape, 5)
    ahead = space.feeds.unobserved(space.feeds.own(T - 1))
    future = smc.forecast(sampler, runs[0].past, [ahead] * 2, 4).values
    assert np.isfinite(future["h"]).all()
    assert ("y" in future) == (declare not in (custom_density, truncated_counts))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Scan return signature")
@every_form
def test_the_compiled_steps_are_the_interpreters(declare):
    space, rng, state = (
        state_space.StateSpace.from_model(build(declare)),
        np.random.default_rng(0),
        np.empty((0, 50)),
    )
    for now in range(T):
        stage, segment = space.stage(now), space.own_segment(now)
        noise, arguments = rng.normal(size=(stage.noise_size, 50)), stage.arguments(segment)
        before, (state,) = state, stage.advance(state, noise, *arguments, seed=now)
        if not stage.advance.draws:
            np.testing.assert_allclose(
                stage.evaluate(stage.advance, segment, before, noise), state, rtol=1e-8, atol=1e-12
            )
        np.testing.assert_allclose(
            stage.log_likelihood(state, segment), stage.interpreted_likelihood(state, segment), rtol=1e-10
        )
        for report in stage.reports.values():
            expected = report(state, *arguments)[0].reshape(-1, 50)
            np.testing.assert_allclose(
                stage.evaluate(report, segment, state), expected, rtol=1e-10, atol=1e-12
            )
        if now:
            assert (stage.bootstrap_program is None) == (declare is truncated_counts)  # an incomplete gamma
            moved, heights = stage.bootstrap(before, segment, key=now)
            np.testing.assert_allclose(heights, stage.interpreted_likelihood(moved, segment), rtol=1e-10)


def whole_path():
    h = walk()
    observe(h - h.mean())


def last_value():
    h = walk()
    observe(h - h[-1])


def backwards():
    observe(walk()[::-1])


def gaussian_process():
    observe(pm.MvNormal("h", np.zeros(T), np.eye(T) + 0.5, dims="time"))


def unknown_for_each_row():
    mean = walk()[pm.Data("step", STEP, dims="row")] + pm.Normal("offset", dims="row")
    observe(mean, observed=X.ravel()[:9], dims="row")


def sorted_path():
    observe(pt.sort(walk()))


def flat_prior():
    observe(walk() + pm.Flat("offset"))


def flat_start():
    observe(pm.GaussianRandomWalk("h", init_dist=pm.Flat.dist(), dims="time"))


def prior_with_a_density_only():
    observe(walk() + pm.CustomDist("offset", logp=lambda value: -(value**2)))


def simulated():
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # PyMC's own
        pm.Simulator("y", lambda rng, h, size: rng.normal(h), params=[walk()], observed=Y, dims="time")


def nothing_in_time():
    pm.Normal("y", pm.Normal("mu"), observed=1.0)


@pytest.mark.parametrize(
    ("declare", "message"),
    [
        (whole_path, "'y'.*all of 'h' at once"),
        (last_value, "'y'.*back from the last step"),
        (backwards, "'y'.*backwards"),
        (gaussian_process, "'h'.*ties all times together"),
        (unknown_for_each_row, "'offset'.*every row"),
        (sorted_path, "'y'.*add up to"),
        (flat_prior, "'offset'.*proper"),
        (flat_start, "'h'.*proper"),
        (prior_with_a_density_only, "'offset'.*proper"),
        (simulated, "'y'.*simulator"),
        (nothing_in_time, "No observed variable"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_refusals_name_the_variable_and_the_reason(declare, message):
    with pytest.raises(db.UnfilterableModelError, match=message):
        db.ParticleFilter(build(declare)).run()


def test_a_missing_time_dimension_lists_the_others():
    with pytest.raises(db.UnfilterableModelError, match=r"no dimension 'day'.*'time'"):
        db.ParticleFilter(build(learned_scale), time_dim="day")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "parameters", "oracle"),
    [
        (pm.HalfNormal, (2.0,), stats.halfnorm(scale=2)),
        (pm.Exponential, (4.0,), stats.expon(scale=0.25)),
        (pm.Gamma, (3.0, 2.0), stats.gamma(3, scale=0.5)),
        (pm.InverseGamma, (3.0, 2.0), stats.invgamma(3, scale=2)),
        (pm.Beta, (2.0, 5.0), stats.beta(2, 5)),
        (pm.Uniform, (-1.0, 3.0), stats.uniform(-1, 4)),
        (pm.LogNormal, (1.0, 0.5), stats.lognorm(0.5, scale=np.e)),
        (pm.HalfCauchy, (2.0,), stats.halfcauchy(scale=2)),
        (pm.StudentT, (3.0,), stats.t(3)),
        (pm.HalfStudentT, (3.0, 1.0), stats.make_distribution(stats.t)(df=3).__abs__()),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
@pytest.mark.parametrize("method", ["auto", "kernel"])
def test_draws_written_as_noise_keep_their_distribution(family, parameters, oracle, method):
    pf = db.ParticleFilter(
        build(lambda: observe(walk() + family("theta", *parameters))),
        particles=5000,
        parameters=method,
        random_seed=0,
    )
    pf.step()
    assert stats.kstest(pf.values("theta"), oracle.cdf).pvalue > 1e-3

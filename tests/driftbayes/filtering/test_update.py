"""``fit``, ``update`` and ``load(update=True)``, against closed forms."""

import copy
import pickle
import warnings

import arviz as az
import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import special, stats

import driftbayes as db
from driftbayes.inference import smc

pytestmark = pytest.mark.filterwarnings("ignore::pymc.exceptions.ImputationWarning")
RNG = np.random.default_rng(0)
DAYS = pd.date_range("2025-01-01", periods=12)
TABLE = pd.DataFrame(RNG.normal(size=(12, 4)).cumsum(axis=0), DAYS, ["north", "south", "east", "west"])
DRIFTS = stats.lognorm(0.5).ppf((np.arange(100) + 0.5) / 100)  # equally likely beforehand
ERROR = 400**-0.5  # of a mean, in SDs: a fit has an effective sample size of 400 or more


def walks(table, prior=0.5):
    """Kalman filters sum the levels out."""
    with pm.Model(coords={"time": table.index, "store": table.columns}) as model:
        start = pm.Normal.dist(shape=table.shape[1])
        drift = pm.LogNormal("drift", 0, prior)
        level = pm.GaussianRandomWalk("level", sigma=drift, init_dist=start, dims=("store", "time"))
        pm.Deterministic("total", level.sum(axis=0), dims="time")
        pm.Normal("y", level.T, 1, observed=table, dims=("time", "store"))
    return model


def dense(table, prior=0.5):
    """The same posterior, declared so that it has no steps."""
    steps = np.arange(len(table))
    with pm.Model(coords={"time": table.index, "store": table.columns}) as model:
        root = pt.linalg.cholesky(1 + pm.LogNormal("drift", 0, prior) ** 2 * np.minimum.outer(steps, steps))
        level = pm.Deterministic(
            "level", pm.Normal("z", dims=("store", "time")) @ root.T, dims=("store", "time")
        )
        pm.Normal("y", level.T, 1, observed=table, dims=("time", "store"))
    return model


def exact(table):
    """Return the log evidence, and the mean and SD of the drift and of the levels."""
    steps, heights, means, squares = np.arange(len(table)), [], [], []
    for drift in DRIFTS:
        prior, height, own = 1 + drift**2 * np.minimum.outer(steps, steps), 0, []
        for y in table.to_numpy().T:
            seen = ~np.isnan(y)
            total = (prior + np.eye(len(y)))[np.ix_(seen, seen)]
            gain = prior[:, seen] @ np.linalg.inv(total)
            height += stats.multivariate_normal(cov=total).logpdf(y[seen]) if seen.any() else 0
            own.append((gain @ y[seen], np.diag(prior - gain @ prior[seen])))
        mean, variance = np.moveaxis(own, 1, 0)
        heights.append(height)
        means.append(np.r_[drift, mean.ravel()])
        squares.append(np.r_[0, variance.ravel()] + means[-1] ** 2)
    weights = special.softmax(heights)
    mean = weights @ means
    return special.logsumexp(heights, b=1 / len(DRIFTS)), mean, np.sqrt(weights @ squares - mean**2)


def assert_is_posterior(pf, result, table, with_evidence=True):
    evidence, mean, sd = exact(table)
    posterior = result["posterior"]
    assert list(posterior["store"].values) == list(table.columns)
    draws = np.c_[posterior["drift"].values.ravel(), posterior["level"].values.reshape(1000, -1)]
    assert np.abs((draws.mean(axis=0) - mean) / sd).max() < 4.5 * ERROR
    assert np.abs(draws.std(axis=0) / sd - 1).max() < 4.5 * ERROR
    last = (mean[1:].reshape(-1, len(table)) - pf.mean("level")[:, None])[:, -1]
    assert np.abs(last / sd[1:].reshape(-1, len(table))[:, -1]).max() < 4.5 * ERROR
    assert pf.steps == len(table)
    if with_evidence:
        assert pf.log_evidence == pytest.approx(evidence, abs=0.5)


both = pytest.mark.parametrize("build", [walks, dense])


def fitted(model):
    pf = db.ParticleFilter(model, threads=1, random_seed=0)
    return pf, pf.fit()


@both
def test_a_fit_and_an_update_of_every_kind_are_exact(build, capsys):
    early = TABLE.iloc[:6, :3].copy()
    early.iloc[5, 0], early.iloc[2, 1] = np.nan, 9.0
    pf, result = fitted(build(early))
    assert_is_posterior(pf, result, early)
    today = TABLE.iloc[:8, [3, 1, 0, 2]].copy()
    today.iloc[0, 3] = np.nan
    result = pf.update(build(today))
    assert_is_posterior(pf, result, today)
    line = capsys.readouterr().err
    assert line == result.attrs["summary"] + "\n"
    for words in "2 new steps", "1 new label of 'store'", "reordered", "1 revised", "1 late", "1 withdrawn":
        assert words in line
    assert "from the last posterior" in line
    again = pf.update(build(today), progressbar=False)
    assert "Nothing has changed" in again.attrs["summary"]
    assert not capsys.readouterr().err
    xr.testing.assert_allclose(again["posterior"].dataset, result["posterior"].dataset)


edits = st.one_of(
    st.tuples(st.just("append"), st.integers(1, 3)),
    st.tuples(st.just("revise"), st.tuples(st.integers(0, 11), st.sampled_from([np.nan, -3.0, 0.5, 6.0]))),
    st.tuples(st.just("repeat"), st.none()),
)


@pytest.mark.parametrize("build", [pytest.param(walks, marks=pytest.mark.slow), dense])
@settings(max_examples=2, deadline=None, derandomize=True)
@given(changes=st.lists(edits, min_size=3, max_size=3))
def test_any_order_of_changes_ends_at_the_last_tables_posterior(build, changes):
    table, steps = TABLE.iloc[:, :2].copy(), 3
    pf, _ = fitted(build(table.iloc[:steps]))
    for kind, change in changes:
        if kind == "append":
            steps += change
        elif kind == "revise":
            table.iloc[change[0] % steps, 0] = change[1]
        result = pf.update(build(table.iloc[:steps].copy()), progressbar=False)
    assert_is_posterior(pf, result, table.iloc[:steps], with_evidence=False)


@pytest.mark.exhaustive
@both
def test_errors_do_not_add_up_over_200_updates(build):
    rng, table = np.random.default_rng(1), TABLE.iloc[:, :2].copy()
    pf, _ = fitted(build(table.iloc[:2]))
    for day in range(200):
        steps = 2 + (day + 1) // 20
        table.iloc[rng.integers(steps), rng.integers(2)] += rng.normal()
        result = pf.update(build(table.iloc[:steps].copy()), progressbar=False)
    assert_is_posterior(pf, result, table)


@pytest.mark.parametrize("build", [pytest.param(walks, marks=pytest.mark.slow), dense])
def test_a_checkpoint_is_updated_without_yesterdays_model(build, tmp_path):
    pf, _ = fitted(build(early := TABLE.iloc[:5, :2], prior=2.0))
    pf.save(path := tmp_path / "state")
    for same in db.load(path, model=build(early, prior=2.0)), pickle.loads(pickle.dumps(pf)):
        np.testing.assert_allclose(same.values("level"), pf.values("level"))
    corrected = TABLE.iloc[:6, :2].copy()
    corrected.iloc[3, 1] += 4
    with pytest.raises(db.CheckpointError, match=r"1 revised value of 'y'.*update=True"):
        db.load(path, model=build(corrected, prior=2.0))
    with pytest.raises(db.CheckpointError, match="another model"):
        db.load(path, model=build(early))
    with pytest.raises(db.CheckpointError, match="ends before"):
        db.load(path, model=build(early.iloc[:4]), update=True)
    loaded = db.load(path, model=build(corrected), update=True)  # whose prior has changed too
    assert_is_posterior(loaded, loaded.update(build(corrected)), corrected, with_evidence=False)


def test_a_refused_or_interrupted_update_leaves_the_filter_as_it_was(monkeypatch):
    pf, _ = fitted(walks(TABLE.iloc[:5, :1]))
    twin = copy.deepcopy(pf)
    with pytest.raises(ValueError, match=r"ends before .* 2025-01-05"):
        pf.update(walks(TABLE.iloc[:4, :1]))
    with pytest.raises(ValueError, match=r"Expected a pm\.Model"):
        pf.update(TABLE)

    def interrupt(*arguments):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        patch.setattr(smc, "path_values", interrupt)
        pf.update(walks(TABLE.iloc[:7, :1]))
    assert pf.step(y=[1.0]) == twin.step(y=[1.0])
    with pytest.raises(ValueError, match="ends before"):  # the step that was given counts too
        pf.update(walks(TABLE.iloc[:5, :1]))


def test_after_steps_a_fit_covers_them_too():
    table = TABLE.iloc[:7, :2]
    pf, _ = fitted(walks(table.iloc[:4]))
    for row in table.to_numpy()[4:]:
        pf.step(y=row)
    assert_is_posterior(pf, pf.fit(), table)


def test_a_model_with_no_steps_says_what_it_can_do():
    pf = db.ParticleFilter(dense(TABLE.iloc[:4, :1]))
    assert "Steps: none" in pf.describe()
    for call in pf.step, pf.run, pf.forecast:
        with pytest.raises(db.UnfilterableModelError, match=r"Cannot filter .* fit\(\) and update\(\)"):
            call()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Estimated shape parameter of Pareto")
@both
def test_arviz_and_pymc_take_the_result_as_it_is(build):
    model = build(table := TABLE.iloc[:6, :2])
    _, result = fitted(model)
    assert az.summary(result, var_names=["drift"])["r_hat"].astype(float).item() < 1.05
    heights = stats.norm(result["posterior"]["level"].transpose(..., "time", "store")).logpdf(table)
    np.testing.assert_allclose(result["log_likelihood"]["y"], heights)
    assert az.loo(result).elpd < result["log_likelihood"]["y"].mean(("chain", "draw")).sum()
    predicted = pm.sample_posterior_predictive(result, model, progressbar=False, random_seed=0)[
        "posterior_predictive"
    ]
    noise = predicted["y"] - result["posterior"]["level"]
    assert noise.std().item() == pytest.approx(1, abs=0.05)


def counts(y):
    with pm.Model(coords={"time": range(len(y))}) as model:
        drift = pm.LogNormal("drift", -1, 0.3)
        level = pm.GaussianRandomWalk("level", sigma=drift, init_dist=pm.Normal.dist(1, 1), dims="time")
        pm.Poisson("y", pm.math.exp(level), observed=y, dims="time")
    return model


def on_a_grid(y):
    """Return the log evidence of ``counts``, and the mean and SD of its last level."""
    grid, heights, ends = np.linspace(-4, 6, 300), [], []
    for drift in stats.lognorm(0.3, scale=np.exp(-1)).ppf((np.arange(30) + 0.5) / 30):
        move, mass = (
            stats.norm(grid, drift).pdf(grid[:, None]) * (grid[1] - grid[0]),
            stats.norm(1).pdf(grid) * (grid[1] - grid[0]),
        )
        for now, count in enumerate(y):
            mass = (move @ mass if now else mass) * stats.poisson(np.exp(grid)).pmf(count)
        heights.append(mass.sum())
        ends.append(mass)
    weights = np.sum(ends, axis=0) / np.sum(heights)
    return np.log(np.mean(heights)), weights @ grid, np.sqrt(weights @ grid**2 - (weights @ grid) ** 2)


COUNTS = [3, 5, 2, 8, 6, 11, 9, 14, 7, 12]


def assert_is_on_the_grid(pf, y):
    evidence, mean, sd = on_a_grid(y)
    assert (pf.mean("level"), pf.sd("level")) == pytest.approx((mean, sd), abs=4.5 * ERROR * sd)
    assert pf.log_evidence == pytest.approx(evidence, abs=0.4)


def test_steps_and_forecasts_go_on_from_a_fit_of_the_joint_density():
    pf, result = fitted(counts(COUNTS[:8]))
    assert "Hamiltonian" in result.attrs["summary"]
    assert pf.mean("level", lag=3) == pytest.approx(result["posterior"]["level"][..., 4].mean().item())
    ahead = pf.forecast(1)["predictions"]["level"]
    assert ahead.mean().item() == pytest.approx(
        on_a_grid(COUNTS[:8])[1], abs=4.5 * ERROR * ahead.std().item()
    )
    for count in COUNTS[8:]:
        pf.step(y=count)
    assert_is_on_the_grid(pf, COUNTS)


def test_new_steps_go_through_the_filter_that_has_run():
    pf = db.ParticleFilter(counts(COUNTS[:7]), threads=1, random_seed=0)
    pf.run(draws=5, predictive=False)
    result = pf.update(counts(COUNTS))
    assert "filtering the new steps" in result.attrs["summary"]
    assert result["posterior"]["level"].shape == (4, 250, 10)
    assert_is_on_the_grid(pf, COUNTS)


def test_whole_paths_filter_smooth_and_resume_exactly(monkeypatch, tmp_path):
    monkeypatch.setattr("driftbayes.inference.smc.routes.FEW_PARAMETERS", 0)
    pf = db.ParticleFilter(model := counts(COUNTS[:9]), history=2, threads=1, random_seed=0)
    assert "whole paths" in pf.describe()
    result = pf.run(smooth=True, draws=1000)
    for steps in 2, 6:
        evidence, mean, sd = on_a_grid(COUNTS[:steps])
        assert result["summary"]["level"].sel(statistic="mean")[steps - 1] == pytest.approx(
            mean, abs=4.5 * ERROR * sd
        )
        assert result["filter_stats"]["log_evidence_increment"][0, :steps].sum() == pytest.approx(
            evidence, abs=0.4
        )
    assert pf.mean("level", lag=2) == pytest.approx(
        result["posterior"]["level"][..., 6].mean().item(), abs=0.02
    )
    monkeypatch.undo()
    pf.save(tmp_path / "state")
    assert db.load(tmp_path / "state", model=model).step(y=COUNTS[9]) == pf.step(y=COUNTS[9])
    assert_is_on_the_grid(pf, COUNTS)


def test_whole_paths_take_new_steps_one_by_one_unless_the_past_has_changed(monkeypatch):
    monkeypatch.setattr("driftbayes.inference.smc.routes.FEW_PARAMETERS", 0)
    pf = db.ParticleFilter(counts(COUNTS[:7]), threads=1, random_seed=0)
    pf.run(draws=5, predictive=False)
    assert "filtering the new steps" in pf.update(counts(COUNTS)).attrs["summary"]
    assert_is_on_the_grid(pf, COUNTS)
    revised = np.r_[COUNTS[:-1], COUNTS[-1] + 6]
    assert "Hamiltonian" in pf.update(counts(revised)).attrs["summary"]
    assert_is_on_the_grid(pf, revised)


def test_a_path_with_two_modes_at_each_step_is_fitted_step_by_step(monkeypatch):
    monkeypatch.setattr("driftbayes.inference.smc.routes.FEW_PARAMETERS", 0)
    with pm.Model(coords={"time": range(4)}) as model:
        x = pm.Normal("x", 0.5, dims="time")
        pm.Normal("y", x**2, pm.LogNormal("noise", -3, 0.1), observed=np.ones(4), dims="time")
    result = db.ParticleFilter(model, particles=4000, threads=1, random_seed=0).fit()
    assert "step by step" in result.attrs["summary"]
    # The prior's density at 1 is e times that at -1. A mode's share has an error of about 0.025.
    assert np.abs((result["posterior"]["x"] > 0).mean(("chain", "draw")) - special.expit(1)).max() < 0.1


def test_many_static_effects_are_sampled_and_not_summed_out():
    y = np.random.default_rng(0).normal(size=(40, 1)) + np.random.default_rng(1).normal(size=(40, 4))
    with pm.Model() as model:
        effect = pm.Normal("effect", 0, pm.LogNormal("spread", 0, 0.5), shape=40)
        pm.Normal("y", effect[np.arange(160) // 4], 1, observed=y.ravel())
    pf = db.ParticleFilter(model, random_seed=0)
    assert "Kalman filter of 40 dimensions" in pf.describe()
    assert "Hamiltonian" in pf.fit().attrs["summary"]
    weights = special.softmax(
        stats.norm(0, np.hypot(DRIFTS, 0.5)).logpdf(y.mean(axis=1)[:, None]).sum(axis=0)
    )
    mean = weights @ DRIFTS
    assert pf.mean("spread") == pytest.approx(mean, abs=4 * ERROR * np.sqrt(weights @ DRIFTS**2 - mean**2))


def test_an_improper_prior_has_a_posterior_and_no_evidence():
    with pm.Model() as model:
        pm.Normal("y", pm.Flat("mean"), 2, observed=[1.0, 2.0, 3.0, 6.0])
    pf, _ = fitted(model)
    assert (pf.mean("mean"), pf.sd("mean")) == pytest.approx((3, 1), abs=4.5 * ERROR)
    assert np.isnan(pf.log_evidence)


def test_chains_that_do_not_converge_say_so(monkeypatch):
    monkeypatch.setattr("driftbayes.inference.hmc.chains._MOST_MOVES", 0)
    with pytest.warns(db.CollapseWarning, match="did not converge"):
        fitted(dense(TABLE * 30))


def test_a_forecast_after_a_surprise_starts_from_the_fit():
    pf, _ = fitted(counts(y := [3] * 9 + [150]))
    _, mean, sd = on_a_grid(y)
    assert pf.to_datatree()["posterior"]["level"].mean().item() == pytest.approx(mean, abs=4.5 * ERROR * sd)


def test_an_update_by_chains_leaves_a_mode_that_the_data_have_left():
    def build(z):
        with pm.Model() as model:
            pm.Normal("square", (mu := pm.Flat("mu")) ** 2, 0.3, observed=[4.0, 4.1, 3.9])
            pm.Normal("z", mu, observed=z)
        return model

    pf, _ = fitted(build([2.0] * 4))
    assert pf.mean("mu") > 1.8
    pf.update(build([2.0] * 4 + [-2.0] * 12), progressbar=False)
    assert pf.mean("mu") < -1.8


@pytest.mark.parametrize(
    "prior", [pm.Flat, lambda name: pm.Normal(name, 0, 100)], ids=["chains", "tempering"]
)
def test_a_constraint_that_is_relaxed_is_a_change(prior):
    def build(least):
        with pm.Model() as model:
            pm.Potential("floor", pm.math.switch((mu := prior("mu")) > least, 0, -np.inf))
            pm.Normal("y", mu, observed=[1.0, 0.5, 0.0, 0.5])
        return model

    with warnings.catch_warnings(action="ignore", category=db.CollapseWarning):  # moves diverge at the wall
        pf, _ = fitted(build(0))
    pf.update(build(-10), progressbar=False)
    assert (pf.mean("mu"), pf.sd("mu")) == pytest.approx((0.5, 0.5), abs=4.5 * ERROR * 0.5)


def test_a_fit_after_loading_with_a_short_model_keeps_what_was_absorbed(tmp_path):
    fitted(walks(table := TABLE.iloc[:7, :1]))[0].save(tmp_path / "state")
    pf = db.load(tmp_path / "state", model=walks(table.iloc[:2]))
    copy.copy(pf).step(y=[1.0])
    assert_is_posterior(pf, pf.fit(), table)


def test_groups_are_not_times_and_a_path_without_labels_may_not_shrink():
    def schools(ids):
        with pm.Model(coords={"school": ids}) as model:
            effect = pm.Normal("effect", pm.Normal("centre"), 1, dims="school")
            pm.Normal("y", effect, observed=np.array(ids) - 102.0, dims="school")
        return model

    def path(y):
        with pm.Model() as model:
            pm.Normal("y", pm.Normal("shocks", shape=len(y)).cumsum(), observed=y)
        return model

    for ids in [103, 101, 102], [101, 102]:
        result = fitted(schools([101, 102, 103]))[0].update(schools(ids), progressbar=False)
        assert result["posterior"]["school"].values.tolist() == ids
    with pytest.raises(ValueError, match="ends before"):
        fitted(path([0.0, 1.0, 2.0, 3.0]))[0].update(path([0.0, 5.0]))


@pytest.mark.filterwarnings("ignore:The `pymc.dims` module", "ignore:xtensor module")
def test_named_tensors_keep_what_is_done_to_their_observed_data():
    import pymc.dims as pmd

    with pm.Model(coords={"time": range(4)}) as model:
        y = pmd.math.log(pmd.Data("raw", np.full(4, 100.0), dims=("time",)))
        pmd.Normal("y", pmd.Normal("mu", 0, 100), 1, observed=y)
    assert fitted(model)[0].mean("mu") == pytest.approx(np.log(100), abs=4.5 * ERROR * 0.5)

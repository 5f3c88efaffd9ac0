"""The filter as users meet it: awkward inputs, results, repeatability and saving."""

import pickle
import subprocess
import sys

import arviz as az
import numpy as np
import pandas as pd
import pymc as pm
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

import driftbayes as db


def level(likelihood=lambda h, **kw: pm.Normal("y", h, 1.0, **kw), scale=lambda: 0.5, y=(0.1, 0.4, 0.2)):
    with pm.Model(coords={"time": pd.date_range("2020", periods=len(y))}) as model:
        h = pm.GaussianRandomWalk("h", sigma=scale(), init_dist=pm.Normal.dist(), dims="time")
        likelihood(h, observed=np.array(y), dims="time")
    return model


def learning():
    return level(scale=lambda: pm.LogNormal("scale", -1, 0.5))


def rows_model():
    with pm.Model(coords={"time": range(2), "row": range(3)}) as model:
        dt = pm.Data("dt", [1.0, 1.0], dims="time")
        h = pm.Deterministic("h", (pm.Normal("z", dims="time") * dt**0.5).cumsum(), dims="time")
        mean = h[pm.Data("step", [0, 0, 1], dims="row")] * pm.Data("x", [1.0, 2.0, 3.0], dims="row")
        pm.Normal("y", mean, observed=[0.1, 0.2, 0.3], dims="row")
    return model


def several_series(likelihood):
    with pm.Model(coords={"time": range(2), "series": ["a", "b", "c"]}) as model:
        h = pm.Deterministic("h", pm.Normal("z", dims=("time", "series")).cumsum(0), dims=("time", "series"))
        likelihood(h, observed=np.ones((2, 3)), dims=("time", "series"))
    return model


@pytest.fixture(scope="module")
def pickled():
    return pickle.dumps(db.ParticleFilter(learning(), particles=300, random_seed=0))


@pytest.mark.parametrize(
    "missing", [{"y": np.nan}, {"y": None}, {"y": pd.NA}, {"y": np.ma.masked}, {}], ids=str
)
def test_a_missing_value_adds_no_evidence_and_widens_the_posterior(pickled, missing):
    pf = pickle.loads(pickled)
    pf.step(y=0.1)
    sd = pf.sd("h")
    assert pf.step(**missing).log_evidence_increment == pytest.approx(0, abs=1e-12)
    assert pf.sd("h") > sd
    assert np.isfinite(pf.step(y=0.2).log_evidence_increment)


def test_one_step_of_data_is_enough_to_declare_a_stream():
    short, long = (db.ParticleFilter(level(y=y), random_seed=0) for y in ([0.0], [5.0] * 9))
    assert [short.step(y=y) for y in (1, 2, 3)] == [long.step(y=y) for y in (1, 2, 3)]


def test_rows_may_be_any_number_or_none_or_partly_missing():
    pf, twin = (db.ParticleFilter(rows_model(), random_seed=0) for _ in range(2))
    assert pf.step(dt=1, x=[1, 1, 2], y=[0.5, np.nan, 1]) == pytest.approx(
        twin.step(dt=1, x=[1, 2], y=[0.5, 1])
    )
    variance = pf.sd("h") ** 2
    assert pf.step(dt=9).log_evidence_increment == pytest.approx(0, abs=1e-12)
    assert pf.sd("h") ** 2 == pytest.approx(variance + 9, abs=4 * 9 * np.sqrt(2 / pf.ess))
    assert pf.forecast(2, dt=1.0, x=[[1.0], [1.0, 2.0]])["predictions"]["y"].shape == (1, 1000, 3)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"dt": 1, "x": [1], "y": [np.inf]}, "infinite"),
        ({"dt": 1, "x": [1], "y": ["a"]}, "numeric"),
        ({"dt": 1, "x": [1], "y": [[1, 2]]}, "shape"),
        ({"dt": 1, "x": [1, 2], "y": [1]}, "same number of rows"),
        ({"dt": 1, "x": [np.nan], "y": [1]}, "'x' has missing"),
        ({"x": [1], "y": [1]}, "needs a value for 'dt'"),
        ({"dt": 1, "x": [1], "Y": [1]}, r"no 'Y'.*\['dt', 'x', 'y'\]"),
        ({"dt": 1, "x": [1], "y": [1], "step": [7]}, "must be 0"),
    ],
)
def test_bad_data_is_named_and_changes_nothing(data, message):
    pf = db.ParticleFilter(rows_model(), random_seed=0)
    with pytest.raises(ValueError, match=message):
        pf.step(**data)
    assert (pf.steps, pf.log_evidence) == (0, 0)


@pytest.mark.parametrize(
    "option",
    [{"particles": 0}, {"particles": 10**9}, {"proposal": "best"}, {"resampling": "x"}, {"ess_threshold": 2},
     {"history": -1}, {"history": 10**7}, {"parameters": "exact"}, {"threads": 0}, {"random_seed": "a"}],
    ids=str,
)  # fmt: skip
def test_bad_settings_are_named(option):
    with pytest.raises(ValueError, match=next(iter(option))):
        db.ParticleFilter(level(), **option)


def test_a_count_must_be_whole_and_an_index_in_range():
    with pm.Model(coords={"time": range(3)}) as model:
        effect = pm.Normal("effect", shape=2)[pm.Data("season", [0, 1, 0], dims="time")]
        pm.Poisson("y", pm.math.exp(effect), observed=[1, 0, 2], dims="time")
    pf = db.ParticleFilter(model, random_seed=0)
    with pytest.raises(ValueError, match="'y' must be whole"):
        pf.step(y=1.5, season=0)
    with pytest.raises(ValueError, match=r"'season'.*past the end"):
        pf.step(y=1, season=2)
    with pytest.raises(ValueError, match=r"'season'.*past the end"):
        pf.forecast(season=2)
    assert pf.steps == 0


def test_named_entries_are_matched_or_refused_by_name():
    model = several_series(lambda h, **kw: pm.Normal("y", h, **kw))
    pf, twin = (db.ParticleFilter(model, random_seed=0) for _ in range(2))
    with pytest.raises(ValueError, match=r"'d'\], where the model has \['a', 'b', 'c'\]"):
        pf.step(y=pd.Series({"a": 0, "b": 1, "d": 2}))
    assert pf.step(y=pd.Series({"c": 2, "a": 0, "b": 1})) == twin.step(y=[0, 1, 2])


def test_a_move_that_is_invalid_for_all_is_refused_even_with_nothing_observed():
    pf = db.ParticleFilter(rows_model(), random_seed=0)
    pf.step(dt=1)
    with pytest.raises(db.ImpossibleObservationError, match="covariates"):
        pf.step(dt=-1)
    pf.step(dt=1)
    assert np.isfinite(pf.mean("h"))


def test_a_partly_missing_student_t_row_has_its_marginal_density():
    scale = np.array([[1.0, 0.3, 0.2], [0.3, 2.0, -0.4], [0.2, -0.4, 1.5]])
    model = several_series(lambda h, **kw: pm.MvStudentT("y", 4, mu=h, scale=scale, **kw))
    for y in [0.5, -1, 2], [0.5, np.nan, 2]:
        pf, seen = db.ParticleFilter(model, proposal="bootstrap", random_seed=0), ~np.isnan(y)
        increment = pf.step(y=y).log_evidence_increment
        density = stats.multivariate_t(shape=scale[np.ix_(seen, seen)], df=4).pdf
        assert increment == pytest.approx(np.log(density((y - pf.values("h"))[:, seen]).mean()))


@pytest.mark.parametrize(("unit", "origin"), [(1e-9, 0.0), (1e9, 0.0), (1.0, 1e9)])
def test_units_and_origin_change_nothing(unit, origin):
    def evidence(unit, origin):
        with pm.Model(coords={"time": range(3)}) as model:
            start = pm.Normal.dist(origin, unit)
            h = pm.GaussianRandomWalk("h", sigma=unit, init_dist=start, dims="time")
            pm.Normal("y", h, 0.1 * unit, observed=origin + unit * np.array([0.3, -1, 0.5]), dims="time")
        pf = db.ParticleFilter(model, proposal="guided", ess_threshold=0, random_seed=0)
        return pf.run()["filter_stats"]["log_evidence"].item() + 3 * np.log(unit)

    # Rounding at 1e9 shifts the guide a little. The estimate's own Monte Carlo error is 0.02.
    assert evidence(unit, origin) == pytest.approx(evidence(1.0, 0.0), abs=0.005)


def test_replicates_that_disagree_are_reported_though_the_ess_is_high():
    with pm.Model(coords={"time": range(12)}) as model:  # 30 particles cannot cover this prior
        offset, spread = (
            pm.DiscreteUniform("offset", 0, 10_000),
            pm.Data("spread", 3e3 / 2 ** np.arange(12.0)),
        )
        pm.Normal("y", offset, spread, observed=np.full(12, 5000.0), dims="time")
    with pytest.warns(db.CollapseWarning, match=r"means of \['offset'\] differ"):
        db.ParticleFilter(model, particles=30, parameters="kernel", ess_threshold=1, random_seed=0).run(
            replicates=3
        )


def test_smoothed_steps_add_up_to_their_path():
    """PyMC recomputes a path from its steps, as for posterior predictive draws and LOO."""
    with pm.Model(coords={"time": range(10)}) as model:
        path = pm.Normal("start") + pm.HalfNormal("scale") * pm.Normal("z", dims="time").cumsum()
        pm.Normal("y", pm.Deterministic("h", path, dims="time"), observed=np.arange(10) / 3, dims="time")
    draws = db.ParticleFilter(model, random_seed=0).run(smooth=True)["posterior"]
    rebuilt = draws["start"] + draws["scale"] * draws["z"].cumsum("time")
    np.testing.assert_allclose(rebuilt, draws["h"], atol=1e-6)


def test_pymc_predicts_from_smoothed_draws():
    model = rows_model()
    tree = db.ParticleFilter(model, random_seed=0).run(smooth=True, draws=200)
    options = {"progressbar": False, "random_seed": 0, "compile_kwargs": {"mode": "FAST_COMPILE"}}
    predicted = pm.sample_posterior_predictive(tree, model, **options)["posterior_predictive"]["y"]
    residuals = predicted.values - tree["posterior"]["h"].values[..., [0, 0, 1]] * [1.0, 2.0, 3.0]
    assert stats.kstest(residuals.ravel(), "norm").pvalue > 1e-3
    assert tree["constant_data"]["x"].values.tolist() == [1, 2, 3]


def test_a_static_parameter_is_the_same_at_any_lag():
    pf = db.ParticleFilter(learning(), history=2, ess_threshold=1, random_seed=0)
    pf.run()
    assert pf.mean("scale", lag=2) == pf.mean("scale")


def test_an_impossible_observation_leaves_no_trace():
    model = level(lambda h, **kw: pm.Gamma("y", 2.0, pm.math.exp(h), **kw))
    pf, twin = (db.ParticleFilter(model, random_seed=0) for _ in range(2))
    assert pf.step(y=1.0) == twin.step(y=1.0)
    with pytest.raises(db.ImpossibleObservationError, match=r"\['y'\] at step 1"):
        pf.step(y=-1.0)
    assert pf.step(y=0.5) == twin.step(y=0.5)


def test_a_wild_value_is_reported_as_a_collapse():
    pf = db.ParticleFilter(level(), parameters="kernel", random_seed=0)
    pf.step(y=0.0)
    with pytest.warns(db.CollapseWarning, match="At step 1.*heavier tails"):
        pf.step(y=1e6)
    with pytest.warns(db.CollapseWarning, match="worst at step 1"):
        db.ParticleFilter(level(y=[0.0, 1e6]), parameters="kernel", random_seed=0).run()


def test_only_particles_with_invalid_parameters_die():
    pf = db.ParticleFilter(level(lambda h, **kw: pm.Normal("y", 0, h, **kw)), ess_threshold=0, random_seed=0)
    pf.step(y=0.5)
    alive = pf.values("h") > 0.05
    assert (pf.weights[alive] > 0).all()
    assert (pf.weights[pf.values("h") < 0] == 0).all()
    pf.step(y=0.5)
    assert pf.quantile("h", 0.0) > 0


def test_exported_draws_respect_the_weights():
    with pm.Model(coords={"time": [0]}) as model:
        high = pm.Bernoulli("high", 0.5, dims="time")
        pm.Deterministic("value", 10 * high, dims="time")
        pm.Bernoulli("y", pm.math.switch(high, 0.01, 0.99), observed=[1], dims="time")
    pf = db.ParticleFilter(model, particles=20_000, random_seed=0)
    pf.step(y=1)
    assert pf.mean("value") == pytest.approx(0.1, abs=4 * 0.2 / np.sqrt(20_000))
    exported = az.summary(pf.to_datatree(10_000), var_names="value", kind="stats", round_to="none")[
        "mean"
    ].item()
    assert exported == pytest.approx(pf.mean("value"), abs=4 * 1 / np.sqrt(10_000))


def test_run_is_stepping_through_the_models_data_and_arviz_reads_it(tmp_path):
    pf, twin = (db.ParticleFilter(learning(), random_seed=0) for _ in range(2))
    tree = pf.run(replicates=4, smooth=True)
    increments = [twin.step(y=y).log_evidence_increment for y in (0.1, 0.4, 0.2)]
    assert tree["filter_stats"]["log_evidence_increment"][0].values.tolist() == increments
    assert pf.step(y=1.0) == twin.step(y=1.0)
    assert tree["posterior"]["h"].time[0] == np.datetime64("2020")
    assert (az.rhat(tree)["h"] < 1.02).all()
    assert (tree["summary"]["h"].sel(statistic="mcse_mean") > 0).all()
    tree.to_netcdf(tmp_path / "run.nc")
    xr.testing.assert_equal(xr.load_datatree(tmp_path / "run.nc"), tree)


def test_memory_does_not_grow_with_the_stream():
    pf, sizes = db.ParticleFilter(level(), history=3, parameters="kernel", ess_threshold=1, random_seed=0), []
    for _ in range(2):
        for _ in range(1000):
            pf.step(y=0.0)
        sizes.append(len(pickle.dumps(pf._known.held.states)))
    assert sizes[0] == sizes[1]
    with pytest.raises(ValueError, match="history=4"):
        pf.mean("h", lag=4)


def test_results_depend_on_the_seed_and_not_on_threads_or_on_looking():
    results = []
    for threads, seed in (1, 0), (3, 0), (1, 1):
        pf = db.ParticleFilter(learning(), particles=100_000, threads=threads, random_seed=seed)
        for y in 0.0, 2.0, 3.0, 1.0:
            pf.step(y=y)
            if threads > 1:
                pf.forecast()
        results.append(pf.values("h"))
    assert np.array_equal(results[0], results[1])
    assert not np.array_equal(results[0], results[2])


@pytest.mark.slow
@settings(derandomize=True, deadline=None, max_examples=15, database=None)
@given(st.lists(st.floats(-2, 2) | st.just(np.nan), min_size=2, max_size=6), st.integers(0, 5))
def test_a_pickle_at_any_step_resumes_exactly(pickled, stream, cut):
    whole, broken = pickle.loads(pickled), pickle.loads(pickled)
    for now, y in enumerate(stream):
        broken = pickle.loads(pickle.dumps(broken)) if now == cut else broken
        assert broken.step(y=y) == whole.step(y=y)


def test_a_checkpoint_resumes_exactly_and_refuses_another_model(tmp_path):
    pf, path = db.ParticleFilter(learning(), history=2, resampling="stratified"), tmp_path / "filter.ckpt"
    pf.run()
    pf.save(path)
    resumed = db.load(path, model=learning())
    assert [resumed.step(y=y) for y in (2.0, 3.0)] == [pf.step(y=y) for y in (2.0, 3.0)]
    assert resumed.mean("h", lag=2) == pf.mean("h", lag=2)
    others = level(), level(scale=lambda: pm.LogNormal("scale", -1, 0.6))
    for other in (
        *others,
        level(lambda h, **kw: pm.Normal("y", h, 1.1, **kw), lambda: pm.LogNormal("scale", -1, 0.5)),
    ):
        with pytest.raises(db.CheckpointError, match="another model"):
            db.load(path, model=other)
    with pytest.raises(db.CheckpointError, match="model="):
        db.load(path)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::driftbayes.CollapseWarning")
def test_other_processes_give_the_same_results(tmp_path):
    batches = db.simulate.rotating(steps=50, rows_per_class=10, random_seed=0).batches()[:4]
    pf = db.ParticleFilter(db.models.drifting_gaussians(batches), particles=300, random_seed=0)
    xr.testing.assert_identical(
        pf.run(replicates=2, smooth=True, workers=2), pf.run(replicates=2, smooth=True)
    )
    (tmp_path / "pf.pickle").write_bytes(pickle.dumps(pf))
    code = "import pickle; print(pickle.load(open('pf.pickle', 'rb')).step(dt=1, x=[[3, 1]], label=[-1]))"
    printed = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True)
    assert printed.strip() == str(pf.step(dt=1, x=[[3, 1]], label=[-1]))


def test_the_one_step_likelihood_is_scipys():
    pf = db.ParticleFilter(level(lambda h, **kw: pm.StudentT("y", 4, mu=h, sigma=2, **kw)), ess_threshold=0)
    pf.step(y=np.nan)
    increment = pf.step(y=1.5).log_evidence_increment
    assert increment == pytest.approx(np.log(stats.t(4, pf.values("h"), 2).pdf(1.5).mean()))

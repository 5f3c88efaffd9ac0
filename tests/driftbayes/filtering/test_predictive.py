"""One-step predictions, comparison by them, dates, and results on disk and in PyMC."""

import datetime

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pymc as pm
import pytest
import xarray as xr
from scipy import stats

import driftbayes as db
from driftbayes.inference.smc import runs

T = 400
RNG = np.random.default_rng(0)
LEVEL = (0.2 * RNG.normal(size=T)).cumsum()
Y, COUNTS = LEVEL + RNG.normal(size=T), RNG.poisson(np.exp(LEVEL - LEVEL.mean()))


def level(noise=1.0, y=Y, times=None):
    with pm.Model(coords={"time": range(len(y)) if times is None else times}) as model:
        h = pm.GaussianRandomWalk("h", sigma=0.2, init_dist=pm.Normal.dist(0, 2), dims="time")
        pm.Normal("y", h, noise, observed=y, dims="time") if noise else pm.Poisson(
            "y", np.exp(h), observed=y, dims="time"
        )
    return model


def run(model, **options):
    return db.ParticleFilter(model, random_seed=0).run(**options)


def test_pit_is_uniform_under_the_true_model_alone_and_that_ranks_first():
    results = {"half": run(level(0.5)), "true": run(level()), "double": run(level(2.0))}
    p_values = {
        name: stats.kstest(db.plots.pit(result), "uniform").pvalue for name, result in results.items()
    }
    assert max(p_values["half"], p_values["double"]) < 1e-3 < p_values["true"]
    table = db.compare_filters(results)
    assert table.index[0] == "true"
    assert (table["difference"][1:] < -3 * table["difference_se"][1:]).all()
    increments = results["true"]["filter_stats"]["log_evidence_increment"][0].to_numpy()
    assert table.loc["true", ["log_score", "se"]].tolist() == pytest.approx(
        [increments.sum(), increments.std(ddof=1) * T**0.5]
    )
    assert "fell inside" in db.plots.plot_pit(results["true"]).axes[0].get_title()
    assert len(db.plots.plot_residuals(results["true"]).axes[1].patches) == 21
    plt.close("all")


def test_pit_is_uniform_for_counts():
    assert stats.kstest(db.plots.pit(run(level(None, COUNTS))), "uniform").pvalue > 1e-3


def test_predictions_have_the_kalman_filters_moments_and_bounded_memory(monkeypatch):
    draws = run(level(y=Y[:30]), draws=1000)["one_step_predictive"]["y"][0].to_numpy()
    mean, variance = 0.0, 4.0
    for value, own in zip(Y, draws.T, strict=False):
        assert stats.kstest(own, stats.norm(mean, np.sqrt(variance + 1)).cdf).pvalue > 1e-3 / 30
        mean, variance = mean + variance / (variance + 1) * (value - mean), variance / (variance + 1) + 0.04
    monkeypatch.setattr(runs, "PREDICTIVE_VALUES", 600)
    assert run(level(y=Y[:30]))["one_step_predictive"]["y"].shape == (1, 20, 30)
    assert "one_step_predictive" not in run(level(y=Y[:30]), predictive=False)


def test_rows_are_predicted_in_the_models_order():
    step, offset = np.array([2, 0, 2, 1]), np.array([100.0, 200.0, 300.0, 400.0])
    with pm.Model(coords={"time": range(3), "row": list("abcd")}) as model:
        h = pm.GaussianRandomWalk("h", sigma=0.2, init_dist=pm.Normal.dist(), dims="time")
        pm.Normal(
            "y",
            h[pm.Data("step", step, dims="row")] + pm.Data("x", offset, dims="row"),
            observed=offset,
            dims="row",
        )
    means = run(model)["one_step_predictive"]["y"].mean(("chain", "draw"))
    assert means.round(-2).to_series().to_dict() == dict(zip("abcd", offset, strict=True))


@pytest.mark.parametrize(
    "other", [Y[:50] + 1e-9, Y[:49], Y[:50][::-1]], ids=["shifted", "shorter", "reversed"]
)
def test_results_of_different_data_are_refused(other):
    with pytest.raises(ValueError, match="different data"):
        db.compare_filters({"a": run(level(y=Y[:50])), "b": run(level(y=other))})


@pytest.mark.parametrize(
    ("times", "following"),
    [
        (pd.date_range("2024-02-25", periods=4), "2024-02-29"),
        (pd.date_range("2024-01-31", periods=4, freq="ME"), "2024-05-31"),
        (pd.to_datetime(["2024-01-15", "2024-02-15", "2024-03-15"]), "2024-04-15"),
        (pd.period_range("2024Q1", periods=4, freq="Q"), "2025-01-01"),
        ([datetime.date(2024, 1, day) for day in (1, 8, 15)], "2024-01-22"),
        (pd.bdate_range("2024-07-01", "2024-07-12").delete(3), "2024-07-15"),
        (pd.date_range("2024-03-28", periods=4, tz="Europe/Paris"), "2024-03-31 22:00"),
        (pd.to_datetime(["2024-01-01", "2024-01-06", "2024-03-02"]), None),
    ],
    ids=["days", "month ends", "mid-months", "quarters", "dates", "a holiday", "summer time", "irregular"],
)
def test_forecasts_continue_the_dates(times, following):
    pf = db.ParticleFilter(level(y=Y[: len(times)], times=times), random_seed=0)
    pf.run()
    ahead = pf.forecast(2)["predictions"]
    assert (ahead["date"][0].values if "date" in ahead.coords else None) == (
        following and np.datetime64(following)
    )
    pf.step(y=0.0)
    assert following is None or pf.forecast()["predictions"]["date"][0] == ahead["date"][1]


@pytest.mark.filterwarnings("ignore:Consolidated metadata")
@pytest.mark.parametrize("store", ["netcdf", "zarr"])
def test_results_round_trip_with_zoned_times_and_mixed_labels(store, tmp_path):
    times = pd.date_range("2025-03-29", periods=3, tz="Europe/London")
    with pm.Model(coords={"time": times, "site": [1, "north", (2, 3)]}) as model:
        wet = pm.Bernoulli("wet", 0.4, dims=("time", "site"))
        pm.Normal(
            "y", wet + pm.Data("x", np.ones(3), dims="site"), observed=np.ones((3, 3)), dims=("time", "site")
        )
    pf = db.ParticleFilter(model, history=1, random_seed=0)
    trees = [
        pf.run(),
        pf.forecast(),
        pf.sample_paths(),
        pf.to_datatree(),
        db.sample_reference(model, random_seed=0),
    ]
    assert trees[0]["filtered"]["time"].attrs == {"timezone": "Europe/London"}
    assert trees[0]["filtered"]["site"].values.tolist() == ["1", "north", "(2, 3)"]
    for number, tree in enumerate(trees):
        getattr(tree, f"to_{store}")(path := tmp_path / f"{number}.{store}")
        assert xr.load_datatree(path, engine="h5netcdf" if store == "netcdf" else store).equals(tree)


@pytest.mark.parametrize("function", [pm.sample_posterior_predictive, pm.compute_log_likelihood])
def test_pymc_is_given_whole_paths_or_told_to_ask_for_them(function):
    model, options = level(y=Y[:5]), {"progressbar": False, "compile_kwargs": {"mode": "FAST_COMPILE"}}
    with pytest.raises(ValueError, match="smooth=True"):
        function(run(model, draws=10), model=model, **options)
    result = function(run(model, draws=10, smooth=True), model=model, **options)
    assert result["log_likelihood" if "log_likelihood" in result else "posterior_predictive"]["y"].shape == (
        1,
        10,
        5,
    )


def test_no_selection_or_file_lets_pymc_take_the_last_step_for_the_path(tmp_path):
    model, options = level(y=Y[:5]), {"progressbar": False, "compile_kwargs": {"mode": "FAST_COMPILE"}}
    result = run(model, draws=10)
    for part in result.sel(draw=slice(None, None, 2)), result.isel(chain=[0]), result.copy():
        with pytest.raises(ValueError, match="smooth=True"):
            pm.sample_posterior_predictive(part, model=model, **options)
    result.to_netcdf(tmp_path / "result.nc")
    reloaded = xr.load_datatree(tmp_path / "result.nc", engine="h5netcdf")
    with pytest.raises(AttributeError, match="'data'"):
        pm.sample_posterior_predictive(reloaded, model=model, **options)
    with pytest.raises(ValueError, match=r"broadcast|shape"):
        pm.compute_log_likelihood(reloaded, model=model, **options)


def test_pymc_recognises_the_dates_of_a_result(recwarn):
    with pm.Model(coords={"time": pd.date_range("2024-01-01", periods=5)}) as model:
        h = pm.GaussianRandomWalk("h", init_dist=pm.Normal.dist(), dims="time")
        pm.Normal("y", h, observed=Y[:5], dims="time")
        result = run(model, draws=10, smooth=True)
        pm.sample_posterior_predictive(result, progressbar=False, compile_kwargs={"mode": "FAST_COMPILE"})
    assert not [warning for warning in recwarn if "coords changed" in str(warning.message)]


@pytest.mark.parametrize("show", [None, True])
def test_a_progress_bar_appears_when_asked_for_and_not_in_a_log(show, capsys):
    run(level(y=Y[:5]), progressbar=show)
    assert ("100%" in capsys.readouterr().err) == bool(show)

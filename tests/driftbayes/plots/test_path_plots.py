"""What the plots of paths and forecasts draw, and where."""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pymc as pm
import pytest

import driftbayes as db

T = 12
DAYS = pd.date_range("2025-01-01", periods=T + 3)
Y = np.random.default_rng(0).normal(size=(T, 10)).cumsum(axis=0)


@pytest.fixture(scope="module")
def fitted():
    with pm.Model(coords={"time": DAYS[:T], "site": ["$a$", *"bcdefghij"]}) as model:
        walks = pm.GaussianRandomWalk("x", init_dist=pm.Normal.dist(shape=10), dims=("site", "time"))
        pm.Normal("y", walks.T, 0.2, observed=Y, dims=("time", "site"))
        pm.Normal("total", 100 + walks[0][pm.Data("step", [1, 1, 5])], observed=[99.0, 101.0, 100.0])
    pf = db.ParticleFilter(model, particles=50, random_seed=0)
    yield pf.run(draws=50, smooth=True), pf.forecast(3, draws=50, total=[np.nan, np.nan])
    plt.close("all")


def lines(ax):
    return {line.get_label(): line for line in ax.lines}


def test_paths_are_drawn_with_the_data_that_follow_them(fitted):
    result, _ = fitted
    path, apart = db.plots.plot_states(result, coords={"site": "c"}).axes
    assert [ax.get_title("left") for ax in (path, apart)] == ["x[c], with y[c]", "total"]
    for label, group in ("filtered", "filtered"), ("smoothed", "posterior"):
        exact = result[group]["x"].sel(site="c").median(("chain", "draw"))
        np.testing.assert_allclose(lines(path)[label].get_ydata(), exact)
    np.testing.assert_array_equal(lines(path)["observed"].get_ydata(), Y[:, 2])
    assert list(lines(apart)["observed"].get_xdata()) == list(DAYS[[1, 1, 5]])


def test_a_fan_follows_the_latest_data(fitted):
    result, forecast = fitted
    ax, _ = db.plots.plot_forecast(forecast, result, coords={"site": ["b"]}, history=4).axes
    assert [*lines(ax)["observed"].get_xdata(), *lines(ax)["forecast"].get_xdata()] == list(DAYS[T - 4 :])
    heights = ax.collections[1].get_paths()[0].vertices[:, 1]
    exact = forecast["predictions"]["y"].sel(site="b").quantile([0.055, 0.945], ("chain", "draw"))
    np.testing.assert_allclose(np.unique(heights), np.sort(exact.values.ravel()))


def test_many_series_are_cut_short_and_names_are_text(fitted):
    figure = db.plots.plot_forecast(fitted[1])
    assert figure.get_suptitle().startswith("8 of 21 series")
    assert figure.axes[0].get_title("left") == r"x[\$a\$]"


def test_bad_arguments_are_named(fitted):
    result, forecast = fitted
    for call, message in [
        (lambda: db.plots.plot_states(result, "z"), "var_names must be among"),
        (lambda: db.plots.plot_states(result, coords={"site": "z"}), "must be among"),
        (lambda: db.plots.plot_states(forecast), "no paths"),
        (lambda: db.plots.plot_forecast(result), "no predictions"),
        (lambda: db.plots.plot_forecast(forecast, Y), "Expected a DataTree"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()

"""Rolling-origin scores against closed forms."""

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import integrate, stats

import driftbayes as db
from driftbayes.filtering import scores

T, DRAWS = 16, 4000
Y = np.random.default_rng(0).normal(size=T).cumsum()
DAYS = pd.date_range("2025-01-01", periods=T)
WALK = 4 + np.minimum.outer(np.arange(T), np.arange(T))


def walk():
    return pm.GaussianRandomWalk("x", sigma=1, init_dist=pm.Normal.dist(0, 2), dims="time")


def crps(distribution, value):
    below = integrate.quad(lambda x: distribution.cdf(x) ** 2, value - 50, value)[0]
    return below + integrate.quad(lambda x: distribution.sf(x) ** 2, value, value + 50)[0]


def predictive(covariance, y, origin, step):
    seen = np.flatnonzero(np.isfinite(y[: origin + 1]))
    gain = np.linalg.solve(covariance[np.ix_(seen, seen)], covariance[seen, step])
    return stats.norm(gain @ y[seen], np.sqrt(covariance[step, step] - gain @ covariance[seen, step]))


def test_scores_are_the_kalman_filters_however_precise_the_data():
    y = np.where(np.arange(T) == 12, np.nan, Y)
    with pm.Model(coords={"time": DAYS}) as model, pytest.warns(pm.exceptions.ImputationWarning):
        pm.Normal("y", walk(), 0.001, observed=y, dims="time")
    table = db.backtest(model, horizon=3, start=11, stride=2, draws=DRAWS, particles=DRAWS, random_seed=0)
    wanted = [(10, 1), (10, 3), (12, 1), (12, 2), (12, 3), (14, 1)]
    assert table.index.tolist() == [(DAYS[origin], ahead) for origin, ahead in wanted]
    for (origin, ahead), row in zip(wanted, table.itertuples(), strict=True):
        exact, value = predictive(WALK + 1e-6 * np.eye(T), y, origin, origin + ahead), y[origin + ahead]
        assert row.log_score == pytest.approx(exact.logpdf(value), abs=1e-6)
        assert row.crps == pytest.approx(crps(exact, value), abs=4 * exact.std() / DRAWS**0.5)
        assert row.coverage == (abs(exact.cdf(value) - 0.5) < 0.445)
        latest = pd.Series(y[: origin + 1]).ffill()
        naive = stats.norm(latest.iloc[-1], np.sqrt(((y[: origin + 1] - latest.shift(ahead)) ** 2).mean()))
        assert row.naive_log_score == pytest.approx(naive.logpdf(value))
        assert row.naive_crps == pytest.approx(crps(naive, value))
        assert row.naive_coverage == (abs(naive.cdf(value) - 0.5) < 0.445)


def test_parameters_know_only_the_past_and_one_step_scores_are_their_predictive():
    with pm.Model(coords={"time": range(T)}) as model:
        pm.Normal("y", 0, pm.math.sqrt(pm.InverseGamma("variance", 3, 3)), observed=Y, dims="time")
    table = db.backtest(model, horizon=2, start=8, particles=DRAWS, random_seed=0)
    for (origin, ahead), found in table["log_score"].items():
        shape, scale = 3 + (origin + 1) / 2, 3 + (Y[: origin + 1] ** 2).sum() / 2
        exact = stats.t(2 * shape, scale=np.sqrt(scale / shape)).logpdf(Y[origin + ahead])
        assert found == pytest.approx(exact, abs=4 / (DRAWS / 2) ** 0.5)


@pytest.mark.parametrize("is_data", [True, False])
def test_an_autoregression_is_scored_on_its_own_draws(is_data):
    with pm.Model(coords={"time": range(0 if is_data else 1, T)}) as model:
        series, dims = (pm.Data("series", Y, dims="time"), None) if is_data else (Y, "time")
        pm.Normal("y", pm.Normal("rho", 0.9, 1e-6) * series[:-1], 1, observed=series[1:], dims=dims)
    for (origin, ahead), row in db.backtest(model, 3, 12, draws=DRAWS, random_seed=0).iterrows():
        exact = stats.norm(0.9**ahead * Y[origin], np.sqrt((0.81 ** np.arange(ahead)).sum()))
        value = Y[origin + ahead]
        mean_square = stats.norm(exact.mean(), np.sqrt(exact.var() - 0.5)).pdf(value) / (2 * np.sqrt(np.pi))
        error = np.sqrt(abs(mean_square / exact.pdf(value) ** 2 - 1) / DRAWS)
        assert abs(row["log_score"] - exact.logpdf(value)) < 4 * error + 1e-4 < 0.3
        assert row["crps"] == pytest.approx(crps(exact, Y[origin + ahead]), abs=4 * exact.std() / DRAWS**0.5)


@pytest.mark.parametrize("lagged", ["array", "data", "differences"])
def test_a_covariate_that_gives_the_future_away_is_refused(lagged):
    with pm.Model(coords={"time": range(T)}) as model:
        series = Y if lagged == "array" else pm.Data("series", Y, dims="time")
        observed = series[1:] - series[:-1] if lagged == "differences" else 2 * Y[1:]
        pm.Normal("y", walk()[1:] + 0.3 * series[:-1], 1, observed=observed)
    with pytest.raises(ValueError, match="would see the future"):
        db.backtest(model, horizon=2)
    assert len(db.backtest(model, start=T - 2, draws=10)) == 2


def test_each_variable_and_its_rows_are_scored():
    step = np.array([0, 3, 1, 3, 2, 2, 2])
    with pm.Model(coords={"time": range(4)}) as model:
        x = walk()
        pm.Normal(
            "rows",
            x[pm.Data("step", step)] + pm.Data("offset", 100.0 * np.arange(7)),
            observed=100.0 * np.arange(7),
        )
        pm.Normal("other", 0, 1, observed=Y[:4], dims="time")
    table = db.backtest(model, horizon=2, start=2, random_seed=0)
    rows = table.xs("rows", level="variable")
    assert rows["observations"].tolist() == [3, 2, 2]
    assert rows["coverage"].tolist() == [1, 1, 1]
    assert table.xs("other", level="variable")["log_score"].tolist() == pytest.approx(
        stats.norm.logpdf(Y[[2, 3, 3]])
    )


@pytest.mark.parametrize("option", [{"horizon": 0}, {"start": T}, {"start": 0.5}, {"interval": 89}], ids=str)
def test_bad_arguments_are_named(option):
    with pm.Model(coords={"time": range(T)}) as model:
        pm.Normal("y", walk(), observed=Y, dims="time")
    with pytest.raises(ValueError, match=next(iter(option))):
        db.backtest(model, **option)


@settings(derandomize=True, deadline=None, database=None, max_examples=30)
@given(st.lists(st.floats(-5, 5), min_size=2, max_size=8), st.floats(-5, 5))
def test_the_crps_of_draws_is_its_definition(draws, value):
    x = np.array(draws)
    exact = np.abs(x - value).mean() - np.abs(x - x[:, None]).sum() / (2 * len(x) * (len(x) - 1))
    assert scores.of_draws(x[None], np.array([value]), 0.0, 0.5).crps == pytest.approx(exact, abs=1e-9)


@pytest.mark.parametrize("sd", [0.0, 0.3, 4.0])
def test_the_naive_forecast_of_a_count_is_a_mass(sd):
    found = [scores.of_normal(np.array([k]), np.array([sd]), True, 0.89) for k in np.arange(-40.0, 41)]
    assert sum(np.exp(one.log_score) for one in found) == pytest.approx(1)
    assert np.isfinite([one.crps for one in found]).all()

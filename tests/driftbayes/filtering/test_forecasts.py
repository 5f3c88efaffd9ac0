"""Forecasts against closed forms: with given values, with feedback, by name, and their dates."""

from functools import cache

import numpy as np
import pandas as pd
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

import driftbayes as db
from driftbayes.filtering.calendars import following

T, DRAWS, NAN = 8, 4000, np.nan
Y = np.random.default_rng(0).normal(size=T).cumsum()
quick = settings(derandomize=True, deadline=None, database=None, max_examples=12)
some_values = st.lists(st.floats(-2, 2) | st.just(NAN), min_size=3, max_size=3)


def walk():
    return pm.GaussianRandomWalk("x", sigma=0.5, init_dist=pm.Normal.dist(0, 2), dims="time")


def walk_covariance(steps):
    return 4 + 0.25 * np.minimum.outer(np.arange(steps), np.arange(steps))


def filtered(model, **options):
    pf = db.ParticleFilter(model, **{"particles": DRAWS, "random_seed": 0} | options)
    pf.run(draws=2, predictive=False)
    return pf


def ahead(pf, steps, **data):
    return pf.forecast(steps, draws=DRAWS, **data)["predictions"].to_dataset().isel(chain=0)


def conditional(covariance, values, mean=0.0):
    """The moments of a normal vector, given its entries that are not NaN."""
    seen, centred = ~np.isnan(values), values - mean
    gain = np.linalg.solve(covariance[np.ix_(seen, seen)], covariance[seen]).T
    return mean + gain @ centred[seen], covariance - gain @ covariance[seen]


def assert_moments(draws, mean, covariance, effective=DRAWS / 2):
    """The last entries' means and covariances, within 4.5 Monte Carlo errors."""
    draws = np.reshape(np.asarray(draws), (DRAWS, -1))
    count = draws.shape[1]
    mean, covariance = mean[-count:], covariance[-count:, -count:]
    sd = np.sqrt(np.abs(np.diag(covariance)))
    assert np.all(np.abs(draws.mean(axis=0) - mean) <= 4.5 * sd / effective**0.5 + 1e-6)
    assert np.all(
        np.abs(np.cov(draws.T) - covariance) <= 4.5 * np.outer(sd, sd) * (2 / effective) ** 0.5 + 1e-6
    )


# Given values


@cache
def level(noise=1.0, **options):
    with pm.Model(coords={"time": range(T)}) as model:
        pm.Normal("y", walk(), noise, observed=Y, dims="time")
    return filtered(model, **options)


def assert_scenario(pf, noise, values, effective=DRAWS / 2):
    path, found = walk_covariance(T + 3), ahead(pf, 3, y=values)
    joint = np.block([[path + noise**2 * np.eye(T + 3), path], [path, path]])
    mean, covariance = conditional(joint, np.r_[Y, values, np.full(T + 3, NAN)])
    assert_moments(found["x"], mean, covariance, effective)
    assert_moments(found["y"], mean[: T + 3], covariance[: T + 3, : T + 3], effective)


@quick
@given(some_values)
def test_any_given_values_are_conditioned_on_however_precise(values):
    assert_scenario(level(0.01), 0.01, 5 * np.array(values))


def test_a_cloud_of_particles_conditions_too():
    assert_scenario(level(proposal="bootstrap"), 1.0, [NAN, Y[-1] + 2, NAN], DRAWS / 8)


def test_a_scenario_informs_the_parameters_and_leaves_the_filter_as_it_was():
    with pm.Model(coords={"time": range(T)}) as model:
        pm.Normal("y", 0, pt.sqrt(pm.InverseGamma("variance", 3, 3)), observed=Y, dims="time")
    pf = filtered(model)
    twin, values = filtered(model), [6.0, -6.0, NAN]
    shape, scale = 3 + (T + 2) / 2, 3 + (Y @ Y + 72) / 2
    exact = stats.t(2 * shape, scale=np.sqrt(scale / shape))
    assert stats.kstest(ahead(pf, 3, y=values)["y"][:, -1], exact.cdf).pvalue > 1e-3
    assert pf.step(y=1.0) == twin.step(y=1.0)


NOISE = np.array([[1.0, 0.8], [0.8, 1.0]])


def pair(distribution, **parameters):
    with pm.Model(coords={"time": range(T), "site": ["a", "b"]}) as model:
        mean, values = walk()[:, None] * np.ones(2), np.c_[Y, Y + 1]
        distribution("y", mu=mean, **parameters, observed=values, dims=("time", "site"))
    return filtered(model)


def test_a_ragged_edge_is_filled_in_with_correlated_noise():
    edge = np.array([[3.0, NAN], [NAN, 1.0], [NAN, NAN]])
    joint = np.kron(walk_covariance(T + 3), np.ones((2, 2))) + np.kron(np.eye(T + 3), NOISE)
    found = ahead(pair(pm.MvNormal, cov=NOISE), 3, y=pd.DataFrame({"b": edge[:, 1], "a": edge[:, 0]}))
    assert_moments(found["y"], *conditional(joint, np.r_[np.c_[Y, Y + 1], edge].ravel()))


def test_a_ragged_row_that_cannot_be_filled_in_is_refused():
    with pytest.raises(ValueError, match="'y' is partly given at step 8"):
        pair(pm.MvStudentT, nu=4, scale=NOISE).forecast(y=[1.0, NAN])


def test_a_hold_out_has_a_row_for_each_step():
    with pm.Model(coords={"time": range(T)}) as model:
        pm.Normal("y", walk()[:5], 1, observed=Y[:5])
    found = ahead(filtered(model), 2)["y"]
    assert found["y_step"].values.tolist() == [T, T + 1]
    assert_moments(found, *conditional(walk_covariance(T + 2) + np.eye(T + 2), np.r_[Y[:5], [NAN] * 5]))


# Models that read their own observations. Each is y = loadings @ shocks, with standard normal shocks.


def autoregression():
    with pm.Model(coords={"time": range(T)}) as model:
        series = pm.Data("series", Y, dims="time")
        pm.Normal("y", walk()[2:] + 0.6 * series[1:-1] - 0.3 * series[:-2], 1, observed=series[2:])
    lags = np.eye(T + 3) - 0.6 * np.eye(T + 3, k=-1) + 0.3 * np.eye(T + 3, k=-2)
    lags[:2], shocks = np.eye(T + 3)[:2], walk_covariance(T + 3) + np.eye(T + 3)
    shocks[:2], shocks[:, :2] = np.eye(T + 3)[:2], np.eye(T + 3)[:, :2]  # the first two are only read
    return model, np.linalg.solve(lags, np.linalg.solve(lags, shocks).T)


def smoothing(report=False):
    with pm.Model(coords={"time": range(T)}) as model:
        sales = pm.Data("sales", Y, dims="time")
        levels = pytensor.scan(
            lambda value, last: last + 0.6 * (value - last),
            sequences=[sales],
            outputs_info=[pm.Normal("start")],
            return_updates=False,
        )
        if report:
            pm.Deterministic("level", levels, dims="time")
        pm.Normal("y", pt.concatenate([model["start"][None], levels[:-1]]), 1, observed=sales, dims="time")
    loadings = np.c_[np.ones(T + 3), np.eye(T + 3) + 0.6 * np.tri(T + 3, k=-1)]
    return model, loadings @ loadings.T


@cache
def reading_back(kind):
    model, covariance = autoregression() if kind == "autoregression" else smoothing(kind == "reported")
    return filtered(model), covariance


every_kind = pytest.mark.parametrize("kind", ["autoregression", "smoothing", "reported"])


@every_kind
@quick
@given(values=some_values)
def test_draws_are_fed_back_between_any_given_values(kind, values):
    pf, covariance = reading_back(kind)
    values = Y[-1] + np.array(values)
    found = ahead(pf, 3, y=values)
    assert_moments(found["y"], *conditional(covariance, np.r_[Y, values]), DRAWS / 4)
    if "level" in found:
        levels, y = found["level"].to_numpy(), found["y"].to_numpy()
        np.testing.assert_allclose(levels[:, 1:], 0.4 * levels[:, :-1] + 0.6 * y[:, 1:], atol=1e-9)


@pytest.mark.parametrize("kind", ["autoregression", "smoothing", "reported", "cloud"])
def test_a_gap_is_integrated_out_and_the_filter_goes_on(kind, tmp_path):
    is_lagged = kind in ("autoregression", "cloud")
    model, covariance = autoregression() if is_lagged else smoothing(kind == "reported")
    pf = filtered(model, proposal="bootstrap" if kind == "cloud" else "auto")
    before, effective = pf.log_evidence, DRAWS / (8 if kind == "cloud" else 2)
    pf.step()
    assert_moments(
        ahead(pf, 2, y=[NAN, 1.0])["y"], *conditional(covariance, np.r_[Y, NAN, NAN, 1]), effective
    )
    pf.save(tmp_path / "filter")
    twin, values = (
        db.load(tmp_path / "filter", model=model),
        {"y": 1.0} | ({"series": 1.0} if is_lagged else {}),
    )
    assert pf.step(**values) == twin.step(**values)
    mean, covariance = conditional(covariance, np.r_[Y, NAN, NAN, NAN])
    exact = stats.norm(mean[-2], covariance[-2, -2] ** 0.5).logpdf(1)
    assert pf.log_evidence - before == pytest.approx(
        exact, abs=4 / effective**0.5 if kind == "cloud" else 1e-8
    )


def first_order(values):
    with pm.Model(coords={"time": range(len(values))}) as model:
        series = pm.Data("series", values, dims="time")
        pm.Normal("y", pm.Normal("rho") * series[:-1], 1, observed=series[1:])
    return model


def test_a_gap_is_integrated_out_with_the_parameters_until_an_update_fills_it():
    pf, rho = filtered(first_order(Y)), np.linspace(-3, 3, 2001)
    pf.step(y=NAN, series=NAN)
    pf.step(y=4.0, series=4.0)
    density = stats.norm.pdf(rho) * stats.norm.pdf(Y[1:], np.outer(rho, Y[:-1])).prod(axis=1)
    density *= stats.norm.pdf(4, rho**2 * Y[-1], np.hypot(1, rho))
    mean = np.average(rho, weights=density)
    sd = np.sqrt(np.average((rho - mean) ** 2, weights=density))
    assert [pf.mean("rho"), pf.sd("rho")] == pytest.approx([mean, sd], abs=4 * sd / (DRAWS / 4) ** 0.5)
    y = np.r_[Y, 2.0, 4.0]
    result = pf.update(first_order(y))
    precision = 1 + y[:-1] @ y[:-1]
    found = result["posterior"]["rho"].mean()
    assert found == pytest.approx(y[1:] @ y[:-1] / precision, abs=4 / (precision * DRAWS / 4) ** 0.5)


def test_a_series_and_its_slice_are_one():
    pf, _ = reading_back("autoregression")
    xr.testing.assert_equal(ahead(pf, 2, series=[1.0, NAN]), ahead(pf, 2, y=[1.0, NAN]))
    with pytest.raises(ValueError, match="values for step 8 differ"):
        pf.forecast(series=1.0, y=2.0)
    with pytest.raises(ValueError, match="Step 0 needs a value for 'series'"):
        db.ParticleFilter(autoregression()[0]).forecast(3)


def test_values_that_few_paths_agree_with_are_warned_of():
    with pytest.warns(db.CollapseWarning, match="agree with the values"):
        reading_back("smoothing")[0].forecast(2, y=[NAN, 40.0])


LONG = np.random.default_rng(1).normal(size=(30, 2))
LAGS = {1: np.array([[0.5, 0.3], [-0.2, 0.4]]), 4: np.array([[0.4, 0.0], [0.3, -0.3]])}


@pytest.mark.parametrize("holder", ["arrays", "lagged data", "whole data"])
def test_covariates_that_are_copies_of_the_observations_are_fed_back(holder):
    with pm.Model(coords={"time": range(30 if holder == "whole data" else 26)}) as model:
        series = pm.Data("past", LONG, dims=("time", None)) if holder == "whole data" else LONG
        lagged = {lag: series[4 - lag : -lag] for lag in LAGS}
        if holder == "lagged data":
            lagged = {lag: pm.Data(f"lag_{lag}", values) for lag, values in lagged.items()}
        mean = pm.Normal("one", 1, 1e-6) * sum(pt.dot(lagged[lag], matrix.T) for lag, matrix in LAGS.items())
        if holder == "whole data":
            mean += pm.Normal("jitter", 0, 1e-6, dims="time")[4:, None]
        pm.MvNormal("y", mean, NOISE, observed=LONG[4:])
    pf, values = filtered(model), np.full((6, 2), NAN)
    values[0], values[2, 1] = [1.0, -1.0], 2.0
    lags = np.eye(72) - sum(np.kron(np.eye(36, k=-lag), matrix) for lag, matrix in LAGS.items())
    joint = np.linalg.solve(lags, np.linalg.solve(lags, np.kron(np.eye(36), NOISE)).T)
    assert_moments(ahead(pf, 6, y=values)["y"], *conditional(joint, np.r_[LONG, values].ravel()), DRAWS / 4)
    if holder == "lagged data":
        assert_moments(ahead(pf, 2, lag_1=[0, 0], lag_4=[0, 0])["y"], np.zeros(4), np.kron(np.eye(2), NOISE))
        for _ in range(3):
            pf.step(y=[0, 0], lag_1=[0, 0], lag_4=[0, 0])
        with pytest.raises(ValueError, match="needs a value for 'lag_4'"):
            pf.forecast(3)


def test_counts_are_fed_back():
    with pm.Model(coords={"time": range(4)}) as model:
        counts = pm.Data("counts", np.array([3, 1, 4, 10]), dims="time")
        pm.Poisson("y", pm.Gamma("base", 1e6, 1e6) + 0.5 * counts[:-1], observed=counts[1:])
    found = ahead(filtered(model), 2)["y"]
    assert found.dtype.kind == "i"
    assert_moments(found, np.array([6, 4]), np.array([[6, 3], [3, 4 + 0.25 * 6]]))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Provided data contains missing values")
def test_a_pymc_extras_model_skips_missing_values_and_forecasts():
    parts = pytest.importorskip("pymc_extras.statespace").structural
    trend = parts.LevelTrend(order=1, innovations_order=1)
    built, y = (trend + parts.MeasurementError(name="me")).build(verbose=False), np.r_[Y[:3], NAN, Y[4:]]
    with pm.Model(coords=built.coords) as model:
        pm.Deterministic("P0", 4 * pt.eye(1), dims=built.param_dims["P0"])
        pm.Normal("initial_level_trend", 0, 1e-5, dims=built.param_dims["initial_level_trend"])
        pm.LogNormal("sigma_level_trend", np.log(0.5), 1e-5, dims=built.param_dims["sigma_level_trend"])
        pm.LogNormal("sigma_me", 0, 1e-5)
        built.build_statespace_graph(pd.DataFrame({"y": y}, pd.date_range("2025-03-01", periods=T)))
    pf, joint = db.ParticleFilter(model, random_seed=0), walk_covariance(T + 4) + np.eye(T + 4)
    result = pf.run(draws=DRAWS)
    assert np.isnan(result["observed_data"]["obs"][3, 0])
    assert_moments(result["one_step_predictive"]["obs"][0, :, 3], *conditional(joint[:4, :4], y[:4]))
    assert pf.step().log_evidence_increment == pytest.approx(0, abs=1e-9)
    for values in ([NAN, NAN, NAN], [1.0, NAN, 2.0]):
        found = ahead(pf, 3, obs=np.array(values)[:, None])["obs"]
        assert_moments(found, *conditional(joint, np.r_[y, NAN, values]))
    scores = db.backtest(model, horizon=2, start=2, random_seed=0)
    mean, covariance = conditional(joint[:5, :5], np.r_[y[:4], NAN])
    exact = stats.norm(mean[-1], covariance[-1, -1] ** 0.5).logpdf(y[4])
    assert scores["log_score"].iloc[1:3].tolist() == pytest.approx([exact, exact], abs=1e-3)


# Labels

DAYS = pd.date_range("2025-03-01", periods=T + 3)
STORES, FEATURES = [205, 101], ["price", "promotion"]
X = xr.DataArray(np.arange(12.0).reshape(3, 2, 2), {"time": DAYS[T:], "store": STORES, "feature": FEATURES})


@cache
def stores():
    with pm.Model(coords={"time": DAYS[:T], "store": STORES, "feature": FEATURES}) as model:
        effects = pm.Data("X", np.ones((T, 2, 2)), dims=("time", "store", "feature")) @ np.array([3.0, -1])
        mean = effects + walk()[:, None] + pm.Data("heat", Y, dims="time")[:, None]
        pm.Normal("y", mean, observed=np.zeros((T, 2)), dims=("time", "store"))
    return filtered(model, particles=10)


@quick
@given(
    st.permutations(X.dims), st.permutations(range(3)), st.permutations(range(2)), st.permutations(range(2))
)
def test_labelled_values_may_come_in_any_order(dims, days, sites, features):
    pf, y = stores(), X.isel(feature=0, drop=True)
    plain = pf.forecast(3, draws=2, X=X.values, y=y.values, heat=[1, 2, 3])
    order = {"time": days, "store": sites}
    shuffled = X.isel(order | {"feature": features}).transpose(*dims)
    heat = pd.Series(np.arange(T + 3) - T + 1, DAYS)[::-1]
    xr.testing.assert_equal(
        pf.forecast(3, draws=2, X=shuffled, y=y.isel(order).to_pandas(), heat=heat), plain
    )
    one, feeds = shuffled.sel(time=DAYS[T]), pf._known.stream.sampler.space.feeds
    for value in one, one.transpose("store", ...).to_pandas():
        assert np.array_equal(feeds.observe({"X": value, "heat": 0}, T)["X"], X[0])


def test_wrong_labels_are_named():
    with pytest.raises(ValueError, match=r"\[205, 7\], where the model has \[205, 101\]"):
        stores().forecast(3, X=X.assign_coords(store=[205, 7]), heat=0)
    with pytest.warns(UserWarning, match="calendar goes on from 2025-03-09"):
        late = stores().forecast(3, X=X, heat=pd.Series(0.0, DAYS[T:].shift(1)))
    assert "date" not in late["predictions"].coords


def test_parameters_are_matched_by_name():
    with pm.Model(coords={"time": range(T), "store": STORES}) as model:
        pm.Normal("y", pm.Normal("mean", dims="store"), observed=np.c_[Y, -Y], dims=("time", "store"))
    found = db.ParticleFilter(model).log_likelihood(mean=pd.Series({101: 1.0, 205: 2.0}))
    assert found == pytest.approx(stats.norm([2, 1]).logpdf(np.c_[Y, -Y]).sum())


# Dates


def on_days(weekdays, hours, periods):
    times = pd.date_range("2025-03-03", periods=24 * 7 * periods, freq="h", tz="Europe/Paris")
    return times[times.day_of_week.isin(weekdays) & times.hour.isin(hours)]


CALENDARS = {
    **{
        name: pd.date_range("2024-02-01", periods=60, freq=name, tz="Europe/Paris")
        for name in ("7min", "h", "D", "3D", "B", "W", "2W", "SMS", "MS", "ME", "BME", "QE", "YS")
    },
    "the 30th": pd.DatetimeIndex([pd.Timestamp("2024-03-30") + pd.DateOffset(months=k) for k in range(60)]),
    "shut on Sundays": on_days(range(6), [0], 10),
    "Mondays and Thursdays": on_days([0, 3], [12], 30),
    "opening hours": on_days(range(5), [9, 10, 14], 4),
}


@pytest.mark.parametrize("name", CALENDARS)
@quick
@given(length=st.integers(30, 50), lost=st.sets(st.integers(1, 28), max_size=1))
def test_dates_follow_their_calendar_with_or_without_a_holiday(name, length, lost):
    dates = CALENDARS[name]
    assert list(following(dates[:length].delete(list(lost)), 10)) == list(dates[length : length + 10])


@pytest.mark.parametrize("days", [[0, 5, 61], [3, 2, 1], [0, 1, 1, 2], [0, 1, 3, 4, 9, 11, 12, 20]], ids=str)
def test_dates_with_no_calendar_are_not_continued(days):
    assert following(DAYS[0] + pd.to_timedelta(days, unit="D"), 2) is None


@pytest.mark.parametrize("days", [[0, 1, 2, 3], [0, 1, 4, 13]], ids=["even", "uneven"])
def test_dates_follow_the_gaps_that_the_model_is_given(days):
    with pm.Model(coords={"time": DAYS[0] + pd.to_timedelta(days, unit="D")}) as model:
        moves = pm.Normal("moves", 0, pt.sqrt(pm.Data("weeks", np.diff(days) / 7)))
        pm.Normal("y", pt.concatenate([[0.0], moves]).cumsum(), observed=np.zeros(4), dims="time")
    pf = filtered(model, particles=10)
    dates = pf.forecast(2, draws=2, weeks=[1, 2])["predictions"]["date"].to_index()
    assert (dates - DAYS[0]).days.tolist() == [days[-1] + 7, days[-1] + 21]
    pf.step(weeks=3)
    assert "date" not in pf.forecast(2, draws=2, weeks=1)["predictions"].coords

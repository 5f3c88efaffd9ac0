"""Likelihoods that mix a path's present and past, against the closed form of a Gaussian walk."""

import numpy as np
import pandas as pd
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from scipy import linalg, special, stats

import driftbayes as db
from driftbayes.inference import state_space
from driftbayes.inference.state_space.time_axis import find_time

T = 12
SHARES = np.array([0.2, 0.5, 0.3])

pytestmark = pytest.mark.filterwarnings("ignore::pymc.exceptions.ImputationWarning")


def walk(dims="time"):
    return pm.GaussianRandomWalk("x", sigma=0.5, init_dist=pm.Normal.dist(), dims=dims)


def evidence(design, y):
    """Return the log density of ``y = design @ walk + unit noise``."""
    steps = np.arange(design.shape[1])
    covariance = design @ (1 + 0.25 * np.minimum.outer(steps, steps)) @ design.T
    return stats.multivariate_normal(cov=covariance + np.eye(len(y))).logpdf(y)


def filtered(model, **options):
    pf = db.ParticleFilter(model, **{"particles": 50, "random_seed": 0} | options)
    pf.run(draws=2, predictive=False)
    return pf


def band(shares, steps=T):
    return linalg.toeplitz(np.r_[shares, np.zeros(steps - len(shares))], np.zeros(steps))


def uneven_band():
    return band(SHARES) * np.random.default_rng(0).uniform(size=(T, T))


BLOCKS = np.kron(np.eye(4), np.ones(3))
MONTH = np.repeat(np.arange(4), [1, 4, 3, 4])
WINDOWS = np.arange(T)[:, None] - np.arange(3)
MIXTURES = {  # the operation, and its matrix
    "totals": (lambda x: x.reshape((-1, 3)).sum(axis=1), BLOCKS),
    "convolution": (lambda x: pt.signal.convolve1d(x, SHARES)[:T], band(SHARES)),
    "means": (lambda x: x.reshape((4, 3)).mean(axis=1), BLOCKS / 3),
    "ends of blocks": (lambda x: x.reshape((4, 3))[:, -1], np.eye(T)[2::3]),
    "valid convolution": (lambda x: pt.signal.convolve1d(SHARES, x, mode="valid"), band(SHARES)[2:]),
    "band": (lambda x: band(SHARES) @ x, band(SHARES)),
    "band on the right": (lambda x: x @ uneven_band().T, uneven_band()),
    "band that looks ahead": (lambda x: band(SHARES).T @ x, band(SHARES).T),
    "differences": (lambda x: pt.dot(np.diff(np.eye(T), axis=0), x), np.diff(np.eye(T), axis=0)),
    "matrix of blocks": (lambda x: BLOCKS @ x, BLOCKS),
    "blocks of a slice": (lambda x: x[3:].reshape((3, 3)).sum(axis=1), BLOCKS[1:]),
    "uneven totals": (lambda x: pt.zeros(4)[MONTH].inc(x), np.eye(4)[MONTH].T),
    "windows": (lambda x: x[WINDOWS[2:]] @ SHARES, band(SHARES)[2:]),
    "clipped windows": (lambda x: x[WINDOWS.clip(0)] @ SHARES, SHARES @ np.eye(T)[WINDOWS.clip(0)]),
    "repeat": (lambda x: pt.repeat(x, 2), np.repeat(np.eye(T), 2, axis=0)),
    "uneven repeat": (
        lambda x: pt.repeat(x, np.arange(T) % 3),
        np.repeat(np.eye(T), np.arange(T) % 3, axis=0),
    ),
    "tile": (lambda x: pt.tile(x, 2), np.tile(np.eye(T), (2, 1))),
}


def slow_after(count, cases):
    return [pytest.param(case, marks=[pytest.mark.slow] * (k >= count)) for k, case in enumerate(cases)]


@pytest.mark.parametrize("name", slow_after(2, MIXTURES))
def test_a_mixture_of_present_and_past_has_the_evidence_of_its_matrix(name):
    mix, design = MIXTURES[name]
    y = np.random.default_rng(1).normal(size=len(design))
    with pm.Model(coords={"time": range(T), "row": range(len(y))}) as model:
        pm.Normal(
            "y", mix(walk()), 1, observed=y, dims="time" if len(y) == T and "rep" not in name else "row"
        )
    assert filtered(model).log_evidence == pytest.approx(evidence(design, y))


@pytest.mark.parametrize("seed", slow_after(1, range(3)))
def test_any_band_goes_on_past_the_models_own_steps(seed):
    rng = np.random.default_rng(seed)
    width = rng.integers(2, 5)
    shares, y = np.r_[rng.normal(size=width - 1) * (rng.random(width - 1) < 0.7), 1], rng.normal(size=T + 2)
    with pm.Model(coords={"time": range(T)}) as model:
        pm.Normal("y", band(shares) @ walk(), 1, observed=y[:T], dims="time")
    pf = filtered(model)
    for value in y[T:]:
        pf.step(y=value)
    assert pf.log_evidence == pytest.approx(evidence(band(shares, T + 2), y))


@pytest.mark.slow
@pytest.mark.parametrize("form", ["convolution", "matrix"])
def test_the_shares_of_a_delay_may_be_learned(form):
    y, lags = np.linspace(0, 2, T), np.subtract.outer(np.arange(T), np.arange(T))
    with pm.Model(coords={"time": range(T)}) as model:
        shares, x = pm.Dirichlet("shares", np.ones(3)), walk()
        matrix = shares[np.clip(lags, 0, 2)] * ((lags >= 0) & (lags < 3))
        mean = matrix @ x if form == "matrix" else pt.signal.convolve1d(x, shares)[:T]
        pm.Normal("y", mean, 1, observed=y, dims="time")
    assert db.ParticleFilter(model).log_likelihood(shares=SHARES) == pytest.approx(evidence(band(SHARES), y))


def test_a_convolution_with_the_future_is_refused():
    with pm.Model(coords={"time": range(T)}) as model:
        pm.Normal("y", pt.signal.convolve1d(walk(), SHARES)[1:-1], 1, observed=np.zeros(T), dims="time")
    with pytest.raises(db.UnfilterableModelError, match=r"'y'.*future"):
        state_space.StateSpace.from_model(model)


def test_tiled_effects_go_on_in_their_cycle():
    y = np.random.default_rng(0).normal(size=T + 2)
    with pm.Model(coords={"time": range(T), "day": range(3)}) as model:
        pm.Normal("y", pt.tile(walk("day"), 4), 1, observed=y[:T], dims="time")
    pf = filtered(model)
    for value in y[T:]:
        pf.step(y=value)
    assert pf.log_evidence == pytest.approx(evidence(np.eye(3)[np.arange(T + 2) % 3], y))


def weekly_model(week, y, centred=True):
    with pm.Model(coords={"time": range(len(y)), "week": range(2)}) as model:
        if centred:
            x = walk("week")
        else:
            x = pm.Normal("start", 0, 0.75**0.5) + 0.5 * pm.Normal("z", dims="week").cumsum()
        pm.Normal("y", x[pm.Data("index", week, dims="time")], 1, observed=y, dims="time")
    return model


@pytest.mark.parametrize("centred", slow_after(1, [True, False]))
def test_a_weekly_walk_goes_on_into_new_weeks_one_at_a_time(centred):
    week, y = np.array([0, 0, 1, 1, 1, 2, 0, 2, 3, 3]), np.random.default_rng(0).normal(size=10)
    pf = filtered(weekly_model(week[:4], y[:4], centred))
    for index, value in zip(week[4:], y[4:], strict=True):
        pf.step(y=value, index=index)
    for index in 2, 5:  # one that has been left, and one that skips a week
        with pytest.raises(ValueError, match="index"):
            pf.step(y=0.0, index=index)
    assert pf.log_evidence == pytest.approx(evidence(np.eye(4)[week], y))


def late_model(reported, late, y, by_onset=False):
    with pm.Model(coords={"time": range(reported.max() + 1)}) as model:
        step = pm.Data("reported", reported, dims="row")
        if by_onset:
            x = walk()
            mean = x[pm.Data("onset", reported - late, dims="row")] + 0 * x[step]
        else:
            mean = walk()[step - pm.Data("late", late, dims="row")]
        pm.Normal("y", mean, 1, observed=y, dims="row")
    return model


@pytest.mark.parametrize("seed", slow_after(1, range(3)))
def test_late_reports_are_scored_against_their_own_days(seed):
    rng, by_onset = np.random.default_rng(seed), seed == 2
    reported = np.r_[4, rng.integers(0, 8, 20)]
    late, y = np.minimum(np.r_[2, rng.integers(0, 3, 20)], reported), rng.normal(size=21)
    own = reported < 5
    pf = filtered(late_model(reported[own], late[own], y[own], by_onset))
    for step in range(5, 8):
        rows = reported == step
        for wrong in 3, -1:
            with pytest.raises(ValueError, match=f"reads step {step - wrong}.*steps {step - 2} to {step}"):
                pf.step(y=[0.0], **{"onset": [step - wrong]} if by_onset else {"late": [wrong]})
        pf.step(y=y[rows], **{"onset": step - late[rows]} if by_onset else {"late": late[rows]})
    assert pf.log_evidence == pytest.approx(evidence(np.eye(8)[reported - late], y))


def test_a_row_of_another_year_is_not_taken_for_this_one():
    with pm.Model(coords={"time": range(3)}) as model:
        year = pm.Data("year", [2000, 2001, 2001, 2002], dims="row")
        pm.Normal("y", walk()[year - 2000] + 1e-4 * year, 1, observed=np.zeros(4), dims="row")
    pf = filtered(model)
    with pytest.raises(ValueError, match="reads step 2"):
        pf.step(y=[0.0], year=[2002])
    pf.step(y=[0.0], year=[2003])


@pytest.mark.slow
def test_fixed_indexes_give_the_states_of_earlier_checkpoints():
    late = late_model(np.array([0, 1, 2, 2]), np.array([0, 0, 1, 0]), np.zeros(4))
    weekly = weekly_model([0, 0, 1, 1], np.zeros(4))
    spaces = [state_space.StateSpace.from_model(model, fixed_indexes=True) for model in (late, weekly)]
    assert [space.stages[-1].width for space in spaces] == [1, 2]


@pytest.mark.parametrize("times", [[0, 2, 1], pd.date_range("2025-01-01", periods=3)[::-1]])
def test_times_out_of_order_are_refused_by_name(times):
    with pm.Model(coords={"day": times}) as model:
        pm.Normal("y", walk("day"), 1, observed=np.zeros(3), dims="day")
    with pytest.raises(ValueError, match="'day' is not in order"):
        db.ParticleFilter(model)


@pytest.mark.parametrize("fed", [False, True])
def test_a_scan_may_start_on_data_before_the_first_step(fed):
    y = np.random.default_rng(0).normal(size=9)
    with pm.Model(coords={"time": range(7)}) as model:
        series = pm.Data("series", y[:8]) if fed else pt.as_tensor(y[:8])
        level = pytensor.scan(lambda x, last: (x + last) / 2, [series], [pt.zeros(())], return_updates=False)
        pm.Normal("y", level[:-1] + 0 * pm.Normal("unused"), 1, observed=series[1:], dims="time")
    pf = filtered(model)
    if fed:
        pf.step(y=y[8], series=y[8])
    expected = (band(0.5 ** np.arange(1, 9), 8) @ y[:8])[: pf.steps]
    assert pf.log_evidence == pytest.approx(stats.norm.logpdf(y[1 : pf.steps + 1], expected).sum())


def test_a_covariate_with_entries_to_spare_is_not_taken_for_a_lag():
    with pm.Model(coords={"time": range(4)}) as model:
        pm.Normal("y", walk() + pm.Data("u", np.arange(6.0))[:4], 1, observed=np.zeros(4), dims="time")
    with pytest.raises(db.UnfilterableModelError, match="'u' has more entries"):
        state_space.StateSpace.from_model(model)


def test_a_covariate_may_be_missing_where_its_observation_is():
    u, y = np.array([1.0, 2, np.nan, -1]), np.array([0.3, 0.1, np.nan, 1])
    with pm.Model(coords={"time": range(2)}) as model:
        pm.Normal("y", walk() * pm.Data("u", u[:2], dims="time"), 1, observed=y[:2], dims="time")
    pf = filtered(model)
    with pytest.raises(ValueError, match="'u' has missing values where 'y' has none"):
        pf.step(y=1.0, u=np.nan)
    for step in 2, 3:
        pf.step(y=y[step], u=u[step])
    assert pf.log_evidence == pytest.approx(evidence(np.diag(u)[[0, 1, 3]], y[[0, 1, 3]]))


def test_a_potential_on_weekdays_ends_with_its_mask():
    with pm.Model(coords={"time": range(T)}) as model:
        pm.Normal("y", x := walk(), 1, observed=np.zeros(T), dims="time")
        pm.Potential("quiet", -(x[np.arange(T) % 7 < 5] ** 2).sum())
    with pytest.raises(ValueError, match=r"'quiet'.*pm\.Data"):
        filtered(model).step(y=0.0)


@pytest.mark.slow
def test_compartments_that_first_matter_at_later_steps_need_no_names():
    def day(inflow, a, b, c):
        return a / 2 + inflow, b / 2 + a, c / 2 + b

    y = np.linspace(0, 3, T)
    with pm.Model(coords={"time": range(T)}) as model:
        *_, last = pytensor.scan(day, [walk()], [pt.zeros(())] * 3, return_updates=False)
        pm.Normal("y", last, 1, observed=y, dims="time")
    decay = band(0.5 ** np.arange(T))
    design = np.linalg.matrix_power(decay @ np.eye(T, k=-1), 2) @ decay
    assert filtered(model).log_evidence == pytest.approx(evidence(design, y))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Scan return signature")
def test_two_outputs_of_one_scan_may_be_two_variables():
    def day(count):
        born, died = pm.Poisson.dist(2.0), pm.Binomial.dist(count, 0.3)
        return (count + born - died, born, died), pm.pytensorf.collect_default_updates([born, died])

    y, rng = np.array([1, 0, 2, 1]), np.random.default_rng(0)
    with pm.Model(coords={"time": range(4)}) as model:
        (_, born, died), _ = pytensor.scan(
            day, outputs_info=[pt.constant(5, dtype="int64"), None, None], n_steps=4
        )
        model.register_rv(born, "born", dims="time")
        pm.Poisson("y", model.register_rv(died, "died", dims="time") + 0.1, observed=y, dims="time")
    count, logs = np.full(100_000, 5), 0
    for seen in y:
        lost = rng.binomial(count, 0.3)
        count, logs = count + rng.poisson(2, len(count)) - lost, logs + stats.poisson.logpmf(seen, lost + 0.1)
    exact = special.logsumexp(logs) - np.log(len(count))
    assert filtered(model, particles=20_000).log_evidence == pytest.approx(exact, abs=0.05)  # about 5 errors


def test_an_lkj_prior_is_no_time_axis():
    with pm.Model() as model:
        root, _, _ = pm.LKJCholeskyCov("root", n=2, eta=2, sd_dist=pm.HalfNormal.dist())
        x = pm.Normal("z", shape=(5, 2)).cumsum(axis=0) @ root.T
        pm.Normal("y", x[np.repeat(np.arange(5), 2)], 1, observed=np.zeros((10, 2)))
    assert find_time(model, "time").steps == 5


def test_smoothing_reports_every_deterministic():
    step = np.array([0, 0, 2, 1, 3])
    with pm.Model(coords={"time": range(4), "row": list("abcde")}) as model:
        x = walk()
        fitted = pm.Deterministic("fitted", x[pm.Data("step", step, dims="row")], dims="row")
        y = pm.Normal("y", fitted, 1, observed=np.arange(5.0), dims="row")
        pm.Deterministic("residual", y - fitted, dims="row")
        pm.Deterministic("peak", x.argmax())
        pm.Deterministic("centred", x - x.mean(), dims="time")
    posterior = db.ParticleFilter(model, random_seed=0).run(smooth=True, draws=7, replicates=2)["posterior"]
    x = posterior["x"].to_numpy()
    assert posterior["row"].to_numpy().tolist() == list("abcde")
    np.testing.assert_allclose(posterior["fitted"], x[..., step])
    np.testing.assert_allclose(posterior["residual"], np.arange(5) - x[..., step])
    np.testing.assert_array_equal(posterior["peak"], x.argmax(axis=-1), strict=True)
    np.testing.assert_allclose(posterior["centred"], x - x.mean(axis=-1, keepdims=True))

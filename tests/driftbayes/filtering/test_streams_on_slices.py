"""What follows a run on slices of time: further steps, forecasts, checkpoints, comparisons and plots."""

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from scipy import stats

import driftbayes as db

T = 8
Y = np.random.default_rng(4).normal(size=2 * T)
DATES = pd.date_range("2025-01-01", periods=2 * T)


def walk():
    return pm.GaussianRandomWalk("h", sigma=0.5, init_dist=pm.Normal.dist(), dims="time")


def model_of(seen, penalised=None):
    with pm.Model(coords={"time": DATES[:T]}) as model:
        h = walk()
        pm.Normal("y", h[seen], 1, observed=Y[: len(range(T)[seen])])
        if penalised:
            pm.Potential("p", -(h[penalised] ** 2).sum() / 2)
    return model


def finished(model):
    pf = db.ParticleFilter(model, random_seed=0)
    return pf, pf.run(draws=50)


def evidence(steps, y):
    covariance = 1 + 0.25 * np.minimum.outer(steps, steps) + np.eye(len(y))
    return stats.multivariate_normal(cov=covariance).logpdf(y)


@pytest.mark.parametrize("order", [1, 2])
def test_observed_values_cut_from_the_data_come_at_their_own_steps(order):
    with pm.Model(coords={"time": DATES[:T]}) as model:
        data = pm.Data("data", Y[:T], dims="time")
        pm.Normal("y", walk()[:-order] + 0.6 * data[:-order], 1, observed=data[order:])
    pf, _ = finished(model)
    with pytest.raises(ValueError, match="computes the observed 'y' from 'data'"):
        pf.step(data=Y[T])
    for value in Y[T:]:
        pf.step(y=value, data=value)
    assert pf.log_evidence == pytest.approx(evidence(np.arange(2 * T - order), Y[order:] - 0.6 * Y[:-order]))


def test_a_slice_that_could_be_a_lag_or_a_hold_out_takes_no_new_values():
    pf, _ = finished(model_of(np.s_[:-1]))
    with pytest.raises(ValueError, match=r"For a lag, .* For a hold-out"):
        pf.step(y=[0.0])
    assert pf.log_evidence == pytest.approx(evidence(np.arange(T - 1), Y[: T - 1]))
    assert pf.forecast(3, draws=5, y=[np.nan])["predictions"]["y"].shape == (1, 5, 3)


@pytest.mark.parametrize("penalised", [np.s_[:-1], np.s_[::2], np.s_[-3:]], ids=str)
def test_a_potential_that_would_change_with_the_length_ends_with_the_data(penalised):
    pf, _ = finished(model_of(np.s_[:], penalised))
    with pytest.raises(ValueError, match=f"Step {T} is past the end of 'p'"):
        pf.step(y=0.0)


def test_a_potential_keeps_the_rows_that_it_shares_with_missing_observations():
    pf = db.ParticleFilter(model_of(np.s_[:5], np.s_[:5]), random_seed=0)
    for _ in range(T + 1):
        pf.step()
    assert pf.log_evidence == pytest.approx(evidence(np.arange(5), np.zeros(5)) + 5 * np.log(2 * np.pi) / 2)
    with pytest.raises(ValueError, match="share their rows with 'p', which has 0"):
        pf.step(y=[0.0])


@pytest.mark.parametrize("steps", [0, 2])
def test_a_checkpoint_from_before_the_first_observation_resumes(steps, tmp_path):
    pf = db.ParticleFilter(model := model_of(np.s_[4:]), random_seed=0)
    for _ in range(steps):
        pf.step()
    pf.save(tmp_path / "filter")
    pf = db.load(tmp_path / "filter", model=model)
    for _ in range(steps, 4):
        pf.step()
    pf.step(y=Y[0])
    assert pf.log_evidence == pytest.approx(evidence([4], Y[:1]))


def test_a_checkpoint_refuses_a_potential_on_other_steps(tmp_path):
    finished(model := model_of(np.s_[:], np.s_[1:3]))[0].save(tmp_path / "filter")
    assert db.load(tmp_path / "filter", model=model).steps == T
    with pytest.raises(db.CheckpointError, match="the steps of 'p'"):
        db.load(tmp_path / "filter", model=model_of(np.s_[:], np.s_[4:6]))


def test_results_know_the_steps_of_their_observations():
    (pf, late), (_, early) = finished(model_of(np.s_[1:])), finished(model_of(np.s_[: T - 1]))
    assert db.compare_filters({"a": late, "b": late})["difference"].tolist() == [0, 0]
    with pytest.raises(ValueError, match="at the same steps"):
        db.compare_filters({"late": late, "early": early})
    assert list(db.plots.plot_residuals(late).axes[0].lines[0].get_xdata()) == list(DATES[1:T])
    assert list(pf.forecast(2)["predictions"]["y"]["date"].values) == list(DATES[T : T + 2])

"""A filter finds the modes that it has lost, and meets a shock with the right posterior or a refusal."""

import threading

import numpy as np
import pymc as pm
import pytest
from scipy import special, stats

import driftbayes as db
from driftbayes.inference.smc import nested

DAY = np.arange(90)
# One break is allowed. The small one at 12 is the only one for a long time, and then a large one comes.
Y = 1.6 * (DAY >= 12) + 5.0 * (DAY >= 70) + 0.5 * np.random.default_rng(0).normal(size=90)


def one_break(y):
    with pm.Model(coords={"time": range(len(y))}) as model:
        after = pm.math.sigmoid(4 * (pm.Data("day", DAY[: len(y)], dims="time") - pm.Uniform("date", 0, 90)))
        pm.Normal(
            "y",
            pm.Normal("before", 0, 5) * (1 - after) + pm.Normal("after", 0, 5) * after,
            0.5,
            observed=y,
            dims="time",
        )
    return model


def exact(y):
    """Return the log evidence, and the chance that the break is late."""
    dates, heights = np.arange(0.025, 90, 0.05), []
    for date in dates:
        after = special.expit(4 * (DAY[: len(y)] - date))
        design = np.c_[1 - after, after]
        precision, pull = design.T @ design / 0.25 + np.eye(2) / 25, design.T @ y / 0.25
        heights.append((pull @ np.linalg.solve(precision, pull) - np.linalg.slogdet(25 * precision)[1]) / 2)
    evidence = special.logsumexp(heights, b=1 / len(dates)) + stats.norm(0, 0.5).logpdf(y).sum()
    return evidence, special.softmax(heights)[dates > 40].sum()


def test_a_run_takes_up_a_lost_mode_and_corrects_the_steps_that_lacked_it():
    pf = db.ParticleFilter(one_break(Y), threads=1, random_seed=0)
    late = (pf.run(predictive=False)["filtered"]["date"] > 40).mean(("chain", "draw"))
    assert [round(exact(Y[:steps])[1], 2) for steps in (64, 76)] == [0, 1]
    assert late[63] < 0.05
    assert late[75:].min() > 0.95
    assert pf.log_evidence == pytest.approx(exact(Y)[0], abs=0.5)


def test_a_fit_and_an_update_find_it_too():
    pf = db.ParticleFilter(one_break(Y[:60]), threads=1, random_seed=0)
    assert (pf.fit()["posterior"]["date"] < 40).all()
    assert (pf.update(one_break(Y), progressbar=False)["posterior"]["date"] > 40).all()
    assert pf.log_evidence == pytest.approx(exact(Y)[0], abs=0.5)


def variance_filter():
    with pm.Model(coords={"time": range(2)}) as model:
        pm.Normal("y", 0, pm.math.sqrt(pm.InverseGamma("variance", 3, 2)), observed=[0.0, 1.0], dims="time")
    return db.ParticleFilter(model, threads=1, random_seed=0)


def test_a_wild_value_ends_in_the_conjugate_posterior_with_its_own_score():
    pf, y = variance_filter(), np.r_[np.random.default_rng(0).normal(size=300), 9999.0]
    scores = [pf.step(y=value).log_evidence_increment for value in y]
    shape, scale = 3 + 300 / 2, 2 + (y[:-1] ** 2).sum() / 2
    assert scores[-1] == pytest.approx(stats.t(2 * shape, scale=(scale / shape) ** 0.5).logpdf(9999), abs=0.5)
    posterior = stats.invgamma(shape + 0.5, scale=scale + 9999**2 / 2)
    assert (pf.mean("variance"), pf.sd("variance")) == pytest.approx(
        (posterior.mean(), posterior.std()), abs=0.2 * posterior.std()
    )


def test_a_summary_of_old_data_is_not_trusted_outside_its_region(monkeypatch):
    monkeypatch.setattr(nested, "EXACT_WINDOW", 128)
    pf = variance_filter()
    for value in np.random.default_rng(0).normal(size=150):
        pf.step(y=value)
    steps, mean = pf.steps, pf.mean("variance")
    with pytest.raises(db.ImpossibleObservationError, match=r"\['variance'\] have left the region"):
        pf.step(y=30.0)
    assert (pf.steps, pf.mean("variance")) == (steps, mean)


def test_two_threads_lose_no_step():
    pf = variance_filter()
    threads = [threading.Thread(target=lambda: [pf.step(y=1.0) for _ in range(200)]) for _ in range(2)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert pf.steps == 400

"""Likelihoods that slice, mask or sum over time, against a dense Gaussian computation."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

import driftbayes as db
from driftbayes.inference import reference, state_space

T = 14
Y, X = np.random.default_rng(3).normal(size=(2, T))
SEEN = np.array([0, 1, 1, 0, 0, 1, 0, 1, 1, 1, 0, 1, 0, 0], dtype=bool)
WALK = 1 + 0.25 * np.minimum.outer(np.arange(T), np.arange(T))
EYE = np.eye(T)

READINGS = {  # each is linear, and so also gives its own matrix
    "all but the first": lambda h: h[1:],
    "differences": lambda h: h[2:] - 0.5 * h[:-2],
    "the past alone": lambda h: h[:-1],
    "a hold-out": lambda h: h[:9],
    "differences with a hold-out": lambda h: (h[1:] - h[:-1])[:9],
    "quarterly means": lambda h: (h[2::3] + h[1:-1:3] + h[:-2:3]) / 3,
    "a mask": lambda h: h[SEEN],
    "an index and the one before": lambda h: h[np.flatnonzero(SEEN) - 1] - 2 * h[np.flatnonzero(SEEN)],
}


def walk(**options):
    options = {"sigma": 0.5} | (options or {"shape": T})
    return pm.GaussianRandomWalk("h", init_dist=pm.Normal.dist(), **options)


def observing(reading, named=False):
    matrix = reading(EYE)
    y, x = Y[: len(matrix)], X[: len(matrix)]
    with pm.Model(coords={"time": range(T)} if named else None) as model:
        pm.Normal("y", reading(walk(dims="time") if named else walk()) + x, 1, observed=y)
    return model, matrix, y - x


def evidence(matrix, y):
    return stats.multivariate_normal(cov=matrix @ WALK @ matrix.T + np.eye(len(y))).logpdf(y) if len(y) else 0


def steps_of(matrix):
    return np.array([np.flatnonzero(row).max() for row in matrix])


def assert_exact(result, matrix, y):
    """Each entry counts from the latest step that it reads."""
    increments = result["filter_stats"]["log_evidence_increment"].values[0]
    for step in range(T):
        known = steps_of(matrix) <= step
        assert increments[: step + 1].sum() == pytest.approx(evidence(matrix[known], y[known]), abs=1e-9)


@pytest.mark.slow
@pytest.mark.parametrize("named", [False, True])
@pytest.mark.parametrize("reading", READINGS)
def test_a_likelihood_on_some_of_the_steps(reading, named):
    model, matrix, y = observing(READINGS[reading], named)
    result = db.ParticleFilter(model, random_seed=0).run(draws=1000)
    assert_exact(result, matrix, y)
    assert result["filtered"]["h"].sizes["time"] == T

    covariance = matrix @ WALK @ matrix.T + np.eye(len(y))
    root = np.linalg.cholesky(covariance)
    means = y - np.diag(root) * np.linalg.solve(root, y) + X[: len(y)]
    errors = (result["one_step_predictive"]["y"].mean(("chain", "draw")).values - means) / np.diag(root)
    assert np.abs(errors).max() < 4.5 / np.sqrt(1000)


@settings(derandomize=True, max_examples=8, deadline=None)
@given(st.integers(0, 4), st.integers(7, T), st.integers(1, 3), st.integers(0, 2))
def test_any_slice_with_any_lag(start, stop, stride, lag):
    model, matrix, y = observing(
        lambda h: h[start + lag : stop : stride] + 0.5 * h[start : stop - lag : stride], named=True
    )
    assert_exact(db.ParticleFilter(model, random_seed=0).run(draws=10), matrix, y)


def test_a_mask_over_a_panel():
    y, seen = np.c_[Y, X].T, np.c_[SEEN, SEEN[::-1]].T
    with pm.Model() as model:
        pm.Normal("y", walk(shape=(2, T))[pm.Data("seen", seen)], 1, observed=y[seen])
    pf = db.ParticleFilter(model, random_seed=0)
    pf.run(draws=10)
    exact = sum(evidence(EYE[mask], row[mask]) for row, mask in zip(y, seen, strict=True))
    assert pf.log_evidence == pytest.approx(exact)


def test_a_regression_on_the_last_observation_streams_past_its_data():
    with pm.Model() as model:
        pm.Normal("y", walk(shape=6)[1:] + 0.3 * pm.Data("before", Y[:5]), 1, observed=Y[1:6])
    pf = db.ParticleFilter(model, random_seed=0)
    with pytest.raises(ValueError, match="'y' starts at step 1"):
        pf.step(y=Y[0])
    assert pf.forecast(2, before=0.0)["predictions"]["y"].isnull().values[0, 0].tolist() == [True, False]
    pf.step()
    for step in range(1, T):
        pf.step(y=Y[step], before=Y[step - 1])
    assert pf.log_evidence == pytest.approx(evidence(EYE[1:], Y[1:] - 0.3 * Y[:-1]))


def test_a_row_cannot_come_before_the_steps_that_it_reads():
    with pm.Model() as model:
        h, step = walk(), pm.Data("step", np.flatnonzero(SEEN))
        pm.Normal("y", h[step] - h[step - 1], 1, observed=Y[SEEN])
    with pytest.raises(ValueError, match="'y' starts at step 1"):
        db.ParticleFilter(model).step(y=[0.0])


@pytest.mark.parametrize("streamed", [False, True])
def test_potentials_that_sum_over_time(streamed):
    with pm.Model() as model:
        h = walk()
        pm.Normal("y", h, 1, observed=Y)
        pm.Potential("smooth", -pt.sum(pt.diff(h) ** 2) / 2 - 0.5 * (h[3:7] ** 2).sum())
    pf = db.ParticleFilter(model, random_seed=0)
    if streamed:
        for value in Y:
            pf.step(y=value)
    else:
        pf.run(draws=10)
    matrix, zeros = np.r_[EYE, np.diff(EYE, axis=0), EYE[3:7]], np.zeros(T + 3)
    exact = evidence(matrix, np.r_[Y, zeros]) + len(zeros) * np.log(2 * np.pi) / 2
    assert pf.log_evidence == pytest.approx(exact)


@pytest.mark.parametrize(
    ("potential", "message"),
    [
        (lambda h: -(h**2).sum() - T * pm.HalfNormal("s"), "inside the sum"),
        (lambda h: -(h.sum() ** 2), "all of 'h' at once"),
        (lambda h: -(h.sum() * (h**2).sum()), "all of 'h' at once"),
    ],
)
def test_other_uses_of_a_sum_are_refused(potential, message):
    with pm.Model() as model:
        pm.Normal("y", h := walk(), 1, observed=Y)
        pm.Potential("p", potential(h))
    with pytest.raises(db.UnfilterableModelError, match=f"'p'.*{message}"):
        db.ParticleFilter(model).run()


@pytest.mark.parametrize("reading", ["all but the first", "differences", "a hold-out", "a mask"])
def test_the_reference_of_an_early_step_knows_the_same_entries(reading):
    with pm.Model(coords={"time": range(T)}) as model:
        matrix = READINGS[reading](EYE)
        pm.Normal("y", READINGS[reading](walk(dims="time")), 1, observed=(y := Y[: len(matrix)]))
    early = reference.up_to(model, state_space.StateSpace.from_model(model), 6)
    known, path = steps_of(matrix) <= 6, X[: len(early.coords["time"])]
    prior = stats.multivariate_normal(cov=WALK[: len(path), : len(path)]).logpdf(path)
    likelihood = stats.norm(matrix[known] @ X).logpdf(y[known]).sum()
    assert early.compile_logp(mode="FAST_COMPILE")({"h": path}) == pytest.approx(prior + likelihood)

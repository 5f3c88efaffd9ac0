"""Algorithms 1 to 3, against a closed form, a grid filter and the oracle."""

import numba
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

import driftbayes as db
from driftbayes.inference import kalman_particle


def test_the_kalman_filter_matches_gaussian_conditioning_on_the_whole_stream():
    rng = np.random.default_rng(0)
    sizes, gaps, walk, noise = [3, 0, 1, 6], np.array([1.0, 2.0, 0.5, 1.0]), 0.3, 2.0
    batches = [rng.normal(size=size) for size in sizes]
    mean, variance = 1.0, 1.5
    for values, dt in zip(batches, gaps, strict=True):
        mean, variance = kalman_particle.kalman_update(mean, variance + walk * dt, values, noise)

    times, end = np.repeat(gaps.cumsum(), sizes), gaps.sum()
    joint = 1.5 + walk * np.minimum.outer(times, times) + noise * np.eye(len(times))
    cross = 1.5 + walk * times
    assert mean == pytest.approx(1.0 + cross @ np.linalg.solve(joint, np.concatenate(batches) - 1.0))
    assert variance == pytest.approx(1.5 + walk * end - cross @ np.linalg.solve(joint, cross))


@settings(max_examples=50, derandomize=True)
@given(st.lists(st.lists(st.floats(-100, 100), max_size=5), max_size=5))
def test_pairs_do_not_depend_on_where_batches_end(batches):
    unpaired, half_sums = np.nan, []
    for values in batches:
        pairs, unpaired = kalman_particle.pair_up(unpaired, np.array(values))
        half_sums += pairs.tolist()
    flat = [value for values in batches for value in values]
    assert half_sums == pytest.approx(
        [(a * a + b * b) / 2 for a, b in zip(flat[::2], flat[1::2], strict=False)]
    )


@pytest.mark.parametrize("step_sd", [0.05, 1.0])
def test_the_particle_filter_matches_a_grid_filter(step_sd):
    rng = np.random.default_rng(1)
    half_sums = rng.exponential(np.linspace(1, 3, 40))
    half_sums[5] = 0.0
    grid = np.linspace(-12, 12, 2401)
    belief, move = stats.norm(0, np.sqrt(10)).pdf(grid), stats.norm(0, step_sd).pdf(grid[:, None] - grid)
    for value in half_sums:
        belief = (move @ belief) * stats.expon(scale=np.exp(grid)).pdf(value)
        belief /= belief.sum()

    estimates = []
    for key in range(40):
        particles, log_weights = rng.normal(0, np.sqrt(10), 4000), np.full(4000, -np.log(4000))
        kalman_particle.filter_log_variance(particles, log_weights, half_sums, step_sd, 0.8, key)
        estimates.append([np.exp(log_weights) @ particles, np.exp(log_weights) @ particles**2])
    error = np.mean(estimates, axis=0) - [belief @ grid, belief @ grid**2]
    assert (np.abs(error) < 4 * stats.sem(estimates)).all()


def run(stream, **options):
    classifier = db.KalmanParticleClassifier(random_state=0, **options).fit(stream.X[0], stream.y[0])
    return classifier, np.array([classifier.update(X) for X in stream.X[1:]])


def test_it_follows_the_papers_experiment():
    stream = db.simulate.rotating(random_seed=0)
    classifier, probabilities = run(stream)
    assert np.mean(probabilities.argmax(axis=2) != stream.y[1:]) < stream.oracle_error()[1:].mean() + 0.006
    assert np.abs(classifier.to_datatree()["filtered"]["mean"] - stream.truth["mean"]).mean() < 0.2


@pytest.mark.filterwarnings("ignore::driftbayes.DriftWarning")
def test_the_papers_literal_walk_tracks_the_variance_worse():
    stream = db.simulate.rotating(steps=30, rotation=1, random_seed=1)
    default, literal = (
        np.abs(
            run(stream, **options)[0].to_datatree()["filtered"]["log_variance"] - stream.truth["log_variance"]
        ).mean()
        for options in ({}, {"variance_walk": 1.0, "relative": False})
    )
    assert literal > 3 * default


def test_threads_do_not_change_the_result(monkeypatch):
    stream, results = db.simulate.rotating(steps=3, rows_per_class=400, rotation=0.1, random_seed=2), []
    for threads in (1, 3):
        monkeypatch.setattr(numba.config, "NUMBA_NUM_THREADS", threads)
        results.append(run(stream)[1])
    np.testing.assert_array_equal(*results)


def test_first_rows_that_lie_on_the_mean_do_not_trap_the_variance():
    X = np.r_[0.0, 0.0, np.tile([-1.0, 1.0], 50)][:, None]
    settings = kalman_particle.KalmanSettings(0.1, 1e-4, True, 1000, 10.0, 0.8)
    state, lowest_ess = kalman_particle.start(
        settings, np.zeros(1), np.ones(1), X, np.zeros(102, int), seed=0
    )
    # Given 51 pairs, the log-variance is within about 1 / sqrt(51) of the sample's.
    assert abs(np.exp(state.log_weights[0, 0]) @ state.log_variances[0, 0]) < 0.14
    assert kalman_particle.log_variance_sd(state).item() > 0.07
    assert lowest_ess > 100

"""Simulated streams, against their own stated truth."""

import numpy as np
import pytest
from scipy import stats

import driftbayes as db


def test_the_rotating_classes_change_places():
    truth = db.simulate.rotating(random_seed=0).truth
    angle = np.linspace(0, np.pi, 100)[:, None] + [0, np.pi]
    jitter = truth["mean"] - 3 * np.stack([np.cos(angle), np.sin(angle)], axis=-1)
    assert stats.kstest(jitter.values.ravel() / np.sqrt(0.1), "norm").pvalue > 0.001
    assert np.exp(truth["log_variance"]).min() >= 0.25
    np.testing.assert_allclose(np.exp(truth["log_variance"][0]), 2)


def test_the_oracles_error_is_bayes_error():
    stream = db.simulate.scenario("still", steps=50, rows=1000, random_seed=1)
    assert abs(stream.oracle_error().mean() - stats.norm.cdf(-2)) < 4 * stats.sem(stream.oracle_error())


@pytest.mark.parametrize("name", db.simulate.SCENARIOS)
def test_the_oracle_is_calibrated(name):
    stream = db.simulate.scenario(name, random_seed=2)
    probability, y = np.concatenate(stream.oracle)[:, 1], np.concatenate(stream.y)
    for chosen in (probability < 0.5, probability >= 0.5):
        variance = (probability * (1 - probability))[chosen].sum()
        assert abs((y - probability)[chosen].sum()) < 4 * np.sqrt(variance) + 1


def test_draws_from_the_model_follow_their_truth():
    template = db.simulate.rotating(steps=3, random_seed=3).batches()
    template[2] = template[2]._replace(dt=4.0)
    model = db.models.drifting_gaussians(template, mean_drift=0.5)
    residuals = []
    for stream in db.simulate.from_model(model, draws=5, random_seed=0):
        assert [batch.dt for batch in stream.batches()] == [1, 1, 4]
        for t, (X, y) in enumerate(zip(stream.X, stream.y, strict=True)):
            truth = stream.truth.isel(time=t)
            residuals.append((X - truth["mean"].values[y]) / np.exp(truth["log_variance"].values[y] / 2))
    assert stats.kstest(np.ravel(residuals), "norm").pvalue > 0.001
    assert stream.to_frame().columns.tolist() == ["time", "x1", "x2", "label"]

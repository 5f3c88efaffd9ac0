"""Frozen columns, wherever in a batch they freeze."""

import numpy as np
import pytest

import driftbayes as db
from driftbayes.estimators.gauges import Gauges


@pytest.mark.parametrize("seed", range(5))
def test_the_frozen_columns_are_those_that_counting_row_by_row_finds(seed):
    rng = np.random.default_rng(seed)
    gauges = Gauges.of(rng.normal(size=(50, 3)))
    X = np.column_stack([np.repeat(rng.normal(size=400), rng.integers(1, 30, 400))[:400] for _ in range(3)])
    X[rng.random(X.shape) < 0.01] = np.nan
    runs = np.ones(X.shape)
    for row in range(1, len(X)):
        runs[row] += runs[row - 1] * (X[row] == X[row - 1])
    for rows in np.split(np.arange(400), np.unique(rng.integers(1, 400, 25))):
        gauges, frozen = gauges.after(X[rows])
        assert frozen.tolist() == np.flatnonzero((runs[rows] >= 20).any(axis=0)).tolist()


def test_a_freeze_that_ends_within_the_batch_widens_the_interval_despite_earlier_labels():
    rng, y = np.random.default_rng(0), np.arange(100) % 2
    batches = rng.normal(size=(8, 100, 2)) + np.outer(y, [3, 0])
    classifier = db.DriftClassifier(random_state=0)
    for X in batches[:-1]:
        classifier.partial_fit(X, y)
    batches[-1, :96, 0] = 3.1
    with pytest.warns(db.DriftWarning):
        accuracy = np.mean(classifier.update(batches[-1]).argmax(axis=1) == y)
    health = classifier.health_.iloc[-1]
    assert health["frozen"]
    assert health["accuracy_low"] < health["expected_accuracy"] - 1.64 * 0.25
    assert accuracy < 0.6

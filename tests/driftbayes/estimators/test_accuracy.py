"""The expected accuracy in ``health_``, and the warnings that rest on it."""

import warnings

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import driftbayes as db
from driftbayes.estimators.accuracy import Audit

KINDS = pytest.mark.parametrize("kind", ["DriftClassifier", "DriftGPClassifier"])


def batch(rng, gap=5.0, shift=0.0):
    y = np.arange(200) % 2
    return rng.normal(size=(200, 2)) + np.outer(y, [gap, 0]) + [shift, 0], y


@pytest.mark.parametrize("lost", [0.0, 0.1, 0.5])
def test_the_interval_holds_the_accuracy_even_if_only_hard_rows_are_labelled(lost):
    rng, held, error = np.random.default_rng(0), [], []
    for _ in range(100):
        audit = Audit(0.8, 0.8)
        for _ in range(3):
            claimed = np.sort(rng.uniform(0.6, 1, 300))
            right = rng.random(300) < claimed * (1 - lost)
            audit, entries = audit.after(claimed.mean(), 300, claimed[:40], right[:40])
        held.append(entries["accuracy_low"] <= right.mean() <= entries["accuracy_high"])
        error.append(entries["expected_accuracy"] - right.mean())
    assert np.mean(held) > 0.9 - 3 * stats.bernoulli(0.9).std() / 10
    assert np.mean(np.abs(error)) < 0.08  # the labelled rows' own accuracy is up to 0.17 too low


@KINDS
def test_labels_reveal_a_swap_and_a_steady_stream_never_warns(kind):
    rng = np.random.default_rng(1)
    classifier = getattr(db, kind)(random_state=0).fit(*batch(rng))
    with warnings.catch_warnings(action="error", category=db.DriftWarning):
        for _ in range(4):
            X, y = batch(rng)
            classifier.partial_fit(X).add_labels(y[:20], rows=range(20))
    X, y = batch(rng)
    assert classifier.partial_fit(X).health_["expected_accuracy"].iloc[-1] > 0.9
    with pytest.warns(db.DriftWarning, match="Expected accuracy has fallen"):
        latest = classifier.add_labels(1 - y[:20], rows=range(20)).health_.iloc[-1]
    assert latest["label_accuracy"] <= 0.1
    assert latest["accuracy_low"] <= latest["expected_accuracy"] <= latest["accuracy_high"] < 0.3


@KINDS
def test_it_warns_without_labels_when_classes_close_in(kind):
    rng = np.random.default_rng(2)
    classifier = getattr(db, kind)(random_state=0).fit(*batch(rng))
    with warnings.catch_warnings(record=True, action="always") as caught:
        for gap in (4, 3, 2, 1, 1):
            classifier.partial_fit(batch(rng, gap, (5 - gap) / 2)[0])
    assert sum("Expected accuracy has fallen" in str(one.message) for one in caught) == 1
    assert classifier.health_["accuracy_fell"].iloc[[1, -1]].tolist() == [False, True]


def test_accuracy_on_labels_is_that_of_the_answers_given_and_of_the_first_state(tmp_path):
    rng = np.random.default_rng(3)
    first = batch(rng, gap=4)
    classifier, static = (db.DriftClassifier(label_window=1, random_state=0).fit(*first) for _ in range(2))
    for step in range(1, 8):
        X, y = batch(rng, 4, 0.5 * step)
        answers = classifier.update(X).argmax(axis=1)
    classifier.save(tmp_path / "saved")
    health = db.load(tmp_path / "saved").add_labels(y[:90], rows=range(90)).health_
    assert health["label_accuracy"].iloc[-1] == np.mean(answers[:90] == y[:90]) > 0.9
    assert health["static_accuracy"].iloc[-1] == static.score(X[:90], y[:90], steps_ahead=0) < 0.7
    assert health[["label_accuracy", "static_accuracy"]][:-1].isna().all(axis=None)


@KINDS
@pytest.mark.filterwarnings("ignore::driftbayes.DriftWarning")
@pytest.mark.parametrize("rows_a_day", [1, 10, 200])
def test_a_column_that_only_counts_up_is_named_once(kind, rows_a_day):
    rng, classifier = np.random.default_rng(4), getattr(db, kind)(random_state=0)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", db.InputWarning)
        for step in range(4):
            X, y = batch(rng)
            day = (200 * step + np.arange(200)) // rows_a_day
            classifier.partial_fit(pd.DataFrame({"a": X[:, 0], "day": day, "b": X[:, 1]}), y)
    (message,) = [str(one.message) for one in caught if one.category is db.InputWarning]
    assert "'day' only counts up" in message


def test_old_labels_stop_reducing_a_doubt():
    fresh = checked = Audit(0.9, 0.9)
    none = np.empty(0), np.empty(0, dtype=bool)
    for _ in range(20):
        checked = checked.after(0.9, 100, np.full(100, 0.9), np.arange(100) < 90)[0]
    low = fresh.after(0.9, 100, *none, 0.2)[1]["accuracy_low"]
    assert checked.after(0.9, 100, *none, 0.2)[1]["accuracy_low"] > low + 0.1
    for _ in range(60):
        checked = checked.after(0.9, 100, *none)[0]
    assert checked.after(0.9, 100, *none, 0.2)[1]["accuracy_low"] == pytest.approx(low, abs=0.01)

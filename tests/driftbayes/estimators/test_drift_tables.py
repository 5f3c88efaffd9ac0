"""DriftClassifier on skewed, mixed and unbalanced tables, and with the user's own estimator."""

import pickle
import threading
import warnings

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from scipy.special import expit
from sklearn.compose import make_column_transformer
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss, recall_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder
from sklearn.svm import LinearSVC
from sklearn.tree import DecisionTreeClassifier

import driftbayes as db

pytestmark = pytest.mark.filterwarnings("ignore::driftbayes.DriftWarning")
STREAMS = pytest.mark.parametrize(
    "kind", ["DriftClassifier", "DriftGPClassifier", "KalmanParticleClassifier"]
)


def claims(rng, rows=300, level=-2.5):
    """Skewed amounts, of which the first makes a rare outcome likelier."""
    X = pd.DataFrame(rng.gamma(1.0, size=(rows, 3)), columns=["amount", "age", "distance"])
    return X, np.where(rng.random(rows) < expit(level + 1.5 * np.log(X["amount"])), "fraud", "fair")


def shops(rng, towns, rows=200):
    X = pd.DataFrame({"town": rng.choice(towns, rows), "size": rng.exponential(size=rows)})
    return X, np.select([X["town"] == "Ayr", X["town"] == "Rye"], [True, False], X["size"] > 0.7)


def stripes(rng, rows=150):
    """Labels that only a model which knows their period can find."""
    X = pd.DataFrame({"phase": rng.uniform(0, 900, rows), "other": rng.normal(size=rows)})
    return X, np.where(np.sin(X["phase"]) > 0, "up", "down")


def knows_the_period(depth=1):
    waves = make_column_transformer((FunctionTransformer(np.sin), ["phase"]))
    return make_pipeline(waves, DecisionTreeClassifier(max_depth=depth))


@pytest.mark.parametrize("draw", ["normal", "exponential"])
def test_pure_noise_is_expected_to_score_by_chance(draw):
    rng, expected = np.random.default_rng(0), []
    for seed in range(4):
        X = getattr(rng, draw)(size=(500, 10))
        classifier = db.DriftClassifier(random_state=seed).fit(X[:200], np.arange(200) % 2)
        expected.append(classifier.partial_fit(X[200:]).health_["expected_accuracy"].iloc[-1])
    assert np.mean(expected) == pytest.approx(0.5, abs=0.06)  # the held-out accuracy's own error is 0.02


def test_rows_unlike_the_labelled_ones_are_warned_of_by_column_until_they_are_labelled():
    rng = np.random.default_rng(1)
    classifier = db.DriftClassifier(random_state=0).fit(*claims(rng)).partial_fit(claims(rng)[0])
    for labelled in (False, True, False):
        X, y = claims(rng)
        X.loc[:70, "distance"] += 25
        classifier.partial_fit(X, y if labelled else None)
    health = classifier.health_
    assert health["unlike"].tolist() == [False, False, True, True, False]
    assert "unlike any labelled row, in column 'distance'." in health["warning"][2]
    assert health["accuracy_low"][2] < health["accuracy_low"][1]


def test_a_new_class_within_each_columns_range_is_warned_of():
    rng = np.random.default_rng(2)
    y = np.arange(600) % 2
    X = 0.3 * rng.laplace(size=(600, 2)) + 8 * y[:, None]
    X[540:, 0] = 8 - X[540:, 0]
    assert db.DriftClassifier(random_state=0).fit(X[:300], y[:300]).partial_fit(X[300:]).health_["warning"][1]


@STREAMS
@pytest.mark.parametrize("rows", [8, 40])
def test_a_frozen_column_is_named_but_one_that_rests_at_zero_is_not(kind, rows):
    rng = np.random.default_rng(3)
    y = np.arange(140) % 2
    X = pd.DataFrame({"level": rng.normal(size=140) + 3 * y, "rain": np.maximum(rng.normal(size=140), 0)})
    X.loc[60:, "rain"] = 0.0
    X.loc[100:, "level"] = 3.5
    classifier = getattr(db, kind)(random_state=0).fit(X[:60], y[:60]).partial_fit(X[60:100])
    with warnings.catch_warnings(record=True, action="always") as caught:
        for start in range(100, 140, rows):
            classifier.partial_fit(X[start : start + rows])
    assert sum("row after row in column 'level'." in str(one.message) for one in caught) == 1
    health = classifier.health_
    assert not health["frozen"][1]
    assert health["accuracy_low"].iloc[-1] < 0.6


def test_the_interval_learns_how_much_accuracy_swings():
    rng, widths = np.random.default_rng(4), {}
    for swinging in (False, True):
        classifier = db.DriftClassifier(cautious=False, random_state=0)
        for step in range(10):
            y = np.arange(200) % 2
            classifier.partial_fit(rng.normal(size=(200, 2)) + 4 * y[:, None], None if step else y)
            latest = classifier.health_.iloc[-1]
            classifier.add_labels(y ^ (rng.random(200) < 0.35 * (step % 2) * swinging))
        widths[swinging] = latest["accuracy_high"] - latest["accuracy_low"]
    assert widths[True] > widths[False] + 0.2


def test_a_batch_with_other_shares_is_no_jump():
    rng = np.random.default_rng(5)
    classifier = (
        db.DriftClassifier(random_state=0).fit(*claims(rng, 500, -4.5)).partial_fit(*claims(rng, 80, 2.0))
    )
    X, y = claims(rng, 500, -4.5)
    assert np.mean(classifier.classes_[classifier.update(X).argmax(axis=1)] == y) > 0.85


def test_all_of_a_large_first_batch_is_used():
    X = np.random.default_rng(6).uniform(0, 8, size=(5000, 2))
    y = X.astype(int).sum(axis=1) % 2  # a chessboard
    few, many = (
        db.DriftClassifier(random_state=0).fit(X[:rows], y[:rows]).update(X[4000:]) for rows in (600, 4000)
    )
    assert log_loss(y[4000:], many) < 0.7 * log_loss(y[4000:], few)


@pytest.mark.parametrize("towns", [["Bath", "York"], ["Bath", "Ely", "York"]])
@pytest.mark.parametrize("estimator", [None, LogisticRegression()])
def test_later_categories_are_learned_from_late_labels(towns, estimator, tmp_path):
    rng = np.random.default_rng(7)
    classifier = db.DriftClassifier(estimator=estimator, random_state=0).fit(*shops(rng, towns))
    X, y = shops(rng, [*towns, "Ayr", "Rye"])
    with pytest.warns(db.InputWarning, match="'Ayr', 'Rye'. They will be learned"):
        classifier.partial_fit(X).save(tmp_path / "saved")
    classifier = db.load(tmp_path / "saved", **({"estimator": estimator} if estimator else {})).add_labels(y)
    classifier.partial_fit(*shops(rng, [*towns, "Ayr", "Rye"]))
    assert classifier.score(*shops(rng, ["Ayr", "Rye"])) > 0.95
    assert ["'Ayr'" in text for text in classifier.health_["input_warning"]] == [False, True, False]


def test_a_declared_category_may_start_empty_and_arrow_tables_are_frames():
    rng = np.random.default_rng(8)
    (X, y), (later, truth) = shops(rng, ["Bath", "Ely", "York"]), shops(rng, ["Ely"])
    frames, tables = (
        db.DriftClassifier(random_state=0).fit(form(X), y).update(form(later[["size", "town"]]))
        for form in (pd.DataFrame, pa.table)
    )
    np.testing.assert_array_equal(tables, frames)
    X["town"] = pd.Categorical([None] * len(X), ["Bath", "Ely"])
    assert db.DriftClassifier(random_state=0).fit(X, y).score(later, truth) > 0.9


def test_class_weights_tilt_the_odds_and_health_has_the_recalls(tmp_path):
    rng = np.random.default_rng(9)
    first, (X, y) = claims(rng), claims(rng, 600)
    odds = {}
    for name, weights in {"plain": None, "given": {"fraud": 7}, "balanced": "balanced"}.items():
        db.DriftClassifier(class_weight=weights, random_state=0).fit(*first).save(tmp_path / name)
        classifier = db.load(tmp_path / name)
        probabilities = classifier.update(X)
        hedge = classifier._steps[-1].state.follower.pool.blend.hedge / 2
        odds[name] = (probabilities[:, 1] - hedge) / (probabilities[:, 0] - hedge)
    np.testing.assert_allclose(odds["given"], 7 * odds["plain"], atol=1e-9)
    np.testing.assert_allclose(
        odds["balanced"], odds["plain"] * np.sum(first[1] == "fair") / np.sum(first[1] == "fraud"), atol=1e-9
    )
    answers = classifier.classes_[probabilities.argmax(axis=1)]
    assert classifier.health_["expected_accuracy"][1] == pytest.approx(np.mean(answers == y), abs=0.07)
    recalls = classifier.add_labels(y).health_[["recall_fair", "recall_fraud"]]
    np.testing.assert_allclose(recalls, [[np.nan, np.nan], recall_score(y, answers, average=None)])
    with pytest.raises(ValueError, match=r"class_weight names \['Fraud'\]"):
        db.DriftClassifier(class_weight={"Fraud": 2}).fit(*first)


@pytest.mark.parametrize("frozen", [False, True])
def test_it_is_as_good_as_a_users_better_model_which_a_checkpoint_asks_for_again(frozen, tmp_path):
    rng = np.random.default_rng(10)
    own = FrozenEstimator(knows_the_period().fit(*stripes(rng))) if frozen else knows_the_period()
    classifier = db.DriftClassifier(estimator=own, random_state=0).fit(*stripes(rng))
    X, y = stripes(rng)
    assert classifier.partial_fit(X).score(X, y) > 0.95
    classifier.add_labels(y).save(tmp_path / "saved")
    # A frozen model may have seen the first batch, so only later labels can show that it is better.
    assert classifier.health_["weight_estimator"].iloc[int(frozen) :].min() > 0.9
    for twin in db.load(tmp_path / "saved", estimator=own), pickle.loads(pickle.dumps(classifier)):
        np.testing.assert_array_equal(twin.predict_proba(X), classifier.predict_proba(X))
    with pytest.raises(db.CheckpointError, match="Pass it again"):
        db.load(tmp_path / "saved")
    with pytest.raises(db.CheckpointError, match="not the estimator that was saved"):
        db.load(tmp_path / "saved", estimator=knows_the_period(depth=2))


def test_a_users_pipeline_gets_the_table_as_it_was_given():
    X, y = shops(np.random.default_rng(11), ["Ayr", "Bath", "Rye"])
    own = make_pipeline(make_column_transformer((OneHotEncoder(), ["town"])), LogisticRegression())
    assert db.DriftClassifier(estimator=own, random_state=0).fit(X, y).score(X, y) > 0.95
    with pytest.raises(ValueError, match="predict_proba"):
        db.DriftClassifier(estimator=LinearSVC()).fit(X, y)
    with pytest.raises(ValueError, match="would go unused"):
        db.DriftClassifier(estimator=own, cautious=False).fit(X, y)


def test_columns_that_are_left_out_reach_no_account():
    rng = np.random.default_rng(12)
    classifier = db.DriftClassifier(features=["age", "distance"], random_state=0).fit(*claims(rng))
    X, _ = claims(rng)
    np.testing.assert_array_equal(classifier.predict_proba(X), classifier.predict_proba(X.assign(amount=9.0)))


@STREAMS
def test_two_threads_lose_no_batch(kind):
    y = np.arange(40) % 2
    batches = np.random.default_rng(13).normal(size=(2, 15, 40, 2)) + 5 * y[:, None]
    classifier, start = getattr(db, kind)(random_state=0).fit(batches[0, 0], y), threading.Barrier(2)

    def feed(own):
        start.wait()
        for X in own:
            classifier.partial_fit(X)

    threads = [threading.Thread(target=feed, args=(own,)) for own in batches]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert classifier.health_.index.tolist() == list(range(31))

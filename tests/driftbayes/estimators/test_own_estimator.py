"""The user's estimator when categories arrive, when it is frozen, and when it fails."""

import numpy as np
import pandas as pd
import pytest
from sklearn.compose import make_column_transformer
from sklearn.discriminant_analysis import QuadraticDiscriminantAnalysis
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from sklearn.tree import DecisionTreeClassifier, ExtraTreeClassifier

import driftbayes as db
from driftbayes.inference import accounts

pytestmark = pytest.mark.filterwarnings("ignore::driftbayes.DriftWarning", "ignore::driftbayes.InputWarning")


def batch(rng, rows=120, kinds="", gap=1.5, share=0.5):
    y = (rng.random(rows) < share).astype(int)
    X = pd.DataFrame({"u": rng.normal(size=rows) + gap * y, "v": rng.normal(size=rows)})
    return X.assign(kind=rng.choice(list(kinds), rows)) if kinds else X, y


def one_hot(unknown="ignore"):
    columns = make_column_transformer(
        (OneHotEncoder(handle_unknown=unknown), ["kind"]), remainder="passthrough"
    )
    return make_pipeline(columns, LogisticRegression())


def fitted(own, X, y):
    return db.DriftClassifier(estimator=own, random_state=0).fit(X, y)


def votes(classifier, X):
    state = classifier._steps[-1].state
    return accounts.votes(
        state.follower, classifier._checked(X), 0.0, classifier._own_estimator(state.classes)
    )


@pytest.mark.parametrize("own", [one_hot(), ExtraTreeClassifier(max_depth=4)], ids=["text", "indicators"])
def test_a_new_category_reaches_the_estimator_and_a_checkpoint_resumes_exactly(own, tmp_path):
    rng = np.random.default_rng(0)
    classifier = fitted(own, *batch(rng, kinds="abc"))
    classifier.partial_fit(batch(rng, kinds="abcd")[0]).save(tmp_path / "saved")
    X, y = batch(rng, kinds="abcd")
    found = votes(classifier, X)
    assert not np.allclose(found["estimator"], found["forest"])
    twin = db.load(tmp_path / "saved", estimator=own)
    np.testing.assert_array_equal(twin.update(X, y), classifier.update(X, y))


def test_a_frozen_model_earns_nothing_by_knowing_the_first_batch_by_heart():
    X, y = batch(np.random.default_rng(1), 400, gap=0.0)
    classifier = fitted(FrozenEstimator(DecisionTreeClassifier(random_state=0).fit(X, y)), X, y)
    assert classifier.health_["expected_accuracy"][0] == pytest.approx(0.5, abs=0.075)  # 3 standard errors


def test_a_frozen_model_is_not_corrected_for_rows_that_the_memory_dropped():
    rng = np.random.default_rng(2)
    X, y = batch(rng, 3000, share=0.03)
    model = LogisticRegression().fit(X, y)
    classifier = fitted(FrozenEstimator(model), X, y).partial_fit(*batch(rng, 3000, share=0.03))
    assert classifier._steps[-1].state.follower.pool.learners.memory.ratios[1] < 0.9
    np.testing.assert_allclose(votes(classifier, X[:50])["estimator"], model.predict_proba(X[:50]), atol=1e-8)


@pytest.mark.parametrize("unknown", ["ignore", "error"])
@pytest.mark.parametrize("values", [pd.Categorical([1, 2]), np.array(["A ", "B "]), np.array(["1", "2"])])
def test_a_frozen_model_that_would_not_know_its_categories_is_refused(values, unknown):
    X, y = batch(np.random.default_rng(3), gap=0.0)
    X["kind"] = values[y]
    with pytest.raises(ValueError, match="Categories reach it as text"):
        fitted(FrozenEstimator(one_hot(unknown).fit(X, y)), X, y)
    X["kind"] = X["kind"].astype(str).str.strip().astype("category")
    model = one_hot(unknown).fit(X, y)
    found = votes(fitted(FrozenEstimator(model), X, y), X)
    np.testing.assert_allclose(found["estimator"], model.predict_proba(X), atol=1e-8)


def test_a_failure_in_a_fold_is_excused():
    X, y = batch(np.random.default_rng(4), kinds="abc")
    X.loc[3, "kind"] = "z"
    with pytest.warns(db.DriftWarning, match="Pipeline, could not answer.*unknown categories"):
        classifier = fitted(one_hot("error"), X, y)
    expected = one_hot("error").fit(X, y).predict_proba(X)
    np.testing.assert_allclose(votes(classifier, X)["estimator"], expected, atol=1e-6)


def test_the_forest_stands_in_for_a_refit_that_fails_but_not_for_the_first_fit():
    rng, own = np.random.default_rng(5), QuadraticDiscriminantAnalysis()
    classifier, (X, y) = fitted(own, *batch(rng)), batch(rng)
    y[0] = 2
    with pytest.warns(db.DriftWarning, match="QuadraticDiscriminantAnalysis, could not be fitted"):
        found = votes(classifier.partial_fit(X, y), X)
    np.testing.assert_array_equal(found["estimator"], found["forest"])
    with pytest.raises(ValueError, match="QuadraticDiscriminantAnalysis, could not be fitted"):
        fitted(own, X, y)

"""compare_kernels against fits made by hand."""

import numpy as np
import pytest
from sklearn.metrics import log_loss
from sklearn.model_selection import StratifiedKFold

import driftbayes as db
from driftbayes.models import kernels


def ring(seed=0):
    X = np.random.default_rng(seed).normal(size=(90, 2))
    return X, np.where(np.hypot(*X.T) > 1.2, "out", "in")


@pytest.mark.parametrize("rank_by", ["log_marginal_likelihood", "log_loss", "accuracy"])
def test_the_right_kernel_comes_first_and_an_invalid_one_last(rank_by):
    choices = ["K2", "linear", 25.0 * kernels.Matern(2, 2.5, 2.0)]
    table = db.compare_kernels(*ring(), choices, rank_by=rank_by, learn_kernel=False, inference="laplace")
    assert table.index.tolist() == ["Prod", "linear", "K2"]
    assert "not positive semi-definite" in table.loc["K2", "refused"]
    assert np.isnan(table.loc["K2", "log_loss"])


def test_figures_are_those_of_a_fit_on_the_training_rows():
    X, y = ring()
    split = next(StratifiedKFold(3).split(X, y))
    row = db.compare_kernels(X, y, {"mine": "matern52"}, cv=[split]).loc["mine"]
    fitted = db.GPClassifier("matern52", random_state=0).fit(X[split[0]], y[split[0]])
    assert row["log_marginal_likelihood"] == pytest.approx(fitted.log_marginal_likelihood_)
    assert row["accuracy"] == pytest.approx(fitted.score(X[split[1]], y[split[1]]))
    assert row["log_loss"] == pytest.approx(log_loss(y[split[1]], fitted.predict_proba(X[split[1]])))


def test_unlabelled_rows_and_a_class_of_one_are_never_scored():
    X, y = ring()
    y = np.array([None, "lone", *y[2:]], dtype=object)
    assert db.compare_kernels(X, y, [None], inference="laplace").loc["default", "log_loss"] < 0.7


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kernels": []}, "no kernels"),
        ({"kernels": ["rbf"]}, "Unknown"),
        ({"cv": 1}, "folds"),
        ({"rank_by": "f1"}, "f1"),
    ],
)
def test_bad_arguments_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        db.compare_kernels(*ring(), **options)

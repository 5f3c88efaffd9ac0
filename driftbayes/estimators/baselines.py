"""What a user would try before a Gaussian process, on the same rows, and scores to compare them."""

import warnings
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import StratifiedKFold
from sklearn.preprocessing import StandardScaler

from .gp import GPClassifier

_FOLDS = 3
_SCALES = np.sqrt(np.logspace(-3, 2, 6)).tolist()
"""Multiplying the features by one of these divides the ridge penalty by its square."""


def baseline_probabilities(classifier: GPClassifier, X: Any) -> dict[str, NDArray[np.float64]]:
    """Predict ``X`` by logistic regression and by the class shares, from a classifier's own training rows.

    The regression's ridge penalty is chosen by cross-validation, if every class has a row for each fold.
    """
    pool = classifier._fit.pool
    labels, scaler = pool.labels, StandardScaler().fit(pool.X)
    known, queries = scaler.transform(pool.X), scaler.transform(classifier._inputs(X))

    def predict(scale: float, train: NDArray[np.int64], rows: NDArray[np.float64]) -> NDArray[np.float64]:
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            fitted = LogisticRegression(max_iter=300).fit(
                scale * known[train], labels.codes[train], labels.counts[train]
            )
        probabilities = np.zeros((len(rows), labels.n_classes))
        probabilities[:, fitted.classes_] = fitted.predict_proba(scale * rows)
        return probabilities

    def loss(scale: float) -> float:
        folds = StratifiedKFold(_FOLDS, shuffle=True, random_state=0).split(known, labels.codes)
        truths = [
            predict(scale, train, known[test])[np.arange(len(test)), labels.codes[test]]
            for train, test in folds
        ]
        return -float(np.log(np.concatenate(truths) + 1e-15).sum())

    enough = np.unique(labels.codes, return_counts=True)[1].min() >= _FOLDS
    logistic = predict(min(_SCALES, key=loss) if enough else 1.0, np.arange(len(known)), queries)
    return {"Logistic regression": logistic, "Majority class": np.tile(labels.shares, (len(queries), 1))}


def describe_scores(codes: NDArray[np.int64], probabilities: NDArray[np.float64]) -> dict[str, str]:
    """Return the scores of labelled rows, in words. A code past the classes was not trained on."""
    right = pd.Series(probabilities.argmax(axis=1) == codes)
    scores = {"Accuracy": f"{right.mean():.1%}"}
    if unseen := np.count_nonzero(codes >= probabilities.shape[1]):
        scores["Rows of classes not trained on"] = f"{unseen:,}"
    else:
        truth = np.maximum(probabilities[np.arange(len(codes)), codes], 1e-15)
        scores["Log-loss"] = f"{abs(np.log(truth).mean()):.3f}"
    return scores | {"Balanced accuracy": f"{right.groupby(codes).mean().mean():.1%}"}

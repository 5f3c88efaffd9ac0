"""What a user would do without this library, for ``driftbayes evaluate`` to score beside it."""

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from sklearn.discriminant_analysis import QuadraticDiscriminantAnalysis
from sklearn.ensemble import HistGradientBoostingClassifier, RandomForestClassifier
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from sklearn.naive_bayes import GaussianNB
from sklearn.neighbors import KNeighborsClassifier

from driftbayes.estimators.inputs import Scaling

STATIC, STANDARDISED = "static", "standardised batches"
REFITTED, SUPERVISED = "refitted on labels so far", "supervised on previous batch"

_NEIGHBOURS = 15
_MOST_ROWS = 10_000  # the latest labelled ones, to which the refitted baselines are fitted
_WORTH_REFITTING = 0.02  # new labels, as a share of those
_FARTHEST = 1e6  # standard deviations; a forest works in single precision

type Matrix = NDArray[np.float64]
type Forecast = tuple[Matrix, list[Any]]
"""Probabilities of shape (rows, classes), and the classes."""
type Models = dict[str, Callable[[Matrix], Forecast]]


class Baselines:
    """Start from the first batch. With ``refit``, more labels are to come."""

    def __init__(self, X: Matrix, labels: Any, *, refit: bool, seed: int) -> None:
        known = ~pd.isna(labels)
        self._X, self._labels, self._waiting, self._seed = X[known], labels[known], 0, seed
        usual, local = _usual(self._X, self._labels, seed), _local(self._X, self._labels)
        self._models = {
            STATIC: usual | local,
            STANDARDISED: _usual(_standardised(X)[known], self._labels, seed),
            REFITTED: usual if refit else {},
            SUPERVISED: local,
        }

    def forecasts(self, X: Matrix) -> dict[str, Forecast]:
        """Return each baseline's answers for a batch, by its name."""
        return {
            f"{name}, {training}": predict(_standardised(X) if training == STANDARDISED else X)
            for training, models in self._models.items()
            for name, predict in models.items()
        }

    def add_labels(self, X: Matrix, labels: Any) -> None:
        """Take the labels that the classifier has just been given."""
        known = ~pd.isna(labels)
        self._X = np.vstack([self._X, X[known]])[-_MOST_ROWS:]
        self._labels = np.concatenate([self._labels, labels[known]])[-_MOST_ROWS:]
        self._waiting += int(known.sum())
        if self._waiting >= _WORTH_REFITTING * len(self._X) and len(set(self._labels)) > 1:
            self._models[REFITTED], self._waiting = _usual(self._X, self._labels, self._seed), 0

    def supervise(self, X: Matrix, labels: Any) -> None:
        """Take all the labels of a batch that has been scored, which the classifier may never see."""
        self._models[SUPERVISED] = _local(X, labels)


def _standardised(X: Matrix) -> Matrix:
    table = pd.DataFrame(Scaling.of(X)(X))
    return (table - table.clip(-50, 50).mean()).to_numpy()  # by the mean, as a StandardScaler would


def _prepared(X: Matrix) -> Callable[[Matrix], Matrix]:
    scaling = Scaling.of(X)
    return lambda new: np.clip(np.nan_to_num(scaling(new)), -_FARTHEST, _FARTHEST)


def _usual(X: Matrix, labels: Any, seed: int) -> Models:
    """Fit logistic regression, a random forest and gradient boosting."""
    prepare, (codes, classes) = _prepared(X), pd.factorize(labels)

    def fitted(model: Any) -> Callable[[Matrix], Forecast]:
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            model.fit(prepare(X), codes)
        return lambda new: (model.predict_proba(prepare(new)), classes.tolist())

    forest = RandomForestClassifier(100, random_state=seed % 2**32)
    leaf = int(np.clip(len(X) // (4 * len(classes)), 1, 20))  # with the usual 20, a few rows are never split
    boosting = HistGradientBoostingClassifier(
        max_iter=50, max_leaf_nodes=15, min_samples_leaf=leaf, early_stopping=False, random_state=seed % 2**32
    )
    models = {"Logistic": LogisticRegression(max_iter=200), "Forest": forest, "Boosting": boosting}
    return {name: fitted(model) for name, model in models.items()}


def _local(X: Matrix, labels: Any) -> Models:
    """Fit one Gaussian for each class, and nearest neighbours."""
    prepare, (codes, distinct) = _prepared(X), pd.factorize(labels)
    classes, X = distinct.tolist(), prepare(X)
    spreads = [np.ptp(X[codes == code], axis=0).max() for code in range(len(classes))]
    if len(classes) > 1 and np.bincount(codes).min() > X.shape[1] and min(spreads) > 1e-3:
        gaussian = QuadraticDiscriminantAnalysis(solver="eigen", shrinkage=1e-3, tol=0).fit(X, codes)
    else:  # too few rows for a full covariance
        gaussian = GaussianNB().fit(X, codes)
        gaussian.var_ += 1e-3
    k = int(np.clip(len(X) // (2 * len(classes)), 1, _NEIGHBOURS))  # few enough for any class to win the vote
    neighbours = KNeighborsClassifier(k).fit(X, codes)

    def by_neighbours(new: Matrix) -> Forecast:
        votes = k * neighbours.predict_proba(prepare(new))
        return (votes + 1 / len(classes)) / (k + 1), classes  # one more vote, shared, so that none is certain

    return {"Gaussian": lambda new: (gaussian.predict_proba(prepare(new)), classes), "k-NN": by_neighbours}

"""Scoring a classifier on a labelled stream whose labels it is not shown, beside two baselines."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from sklearn.discriminant_analysis import QuadraticDiscriminantAnalysis
from sklearn.naive_bayes import GaussianNB
from sklearn.neighbors import KNeighborsClassifier

from driftbayes.estimators.inputs import Scaling
from driftbayes.tables import Chunk, TableError

from .feeder import naming_the_rows
from .steps import Clock, TimeStep

BEFORE, AFTER = "before update", "after update"
STATIC, SUPERVISED = "static", "supervised on previous batch"
SMALLEST_PROBABILITY = 1e-6
"""Log-loss takes this for any smaller probability, so that one certain mistake does not make it infinite."""

_NEIGHBOURS = 15

type Forecast = tuple[NDArray[np.float64], list[Any]]
"""Probabilities of shape (rows, classes), and the classes."""


def score_steps(
    classifier: Any,
    steps: Iterable[TimeStep],
    clock: Clock,
    name: str,
    *,
    delay: int,
    fraction: float,
    seed: int,
) -> Iterator[dict[str, Any]]:
    """Yield the accuracy and the log-loss of each classifier, at each step after the first.

    The classifier starts with all of the first step's labels. A random ``fraction`` of each later step's
    labels reaches it ``delay`` steps after that step has been scored, so no row is scored by a classifier
    that has seen its label. Rows without a label in the file are absorbed, but not scored.
    """
    rng = np.random.default_rng(seed)
    on_the_way: deque[NDArray[np.object_]] = deque()
    baselines: dict[str, dict[str, Callable[[Chunk], Forecast]]] = {}
    for index, (rows, moment) in enumerate(steps):
        clock, dt = clock.advance(moment)
        labelled = ~pd.isna(rows.labels)
        with naming_the_rows(rows, name, first=index == 0):
            if index == 0:
                classifier.fit(rows.frame, rows.labels)
                baselines = dict.fromkeys([STATIC, SUPERVISED], _fit_baselines(rows[labelled]))
                continue
            classes = classifier.classes_.tolist()
            forecasts = {
                (type(classifier).__name__, BEFORE): (classifier.predict_proba(rows.X, dt), classes),
                (type(classifier).__name__, AFTER): (classifier.update(rows.X, None, dt), classes),
            }
            on_the_way.append(np.where(rng.random(len(rows)) < fraction, rows.labels, np.array(None)))
            if len(on_the_way) > delay and not pd.isna(arrived := on_the_way.popleft()).all():
                classifier.add_labels(arrived, step=index - delay)
        if not labelled.any():
            continue
        for training, models in baselines.items():
            forecasts |= {
                (f"{model}, {training}", BEFORE): predict(rows) for model, predict in models.items()
            }
        for (model, when), (probabilities, classes) in forecasts.items():
            scores = _score(probabilities[labelled], classes, rows.labels[labelled])
            yield {"step": index, "classifier": model, "scored": when, "rows": int(labelled.sum())} | scores
        baselines[SUPERVISED] = _fit_baselines(rows[labelled])


def overall(scores: pd.DataFrame, name: str) -> pd.DataFrame:
    """Average the steps' ``accuracy`` and ``log_loss`` over their rows, for each classifier."""
    if scores.empty:
        raise TableError(
            f"{name} has no labelled rows after its first step, so there is nothing to score. "
            "evaluate needs the true labels; if the steps are too long, shorten them with --batch-size."
        )
    totals = scores[["accuracy", "log_loss"]].mul(scores["rows"], axis=0).assign(rows=scores["rows"])
    sums = totals.groupby([scores["classifier"], scores["scored"]], sort=False).sum()
    return sums[["accuracy", "log_loss"]].div(sums["rows"], axis=0).assign(rows=sums["rows"]).reset_index()


def _score(probabilities: NDArray[np.float64], classes: list[Any], labels: Any) -> dict[str, float]:
    truth = pd.Index(classes, dtype=object).get_indexer(labels)  # -1 for a class that the model has not met
    given = np.where(truth >= 0, probabilities[np.arange(len(truth)), truth], 0.0)
    return {
        "accuracy": float(np.mean(probabilities.argmax(axis=1) == truth)),
        "log_loss": float(-np.log(np.maximum(given, SMALLEST_PROBABILITY)).mean()),
    }


def _fit_baselines(rows: Chunk) -> dict[str, Callable[[Chunk], Forecast]]:
    """Fit one Gaussian for each class, and nearest neighbours, to standardised rows."""
    scaling = Scaling.of(rows.X)
    codes, distinct = pd.factorize(rows.labels)
    classes, X = distinct.tolist(), np.nan_to_num(scaling(rows.X))
    spreads = [np.ptp(X[codes == code], axis=0).max() for code in range(len(classes))]
    if len(classes) > 1 and np.bincount(codes).min() > X.shape[1] and min(spreads) > 1e-3:
        gaussian = QuadraticDiscriminantAnalysis(solver="eigen", shrinkage=1e-3, tol=0).fit(X, codes)
    else:  # too few rows for a full covariance
        gaussian = GaussianNB().fit(X, codes)
        gaussian.var_ += 1e-3
    k = int(np.clip(len(X) // (2 * len(classes)), 1, _NEIGHBOURS))  # few enough for any class to win the vote
    neighbours = KNeighborsClassifier(k).fit(X, codes)

    def by_gaussians(new: Chunk) -> Forecast:
        return gaussian.predict_proba(np.nan_to_num(scaling(new.X))), classes

    def by_neighbours(new: Chunk) -> Forecast:
        votes = k * neighbours.predict_proba(np.nan_to_num(scaling(new.X)))
        return (votes + 1 / len(classes)) / (k + 1), classes  # one more vote, shared, so that none is certain

    return {"Gaussian": by_gaussians, "k-NN": by_neighbours}

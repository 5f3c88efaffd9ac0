"""Scoring a classifier on a labelled stream whose labels it is not shown, beside the baselines."""

import warnings
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from driftbayes.estimators.columns import InputWarning
from driftbayes.estimators.inputs import check_features, encoding_of
from driftbayes.tables import TableError

from .baselines import STANDARDISED, Baselines, Matrix
from .feeder import naming_the_rows
from .steps import Clock, TimeStep

BEFORE, AFTER, SEEN = "before update", "after update", "features seen"
BY_CLASS = "by_class"
"""A step's right answers and rows in each class, from which :func:`overall` finds the recalls."""
SMALLEST_PROBABILITY = 1e-6
"""Log-loss takes this for any smaller probability, so that one certain mistake does not make it infinite."""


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
    """Yield the scores of each classifier, at each step after the first.

    The classifier starts with all of the first step's labels. A random ``fraction`` of each later step's
    labels reaches it ``delay`` steps after that step has been scored, so no row is scored by a classifier
    that has seen its label. Rows without a label in the file are absorbed, but not scored.
    """
    rng = np.random.default_rng(seed)
    on_the_way: deque[tuple[Matrix, NDArray[np.object_]]] = deque()
    for index, (rows, moment) in enumerate(steps):
        clock, dt = clock.advance(moment)
        labelled, frame = ~pd.isna(rows.labels), rows.frame
        with naming_the_rows(rows, name, first=index == 0):
            if index == 0:
                X = _matrix(classifier.fit(frame, rows.labels), frame)
                baselines = Baselines(X, rows.labels, refit=fraction > 0, seed=seed)
                continue
            classes = classifier.classes_.tolist()
            forecasts = {
                (type(classifier).__name__, BEFORE): (classifier.predict_proba(frame, dt), classes),
                (type(classifier).__name__, AFTER): (classifier.update(frame, None, dt), classes),
            }
            X = _matrix(classifier, frame)
            if labelled.any():
                forecasts |= {
                    (model, SEEN if model.endswith(STANDARDISED) else BEFORE): forecast
                    for model, forecast in baselines.forecasts(X).items()
                }
                baselines.supervise(X[labelled], rows.labels[labelled])
            on_the_way.append((X, np.where(rng.random(len(rows)) < fraction, rows.labels, np.array(None))))
            if len(on_the_way) > delay and not pd.isna((arrived := on_the_way.popleft())[1]).all():
                classifier.add_labels(arrived[1], step=index - delay)
                baselines.add_labels(*arrived)
        for (model, when), (probabilities, classes) in forecasts.items() if labelled.any() else ():
            scores = _score(probabilities[labelled], classes, rows.labels[labelled])
            yield {"step": index, "classifier": model, "scored": when, "rows": int(labelled.sum())} | scores


def overall(scores: pd.DataFrame, name: str) -> pd.DataFrame:
    """Pool the steps' scores over their rows, for each classifier."""
    if scores.empty:
        raise TableError(
            f"{name} has no labelled rows after its first step, so there is nothing to score. "
            "evaluate needs the true labels; if the steps are too long, shorten them with --batch-size."
        )
    summary = []
    for (model, when), own in scores.groupby(["classifier", "scored"], sort=False):
        means = own[["accuracy", "log_loss", "confidence_gap"]].apply(np.average, weights=own["rows"])
        by_class = pd.concat(own[BY_CLASS].tolist()).groupby(level=0, sort=False).sum()
        summary.append(
            {
                "classifier": model,
                "scored": when,
                "rows": own["rows"].sum(),
                **means,
                "balanced_accuracy": _balanced(by_class),
                BY_CLASS: by_class,
            }
        )
    return pd.DataFrame(summary)


def with_recalls(scores: pd.DataFrame) -> pd.DataFrame:
    """Replace the counts by class with a column ``recall_<class>`` for each."""
    recalls = pd.DataFrame([(counts["right"] / counts["rows"]).to_dict() for counts in scores[BY_CLASS]])
    recalls = recalls[sorted(recalls.columns, key=str)].add_prefix("recall_")
    return scores.drop(columns=BY_CLASS).join(recalls)


def _matrix(classifier: Any, frame: pd.DataFrame) -> Matrix:
    """Return the features as the classifier sees them, with categories as indicators."""
    with warnings.catch_warnings(action="ignore", category=InputWarning):  # it has given them already
        return check_features(classifier, frame)[:, : encoding_of(classifier).width]


def _score(probabilities: Matrix, classes: list[Any], labels: Any) -> dict[str, Any]:
    truth = pd.Index(classes, dtype=object).get_indexer(labels)  # -1 for a class that the model has not met
    given = np.where(truth >= 0, probabilities[np.arange(len(truth)), truth], 0.0)
    right, (codes, present) = probabilities.argmax(axis=1) == truth, pd.factorize(labels)
    counts = {"right": np.bincount(codes, right), "rows": np.bincount(codes)}
    by_class = pd.DataFrame(counts, index=pd.Index(present, dtype=object))
    return {
        "accuracy": float(right.mean()),
        "log_loss": float(-np.log(np.maximum(given, SMALLEST_PROBABILITY)).mean()),
        "balanced_accuracy": _balanced(by_class),
        "confidence_gap": float(probabilities.max(axis=1).mean() - right.mean()),
        BY_CLASS: by_class,
    }


def _balanced(by_class: pd.DataFrame) -> float:
    return float((by_class["right"] / by_class["rows"]).mean())

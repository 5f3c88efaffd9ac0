"""DriftClassifier on the public streams: the first batch is labelled, and every later row is scored.

python benchmarks/drift_streams.py DATA_FOLDER accuracy     # beside the baselines
python benchmarks/drift_streams.py DATA_FOLDER robustness   # other seeds and batch sizes
"""

import argparse
import warnings
from itertools import pairwise
from pathlib import Path

import numpy as np
from markdown_table import print_table
from public_streams import read_stream, stream_names
from sklearn.discriminant_analysis import QuadraticDiscriminantAnalysis
from sklearn.naive_bayes import GaussianNB
from sklearn.neighbors import KNeighborsClassifier
from sklearn.preprocessing import StandardScaler

import driftbayes as db

FLOOR = 1e-6  # on a probability in the log-loss


def follow(classifier, X, y):
    """Return the probabilities before and after each update, and the true classes' positions."""
    classifier.fit(X[0], y[0])
    before, after = zip(
        *[(classifier.predict_proba(rows), classifier.update(rows)) for rows in X[1:]], strict=True
    )
    return np.vstack(before), np.vstack(after), np.searchsorted(classifier.classes_, np.concatenate(y[1:]))


def accuracy(probabilities, truth):
    return 100 * np.mean(probabilities.argmax(axis=1) == truth)


def log_loss(probabilities, truth):
    return -np.log(np.maximum(probabilities[np.arange(len(truth)), truth], FLOOR)).mean()


def calibration_error(probabilities, truth):
    """Return the mean gap, in points, between confidence and accuracy over ten bins of confidence."""
    confidence, right = probabilities.max(axis=1), probabilities.argmax(axis=1) == truth
    bins = np.minimum(10 * confidence, 9).astype(int)
    return 100 * np.abs(np.bincount(bins, weights=confidence - right)).sum() / len(truth)


def standardised(X):
    return list(map(StandardScaler().fit(X[0]).transform, X))


def gaussian():
    return QuadraticDiscriminantAnalysis(solver="eigen", shrinkage=1e-3, tol=0)


def best_static(X, y):
    first, *later = standardised(X)
    models = GaussianNB(), gaussian(), KNeighborsClassifier(1)
    return 100 * max(
        model.fit(first, y[0]).score(np.vstack(later), np.concatenate(y[1:])) for model in models
    )


def best_supervised(X, y):
    """Return the best accuracy of a classifier that is refitted to each previous batch, with its labels."""
    batches, truth = list(zip(standardised(X), y, strict=True)), np.concatenate(y[1:])
    return 100 * max(
        np.mean(np.concatenate([model.fit(*old).predict(new[0]) for old, new in pairwise(batches)]) == truth)
        for model in (gaussian(), KNeighborsClassifier(15))
    )


def accuracy_row(folder, name):
    X, y = read_stream(folder, name)
    classifier = db.DriftClassifier(random_state=0)
    before, after, truth = follow(classifier, X, y)
    paper = follow(db.KalmanParticleClassifier(random_state=0), X, y)[1]
    return {
        "Stream": name,
        "After": f"{accuracy(after, truth):.2f}",
        "Before": f"{accuracy(before, truth):.2f}",
        "Static": f"{best_static(X, y):.1f}",
        "Supervised": f"{best_supervised(X, y):.1f}",
        "First paper": f"{accuracy(paper, truth):.1f}",
        "Log-loss": ", ".join(f"{log_loss(answers, truth):.3f}" for answers in (after, before)),
        "Calibration": ", ".join(f"{calibration_error(answers, truth):.1f}" for answers in (after, before)),
        "Steps with a warning": f"{np.mean(classifier.health_['warning'] != ''):.0%}",
    }


def robustness_row(folder, name):
    def score(stream, seed=0):
        return f"{accuracy(*follow(db.DriftClassifier(random_state=seed), *stream)[1:]):.2f}"

    def resized(factor):
        stream = read_stream(folder, name, factor)
        return "" if name == "GasDrift8" else f"{score(stream)} ({best_static(*stream):.1f})"

    return {
        "Stream": name,
        "Seeds 1 and 2": ", ".join(score(read_stream(folder, name), seed) for seed in (1, 2)),
        "Half-size batches (static)": resized(0.5),
        "Double-size batches (static)": resized(2),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("table", choices=["accuracy", "robustness"])
    parser.add_argument("--streams", nargs="+")
    options = parser.parse_args()
    warnings.simplefilter("ignore", db.DriftWarning)
    row = accuracy_row if options.table == "accuracy" else robustness_row
    print_table(row(options.folder, name) for name in options.streams or stream_names(options.folder))


if __name__ == "__main__":
    main()

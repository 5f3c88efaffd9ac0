"""DriftGPClassifier beside river's adaptive trees, predicting each batch before its labels arrive.

    python -m pip install river
    python benchmarks/drift_gp_streams.py DATA_FOLDER [--methods gp tree forest] [--fractions 1 0.05]

The first batch is fully labelled and is not scored. Of each later batch, every method is shown the same
random share of the labels. Speed counts prediction and learning together, in CPU time.
"""

import argparse
import time
import warnings
from pathlib import Path

import numpy as np
from public_streams import read_stream

import driftbayes as db

STREAMS = ["GEARS_2C_2D", "FG_2C_2D", "NOAA", "Electricity"]
FLOOR = 1e-3  # on a probability in the log-loss, since a tree's leaf can give exactly 0


class RiverBatches:
    """Gives one of river's row-by-row learners the batch methods of this library."""

    def __init__(self, learner):
        self.learner = learner

    def fit(self, X, y):
        self.classes_ = np.unique(y)
        return self.partial_fit(X, y)

    def partial_fit(self, X, y):
        for row, label in zip(X.tolist(), y.tolist(), strict=True):
            if not np.isnan(label):
                self.learner.learn_one(dict(enumerate(row)), int(label))
        return self

    def predict_proba(self, X):
        answers = [self.learner.predict_proba_one(dict(enumerate(row))) for row in X.tolist()]
        return np.array([[answer.get(label, 0.0) for label in self.classes_] for answer in answers])


def make(method, seed):
    if method == "gp":
        return db.DriftGPClassifier(random_state=seed)
    from river import forest, tree

    kinds = {"tree": tree.HoeffdingAdaptiveTreeClassifier, "forest": forest.ARFClassifier}
    return RiverBatches(kinds[method](seed=seed))


def score(classifier, X, y, fraction, seed):
    """Return accuracy in percent, log-loss, and rows per CPU second."""
    rng = np.random.default_rng(seed)
    right, loss, start = 0, 0.0, time.process_time()
    classifier.fit(X[0], y[0])
    for rows, labels in zip(X[1:], y[1:], strict=True):
        probabilities = classifier.predict_proba(rows)
        right += (classifier.classes_[probabilities.argmax(axis=1)] == labels).sum()
        of_truth = (probabilities * (labels[:, None] == classifier.classes_)).sum(axis=1)
        loss -= np.log(np.maximum(of_truth, FLOOR)).sum()
        classifier.partial_fit(rows, np.where(rng.random(len(rows)) < fraction, labels, np.nan))
    scored = sum(map(len, y[1:]))
    return 100 * right / scored, loss / scored, (scored + len(y[0])) / (time.process_time() - start)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--streams", nargs="+", default=STREAMS)
    parser.add_argument("--methods", nargs="+", default=["gp", "tree", "forest"])
    parser.add_argument("--fractions", nargs="+", type=float, default=[1.0, 0.05])
    parser.add_argument("--batches", type=int, help="stop after this many")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    warnings.simplefilter("ignore", db.DriftWarning)

    print("| Stream | Labels | Method | Accuracy | Log-loss | Rows per second |\n" + "|---" * 6 + "|")
    for name in options.streams:
        X, y = (batches[: options.batches] for batches in read_stream(options.folder, name))
        for method in options.methods:  # imports and compilation are not timed
            make(method, 0).fit(X[0][:2], np.arange(2)).partial_fit(X[0][:2], np.arange(2))
        for fraction in options.fractions:
            for method in options.methods:
                accuracy, loss, speed = score(make(method, options.seed), X, y, fraction, options.seed)
                print(
                    f"| {name} | {fraction:.0%} | {method} | {accuracy:.2f} | {loss:.3f} | {speed:,.0f} |",
                    flush=True,
                )


if __name__ == "__main__":
    main()

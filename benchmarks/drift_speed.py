"""The drift classifiers' speed beside self-training GaussianNB, and how time and memory grow.

    python benchmarks/drift_speed.py DATA_FOLDER

Everything is warm, and the first batch's fit is not timed. A speed is the median of seven interleaved runs.
"""

import argparse
import time
import tracemalloc
import warnings
from itertools import cycle, islice
from pathlib import Path

import numpy as np
from markdown_table import print_table
from public_streams import read_stream
from sklearn.naive_bayes import GaussianNB

import driftbayes as db

PINNED = {
    "covariance": "diagonal",
    "components": 1,
    "tail_df": np.inf,
    "mean_drift": 0.25,
    "velocity_drift": 0,
    "variance_drift": 0.06,
    "share_drift": 0,
    "common_drift": 0,
}


class SelfTraining(GaussianNB):
    def update(self, X):
        self.partial_fit(X, self.classes_[self.predict_proba(X).argmax(axis=1)])


METHODS = {
    "Self-training `GaussianNB`": SelfTraining,
    "`DriftClassifier`, all pinned": lambda: db.DriftClassifier(random_state=0, **PINNED),
    "`DriftClassifier`": lambda: db.DriftClassifier(random_state=0),
    "`KalmanParticleClassifier`": lambda: db.KalmanParticleClassifier(random_state=0),
}


def seconds(classifier, X, y, batches):
    classifier.fit(X, y)
    began = time.perf_counter()
    for batch in batches:
        classifier.update(batch)
    return time.perf_counter() - began


def speed(folder):
    X, y = read_stream(folder, "UG_2C_2D")
    times = np.array([[seconds(make(), X[0], y[0], X[1:]) for make in METHODS.values()] for _ in range(8)])[
        1:
    ]
    for name, own in zip(METHODS, times.T, strict=True):
        rate = sum(map(len, X[1:])) / np.median(own)
        yield {
            "Method": name,
            "Rows per second": f"{rate:,.0f}",
            "Ratio": f"{np.median(times[:, 0] / own):.2f}",
        }


def growth():
    """Go round one circle again and again. ``history`` is small, so that both lengths fill it."""

    def run(kind, steps, rows):
        stream = db.simulate.rotating(steps=101, rows_per_class=rows // 2, rotation=2 * np.pi, random_seed=0)
        start = kind(history=50, random_state=0), stream.X[0], stream.y[0]
        took = seconds(*start, islice(cycle(stream.X[1:]), steps))
        tracemalloc.start()
        seconds(*start, islice(cycle(stream.X[1:]), steps))
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return np.array([took, peak])

    for kind, rows in ((db.DriftClassifier, 1000), (db.KalmanParticleClassifier, 200)):
        base, longer, larger = run(kind, 100, rows), run(kind, 1000, rows), run(kind, 100, 10 * rows)
        yield {
            "Classifier": f"`{kind.__name__}`",
            "100 batches": f"{rows:,} rows each: {base[0]:.2f} s, {base[1] / 1e6:.2f} MB",
            "Ten times the batches": "time x{:.1f}, memory x{:.2f}".format(*longer / base),
            "Ten times the rows in each": f"time x{larger[0] / base[0]:.1f}",
        }


def width():
    rng = np.random.default_rng(0)
    for features in (8, 32, 128):
        y = np.arange(1000) % 4
        centres = rng.normal(size=(4, features))
        mixing = np.eye(features) + rng.normal(size=(features, features)) / features**0.5
        X = [(centres[y] + 0.05 * step + rng.normal(size=(1000, features))) @ mixing for step in range(11)]
        began = time.perf_counter()
        updates = seconds(db.DriftClassifier(random_state=0), X[0], y, X[1:])
        first = time.perf_counter() - began - updates
        yield {"Features": features, "`fit`, s": f"{first:.2f}", "`update`, s": f"{updates / 10:.3f}"}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", type=Path)
    warnings.simplefilter("ignore", db.DriftWarning)
    for table in (speed(parser.parse_args().folder), growth(), width()):
        print_table(table)

"""GPClassifier beside cross-validated logistic regression, a random forest and boosting, on real tables.

Each table is a CSV file, perhaps compressed, with the columns ``fold``, the features, and ``label``. Every
fold is predicted from the others. GPClassifier gets text columns as they are, and its peers get indicators.
"""

import argparse
import time
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from markdown_table import print_table
from sklearn.ensemble import HistGradientBoostingClassifier, RandomForestClassifier
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegressionCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import driftbayes as db

METHODS = {
    "GP": lambda seed: db.GPClassifier(random_state=seed),
    "Logistic": lambda seed: make_pipeline(
        SimpleImputer(),
        StandardScaler(),
        LogisticRegressionCV(Cs=np.logspace(-3, 2, 6), cv=3, scoring="neg_log_loss"),
    ),
    "Forest": lambda seed: make_pipeline(SimpleImputer(), RandomForestClassifier(100, random_state=seed)),
    "Boosting": lambda seed: HistGradientBoostingClassifier(
        max_iter=50, max_leaf_nodes=15, early_stopping=False, random_state=seed
    ),
}


def evaluate(method, table, seed):
    """Return accuracy, log-loss and confidence less accuracy, then the slowest fit, and the fitted models."""
    X, y = table.drop(columns=["fold", "label"]), np.unique(table["label"], return_inverse=True)[1]
    X = X if method == "GP" else pd.get_dummies(X).to_numpy(float)
    probabilities, seconds, models = np.zeros((len(y), y.max() + 1)), [], []
    for test in (table["fold"].to_numpy() == fold for fold in np.unique(table["fold"])):
        began = time.process_time()
        models.append(METHODS[method](seed).fit(X[~test], y[~test]))
        seconds.append(time.process_time() - began)
        probabilities[np.ix_(test, models[-1].classes_)] = models[-1].predict_proba(X[test])
    accuracy = np.mean(probabilities.argmax(axis=1) == y)
    loss = -np.log(np.maximum(probabilities[np.arange(len(y)), y], 1e-6)).mean()
    return (100 * accuracy, loss, 100 * (probabilities.max(axis=1).mean() - accuracy)), max(seconds), models


def rows(paths, methods, seeds):
    for path in paths:
        table = pd.read_csv(path)
        row = {"Table": path.name.split(".")[0], "Rows x columns": f"{len(table):,} x {table.shape[1] - 2:,}"}
        for method in methods:
            runs = [evaluate(method, table, seed) for seed in (seeds if method == "GP" else seeds[:1])]
            scores, seconds, models = zip(*runs, strict=True)
            accuracy, loss, gap = np.mean(scores, axis=0)
            row[method] = f"{accuracy:.1f}, {loss:.3f}"
            if method == "GP":
                weights = pd.concat([one.members_["weight"] for run in models for one in run], axis=1)
                weights = weights.reindex(list(db.models.MEMBERS)).fillna(0).mean(axis=1)
                ours = {
                    "Worst seed": f"{np.min(scores, axis=0)[0]:.1f}",
                    "Over-confidence": f"{gap:+.1f}",
                    "Weights": " / ".join(f"{100 * weight:.0f}" for weight in weights),
                    "Slowest fit": f"{max(seconds):.1f} s",
                }
        yield row | (ours if "GP" in methods else {})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="holds the tables")
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0], help="the peers use only the first")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    METHODS["GP"](0).fit(np.random.default_rng(0).normal(size=(30, 30)), np.arange(30) % 3)  # the start-up
    print_table(rows(sorted(arguments.folder.glob("*.csv*")), arguments.methods, arguments.seeds))

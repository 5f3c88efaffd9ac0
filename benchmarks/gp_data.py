"""The problems behind the Gaussian-process benchmarks. Each gives X_train, X_test, y_train, y_test."""

from pathlib import Path

import numpy as np
from sklearn import datasets
from sklearn.model_selection import train_test_split

# name: rows, features, informative, redundant
SYNTHETIC = {
    "paper200": (200, 1000, 3, 20),
    "paper1000": (1000, 1000, 3, 20),
    "ten": (500, 1000, 10, 0),
    "long": (62_500, 10, 6, 2),
}
NAMES = (*SYNTHETIC, "xor", "khan", "iris", "wine", "digits")


def oloyede(n_rows, seed, n_features=1000, n_informative=3, n_redundant=20):
    """Return data from the generator of Oloyede (2018), and which of its columns are relevant."""
    options = {
        "n_informative": n_informative,
        "n_redundant": n_redundant,
        "n_classes": 3,
        "random_state": seed,
    }
    X, y = datasets.make_classification(n_rows, n_features, **options)
    # The same seed without the final shuffle gives the same columns, with the relevant ones first.
    ordered, _ = datasets.make_classification(n_rows, n_features, shuffle=False, **options)
    relevant = np.isin(X.max(axis=0), ordered[:, : n_informative + n_redundant].max(axis=0))
    return X, y, relevant


def load(name, seed, folder=None, relevant_only=False):
    """Return one split of a problem. ``folder`` holds ``khan/khan_train.csv.gz`` and its test twin."""
    if name == "khan":
        if folder is None:
            raise SystemExit("Khan's tumours need --data.")
        train, test = (
            np.loadtxt(Path(folder, "khan", f"khan_{part}.csv.gz"), delimiter=",", skiprows=1)
            for part in ("train", "test")
        )
        return train[:, :-1], test[:, :-1], train[:, -1].astype(int), test[:, -1].astype(int)
    if name in SYNTHETIC:
        n_rows, *shape = SYNTHETIC[name]
        X, y, relevant = oloyede(n_rows, seed, *shape)
    elif name == "xor":
        X = np.random.default_rng(seed).normal(size=(400, 50))
        y, relevant = (X[:, 0] * X[:, 1] > 0).astype(int), np.arange(50) < 2
    else:
        X, y = getattr(datasets, f"load_{name}")(return_X_y=True)
        return train_test_split(X, y, test_size=0.3, random_state=seed, stratify=y)
    return train_test_split(X[:, relevant] if relevant_only else X, y, test_size=0.2, random_state=1)

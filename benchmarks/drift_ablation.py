"""What each part of DriftClassifier is worth.

python benchmarks/drift_ablation.py DATA accounts    # without each account; choices with a stream left out
python benchmarks/drift_ablation.py DATA tracker     # without each of the tracker's mechanisms

The accounts' answers hardly depend on their weights, so each stream is run once and then weighed afresh.
"""

import argparse
import warnings
from itertools import combinations, product
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pandas as pd
from drift_real import NEEDS_LABELS, SHARES, marks, summary
from markdown_table import print_table
from public_streams import arrivals, read_batches, real_names

import driftbayes as db
from driftbayes.inference import accounts, mixture

GRID = {"ROW_POWER": (1.0, 2.5, 4.0), "HELD_OUT_POWER": (0.0, 2.0), "HEDGE": (0.0, 2.0)}
OPTIONAL = [name for name in accounts.constants.ACCOUNTS if name != "estimator"]
MECHANISMS = {
    "Changes of drift scale": {"GRID_MOVES": 0},
    "Shocks and new shares": {"SHOCK_COST": 1e9},
    "Splits": {"SPLIT_COST": 1e9},
    "Changes of shape": {"RESHAPE_COST": 1e9},
    "Rival structures": {"RIVAL_STRUCTURES": 0},
    "The penalty on components": {"COMPONENT_PENALTY": 0.0},
    "The penalty on drifting shares": {"SHARE_PENALTY": 0.0},
}


def heavy_tailed_moons():
    """Two curved classes that turn, with stray rows: the tracker is doubted here, and right."""
    rng, batches = np.random.default_rng(0), []
    for angle in 0.15 * np.arange(16):
        y, along = rng.integers(2, size=300), rng.uniform(0, np.pi, 300)
        X = np.c_[np.cos(along) - 0.5, np.sin(along) - 0.25] * (1 - 2 * y[:, None])
        X += rng.normal(size=X.shape) * np.where(rng.random((300, 1)) < 0.06, 0.6, 0.12)
        batches.append((X @ [[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]], y))
    return batches


def changing_shape(stray, correlation):
    """Two round classes that gain a share of stray rows, or opposite correlations."""
    rng, batches = np.random.default_rng(0), []
    for progress in np.linspace(0, 1, 40):
        y, X = rng.integers(2, size=300), rng.normal(size=(300, 3))
        lean = progress * correlation * (2 * y - 1)
        X[:, 1] = lean * X[:, 0] + np.sqrt(1 - lean**2) * X[:, 1]
        X *= np.where(rng.random((300, 1)) < progress * stray, 5, 1)
        batches.append((X + y[:, None] * [2.5, 0, 0] + 4 * progress, y))
    return batches


def changing_shares(batches):
    """Real rows of two classes, drawn so that nothing changes but the shares."""
    rng, (X, y) = np.random.default_rng(0), map(np.concatenate, zip(*batches[:20], strict=True))
    chances = [
        np.where(y, s / y.sum(), (1 - s) / (1 - y).sum()) for s in (0.5, 0.5, 0.2, 0.1, 0.3, 0.8, 0.9, 0.1)
    ]
    return [(X[rows], y[rows]) for rows in (rng.choice(len(y), 400, replace=False, p=p) for p in chances)]


def recorded(batches, share):
    """Return each step's answers by account, the scores so far, its labels, and which of those arrive."""
    classifier, steps = db.DriftClassifier(random_state=0).fit(*batches[0]), []
    for (X, y), given in zip(batches[1:], arrivals(batches, share), strict=True):
        state = classifier.partial_fit(X)._steps[-1].state
        votes = accounts.votes(state.follower, X, 0.0, None)
        steps.append(
            (votes, state.follower.pool.scores, state.tracker.rigid, np.array(state.classes), y, given)
        )
        if len(given):
            classifier.add_labels(y[given], rows=given)
    return steps


def weighed(steps, without=(), **constants):
    """Score the recorded answers, stacking them afresh."""
    scores, found = accounts.Scores.none(), []
    with patch.dict(vars(accounts.constants), constants):
        for answers, past, rigid, classes, y, given in steps:
            votes = {name: vote for name, vote in answers.items() if name not in without}
            scores = scores.with_rows({}, len(y))
            scores = scores._replace(distance=past.distance, held_out=past.held_out, caution=past.caution)
            blend = scores.blend(votes, rigid)
            found.append(marks(blend(votes), classes, y))
            if len(given := given[np.isin(y[given], classes)]):
                labelled = {name: vote[given] for name, vote in votes.items()}
                if "boundary" not in without:
                    labelled.setdefault("boundary", answers["still"][given])
                scores = scores.with_labels(labelled, (y[given, None] == classes).argmax(axis=1), blend)
    return summary(pd.DataFrame(found))


def losses(whole, parts):
    """Describe the change in accuracy, in points, from ``whole`` to ``parts``: each by stream."""
    change = pd.Series(parts) - pd.Series(whole)
    return {"Mean change": f"{change.mean():+.2f}", "Worst": f"{change.min():+.2f} ({change.idxmin()})"}


def of_accounts(folder):
    runs = {
        (name, regime): recorded(read_batches(folder, name), share)
        for name, (regime, share) in product(real_names(folder), SHARES.items())
        if (name, regime) != (NEEDS_LABELS, "unlabelled")
    }
    print_accounts(runs, folder)


def print_accounts(runs, folder):
    made = {"moons": heavy_tailed_moons(), "NOAA's shares": changing_shares(read_batches(folder, "NOAA"))}
    every = runs | {(name, "unlabelled"): recorded(batches, 0.0) for name, batches in made.items()}
    whole = pd.DataFrame({key: weighed(steps) for key, steps in every.items()})
    rows = []
    for account in OPTIONAL:
        part = pd.DataFrame({key: weighed(steps, [account]) for key, steps in every.items()})
        loss = f"{(part - whole).loc['loss'].mean():+.3f}"
        change = losses(*(table.loc["accuracy"].set_axis(map(", ".join, every)) for table in (whole, part)))
        rows.append({"Without": f"`{account}`"} | change | {"Log-loss": loss})
    print_table(rows)

    # Without labels, choose the constants and an account to remove, jointly.
    runs = {name: steps for (name, regime), steps in runs.items() if regime == "unlabelled"}
    removals = [
        names for count in range(2) for names in combinations(OPTIONAL, count) if "boundary" not in names
    ]
    choices = list(product(removals, product(*GRID.values())))
    scores = [
        pd.DataFrame(
            {
                name: weighed(steps, names, **dict(zip(GRID, values, strict=True)))
                for name, steps in runs.items()
            }
        )
        for names, values in choices
    ]
    best = {name: np.argmin([score.loc["loss"].drop(name).mean() for score in scores]) for name in runs}
    print("Chosen:", pd.Series([str(choices[at]) for at in best.values()]).value_counts().to_dict())
    print(
        "With each stream left out:",
        pd.DataFrame(scores[at][name] for name, at in best.items()).mean().to_dict(),
    )
    print("By default:", pd.DataFrame(map(weighed, runs.values())).mean().to_dict())


def accuracy(batches):
    classifier = db.DriftClassifier(random_state=0).fit(*batches[0])
    return 100 * np.mean(np.concatenate([classifier.update(X).argmax(axis=1) == y for X, y in batches[1:]]))


def of_tracker(folder):
    streams = {name: read_batches(folder, name) for name in ("2CDT", "5CVT", "1CSurr", "insects_balanced")}
    for name in db.simulate.SCENARIOS:
        stream = db.simulate.scenario(name, rows=150, random_seed=1000)
        streams[name] = list(zip(stream.X, stream.y, strict=True))

    rng = np.random.default_rng(18)
    rates = np.array([[0.5, 2, 0.4, 0.1], [3, 0.3, 2, 0.1]])
    streams["Poisson counts"] = [(rng.poisson(rates[y]), y) for y in rng.integers(2, size=(34, 200))]

    streams |= {"growing tails": changing_shape(0.15, 0), "growing correlations": changing_shape(0, 0.9)}

    def accuracies():
        return {name: accuracy(batches) for name, batches in streams.items()}

    def without(constants):
        with patch.multiple(mixture.constants, **constants):
            return accuracies()

    whole = accuracies()
    print_table(
        {"Without": title} | losses(whole, without(constants)) for title, constants in MECHANISMS.items()
    )


if __name__ == "__main__":
    tables = {"accounts": of_accounts, "tracker": of_tracker}
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("table", choices=tables)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    tables[options.table](options.folder)

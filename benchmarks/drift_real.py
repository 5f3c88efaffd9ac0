"""DriftClassifier on real streams, over several seeds, beside logistic regression, a forest and boosting.

python benchmarks/drift_real.py DATA unlabelled   # only the first batch has labels
python benchmarks/drift_real.py DATA sparse       # 5% of each step's labels arrive once it is scored
python benchmarks/drift_real.py DATA late         # all of them do
python benchmarks/drift_real.py DATA queried      # five labels a step, two steps late: by query or at random
"""

import argparse
import time
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from markdown_table import print_table
from public_streams import arrivals, read_batches, real_names
from sklearn.ensemble import HistGradientBoostingClassifier, RandomForestClassifier
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import driftbayes as db

SHARES = {"unlabelled": 0.0, "sparse": 0.05, "late": 1.0}
PEERS = {
    "Logistic": lambda: make_pipeline(SimpleImputer(), StandardScaler(), LogisticRegression(max_iter=200)),
    "Forest": lambda: make_pipeline(SimpleImputer(), RandomForestClassifier(100, random_state=0)),
    "Boosting": lambda: HistGradientBoostingClassifier(
        max_iter=50, max_leaf_nodes=15, early_stopping=False, random_state=0
    ),
}
NEEDS_LABELS = "spam"  # its boundary moves


def marks(probabilities, classes, y):
    """Return a batch's rows, accuracy in percent, log-loss, and confidence less accuracy in points."""
    right = classes[probabilities.argmax(axis=1)] == y
    given = (probabilities * (classes == y[:, None])).sum(axis=1)
    loss, gap = -np.log(np.maximum(given, 1e-6)).mean(), probabilities.max(axis=1).mean() - right.mean()
    return {"rows": len(y), "accuracy": 100 * right.mean(), "loss": loss, "gap": 100 * gap}


def summary(steps):
    return steps[["accuracy", "loss", "gap"]].apply(np.average, weights=steps["rows"]).abs()


def timed(function, *arguments, **options):
    began = time.process_time()
    return function(*arguments, **options), time.process_time() - began


def judge(health, accuracy):
    """Return how well a step's health foretold its accuracy."""
    held, warned = health["accuracy_low"] <= accuracy <= health["accuracy_high"], health["warning"] != ""
    return {
        "The interval held": held,
        "Its width": health["accuracy_high"] - health["accuracy_low"],
        "Silently too sure": health["expected_accuracy"] - accuracy > 0.15 and not (held or warned),
        "False alarms": warned and accuracy > 0.9,
    }


def ours(batches, share, seed):
    classifier, fit = timed(db.DriftClassifier(random_state=seed).fit, *batches[0])
    steps = []
    for (X, y), given in zip(batches[1:], arrivals(batches, share), strict=True):
        probabilities, update = timed(classifier.update, X)
        health = classifier.health_.iloc[-1]  # as the user saw it, before the step's own labels
        step = marks(probabilities, classifier.classes_, y)
        labels = timed(classifier.add_labels, y[given], rows=given)[1] if len(given) else 0.0
        step |= {"fit": fit, "update": update, "labels": labels}
        steps.append(step | judge(health, step["accuracy"] / 100))
    return pd.DataFrame(steps)


def peer(make, batches, share):
    seen, model, steps = [batches[0]], make().fit(*batches[0]), []
    for (X, y), given in zip(batches[1:], arrivals(batches, share), strict=True):
        steps.append(marks(model.predict_proba(X), model.classes_, y))
        if len(given):
            seen.append((X[given], y[given]))
            model = make().fit(*map(np.concatenate, zip(*seen, strict=True)))
    return pd.DataFrame(steps)


def compare(streams, share, seeds):
    scores, ranges, everything = {}, {}, []
    for name, batches in streams.items():
        runs = [ours(batches, share, seed) for seed in range(seeds)]
        found = pd.DataFrame(map(summary, runs))
        peers = {title: summary(peer(make, batches, share)) for title, make in PEERS.items()}
        scores[name] = pd.concat({"`DriftClassifier`": found.mean()} | peers)
        ranges[name] = f"{found['accuracy'].min():.1f} to {found['accuracy'].max():.1f}"
        everything += runs
    scores["Mean"] = pd.DataFrame(scores).mean(axis=1)
    print_table(
        {"Stream": name}
        | {method: "{:.1f}, {:.2f}, {:.1f}".format(*score[method]) for method in score.index.unique(0)}
        | {"Accuracy over seeds": ranges.get(name, "")}
        for name, score in scores.items()
    )
    steps = pd.concat(everything)
    health = pd.DataFrame(run.loc[:, "The interval held":].mean() for run in everything).mean()
    print_table([(100 * health).round(1).to_dict()])
    print("Most CPU seconds:", steps[["fit", "update", "labels"]].max().round(2).to_dict())


def queried(batches, choose, labels=5, delay=2):
    classifier, steps, asked = db.DriftClassifier(random_state=0).fit(*batches[0]), [], []
    rng = np.random.default_rng(0)
    for step, (X, y) in enumerate(batches[1:], start=1):
        steps.append(marks(classifier.update(X), classifier.classes_, y))
        asked.append(classifier.query(X, labels) if choose else rng.choice(len(X), labels, replace=False))
        if step > delay:
            rows = asked[step - delay - 1]
            classifier.add_labels(batches[step - delay][1][rows], step=step - delay, rows=rows)
    return summary(pd.DataFrame(steps))


def compare_queries(streams):
    table = {
        name: pd.concat(
            {
                "No labels": summary(ours(batches, 0.0, 0)),
                "At random": queried(batches, choose=False),
                "By `query`": queried(batches, choose=True),
            }
        )
        for name, batches in streams.items()
    }
    table["Mean"] = pd.DataFrame(table).mean(axis=1)
    print_table(
        {"Stream": name} | {way: "{:.1f}, {:.2f}".format(*score[way]) for way in score.index.unique(0)}
        for name, score in table.items()
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("regime", choices=[*SHARES, "queried"])
    parser.add_argument("--streams", nargs="+")
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    names = [
        name for name in real_names(options.folder) if (name, options.regime) != (NEEDS_LABELS, "unlabelled")
    ]
    streams = {name: read_batches(options.folder, name) for name in options.streams or names}
    db.DriftClassifier(random_state=0).fit(*next(iter(streams.values()))[0])  # compiles, outside the timings
    if options.regime == "queried":
        compare_queries(streams)
    else:
        compare(streams, SHARES[options.regime], options.seeds)


if __name__ == "__main__":
    main()

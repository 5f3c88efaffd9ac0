"""The drift classifiers on simulated streams, where the truth and the oracle Bayes classifier are known.

python benchmarks/drift_simulated.py {paper,scenarios,coverage,wide}
"""

import argparse
import resource
import time
import warnings

import numpy as np
from markdown_table import print_table
from scipy import stats

import driftbayes as db

RUNS = 100
LOST = 10  # points above the oracle's error, over a run's last ten steps


def errors(classifier, X, y):
    """Return each step's error in percent, before and after the update: (step, 2)."""
    classifier.fit(X[0], y[0])
    answers = [(classifier.predict(rows), classifier.update(rows).argmax(axis=1)) for rows in X[1:]]
    return 100 * np.array(
        [np.mean(np.array(pair) != truth, axis=1) for pair, truth in zip(answers, y[1:], strict=True)]
    )


def mean_and_error(values, digits=2):
    return f"{np.mean(values):.{digits}f} ± {stats.sem(values):.{digits}f}"


def paper():
    """The first paper's experiment. Tracking errors are of the radius, 3, and of the true variance."""
    methods = {
        "`KalmanParticleClassifier`": lambda seed: db.KalmanParticleClassifier(random_state=seed),
        "with the paper's walk variances": lambda seed: db.KalmanParticleClassifier(
            variance_walk=1, relative=False, random_state=seed
        ),
        "`DriftClassifier`": lambda seed: db.DriftClassifier(random_state=seed),
    }
    for degrees in (180, 90):
        streams = [
            db.simulate.rotating(phase=np.radians(degrees), random_seed=1000 + run) for run in range(RUNS)
        ]
        oracle = 100 * np.array([stream.oracle_error()[1:] for stream in streams])
        for name, make in methods.items():
            error, of_mean, of_variance, began = [], [], [], time.process_time()
            for seed, stream in enumerate(streams):
                error.append(errors(classifier := make(seed), stream.X, stream.y))
                tracks = classifier.to_datatree(draws=1)["filtered"]
                of_mean.append((tracks["mean"] - stream.truth["mean"]) / 3)
                of_variance.append(np.expm1(tracks["log_variance"] - stream.truth["log_variance"]))
            before, after = np.moveaxis(error, -1, 0) - oracle
            tracking = 100 * np.array([of_mean, of_variance])
            yield {
                "Phase": f"{degrees}°",
                "Classifier": name,
                "Oracle": f"{oracle.mean():.2f}",
                "Excess after": mean_and_error(after.mean(axis=1)),
                "Excess before": mean_and_error(before.mean(axis=1)),
                "Lost": np.count_nonzero(after[:, -10:].mean(axis=1) > LOST),
                "Mean, variance: one run": "{:.1f}, {:.1f}".format(*np.abs(tracking).mean(axis=(1, 2, 3, 4))),
                "Mean, variance: averaged": "{:.1f}, {:.1f}".format(
                    *np.abs(tracking.mean(axis=1)).mean(axis=(1, 2, 3))
                ),
                "CPU seconds": f"{time.process_time() - began:.0f}",
            }


def scenarios():
    for name in db.simulate.SCENARIOS:
        row = {"Scenario": name}
        for rows in (150, 300, 600):
            excess = []
            for seed in range(5):
                stream = db.simulate.scenario(name, rows=rows, random_seed=1000 + seed)
                after = errors(db.DriftClassifier(random_state=seed), stream.X, stream.y)[:, 1]
                excess.append(after.mean() - 100 * stream.oracle_error()[1:].mean())
            row[f"{rows} rows"] = f"{np.mean(excess):.2f} (worst {max(excess):.2f})"
        yield row


def coverage():
    """How often 90% intervals hold the truth, on streams drawn from the PyMC model's prior."""
    template = db.simulate.rotating(steps=50, random_seed=1000).batches()
    options = {
        "Drift scales from their priors": {},
        "Correlated features, with velocity": {"covariance": "full", "velocity_drift": None},
        "Slow drift: 0.03 and 0.02": {"mean_drift": 0.03, "variance_drift": 0.02},
        "Fast drift: 0.4 and 0.12": {"mean_drift": 0.4, "variance_drift": 0.12},
    }
    for name, arguments in options.items():
        covered = {"mean": [], "log_variance": []}
        model = db.models.drifting_gaussians(template, **arguments)
        for seed, stream in enumerate(db.simulate.from_model(model, draws=50, random_seed=1000)):
            errors(classifier := db.DriftClassifier(random_state=seed), stream.X, stream.y)
            tracks = classifier.to_datatree(draws=1)["filtered"]
            for variable, shares in covered.items():
                distance = np.abs(tracks[variable] - stream.truth[variable]) / tracks[f"{variable}_sd"]
                if variable == "log_variance" and "covariance" in arguments:
                    distance = distance.isel(feature=0)  # the model's later ones are conditional variances
                shares.append(100 * float((distance < stats.norm.ppf(0.95)).mean()))
        yield {"Model": name} | {
            f"`{variable}`": mean_and_error(shares, 1) for variable, shares in covered.items()
        }


def wide(features=1000, useful=5, rows=300, steps=60):
    """Three classes circle in a random plane of five columns. The other columns are noise."""
    for seed in range(1000, 1005):
        rng = np.random.default_rng(seed)
        columns = rng.choice(features, useful, replace=False)
        plane = np.linalg.qr(rng.normal(size=(useful, 2)))[0]
        X, y = rng.normal(size=(steps, rows, features)), rng.integers(3, size=(steps, rows))
        angle = np.linspace(0, np.pi, steps)[:, None] + 2 * np.pi / 3 * y
        X[..., columns] += 2.2 * np.stack([np.cos(angle), np.sin(angle)], axis=-1) @ plane.T
        began, classifier = time.process_time(), db.DriftClassifier(random_state=seed)
        found, seconds = errors(classifier, X, y), time.process_time() - began
        given = errors(db.DriftClassifier(random_state=seed), X[..., columns], y)
        tracked = classifier.tracked_features_
        yield {
            "Seed": seed,
            "Accuracy": f"{100 - found[:, 1].mean():.2f}",
            "Given the five columns": f"{100 - given[:, 1].mean():.2f}",
            "Useful, of those tracked at the end": f"{np.isin(tracked, columns).sum()} of {len(tracked)}",
            "CPU seconds": f"{seconds:.0f}",
            "Peak MB of the process": f"{resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024:.0f}",
        }
        del X


if __name__ == "__main__":
    tables = {table.__name__: table for table in (paper, scenarios, coverage, wide)}
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("table", choices=tables)
    warnings.simplefilter("ignore", db.DriftWarning)
    print_table(tables[parser.parse_args().table]())

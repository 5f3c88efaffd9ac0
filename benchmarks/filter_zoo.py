"""The default filter on standard state-space models, beside their exact posteriors.

    python benchmarks/filter_zoo.py FOLDER [MODEL ...] [--seeds 0 1 2]

The folder has ``zoo.py``, with a function that declares each model, and ``references.json``, with each one's
log evidence and its parameters' and smoothed paths' means and SDs. Each figure is the worst over the seeds.
"""

import argparse
import json
import runpy
import time
import warnings
from pathlib import Path

import numpy as np
from markdown_table import print_table

import driftbayes as db

LIMITS = {"mean": 0.3, "spread": np.log(1.33), "evidence": 1.0, "path": 0.2, "mode": 0.15, "warnings": 0}


def errors(declare, exact, seed):
    began = time.process_time()
    with warnings.catch_warnings(record=True, action="always", category=db.CollapseWarning) as caught:
        pf = db.ParticleFilter(declare(), particles=int(exact.get("particles", 1000)), random_seed=seed)
        result = pf.run(draws=1000, smooth="smoothed" in exact)
    found = {"seconds": [time.process_time() - began], "evidence": [pf.log_evidence - exact["log_evidence"]]}
    found["warnings"] = [sum(warning.category is db.CollapseWarning for warning in caught)]
    for name, known in exact["parameters"].items():
        found.setdefault("mean", []).extend(np.ravel((pf.mean(name) - known["mean"]) / known["sd"]))
        found.setdefault("spread", []).extend(np.ravel(np.log(pf.sd(name) / known["sd"])))
    for name, known in exact.get("smoothed", {}).items():
        misses = result["posterior"][name].mean(("chain", "draw")).to_numpy() - known["mean"]
        found["path"] = [np.linalg.norm(misses) / np.linalg.norm(known["sd"])]
    for name, known in exact.get("filtered_probability_positive", {}).items():
        found["mode"] = (result["filtered"][name] > 0).mean(("chain", "draw")).to_numpy() - known
    text = pf.describe()
    routes = {"Kalman": "Kalman", "forward": "Forward", "is sampled": "Particles", "": "Closed form"}
    return found, next(route for word, route in routes.items() if word in text)


def row(name, declare, exact, seeds):
    runs, routes = zip(*(errors(declare, exact, seed) for seed in seeds), strict=True)
    every = {key: np.concatenate([run[key] for run in runs]) for key in runs[0]}
    right = sum(all(np.abs(run.get(key, 0)).max() <= limit for key, limit in LIMITS.items()) for run in runs)

    def worst(*keys):
        return next((f"{np.abs(every[key]).max():.2f}" for key in keys if key in every), "")

    ratios = np.exp(every.get("spread", []))
    return {
        "Model": f"`{name}`",
        "Route": routes[0],
        "Right": f"{right} of {len(seeds)}",
        "Means, in SDs": worst("mean"),
        "SD ratios": f"{ratios.min():.2f} to {ratios.max():.2f}" if ratios.size else "",
        "Log evidence": worst("evidence"),
        "Path": worst("path", "mode"),
        "CPU seconds": f"{every['seconds'].max():.0f}",
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("models", nargs="*")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    options = parser.parse_args()
    zoo = runpy.run_path(str(options.folder / "zoo.py"))
    references = json.loads((options.folder / "references.json").read_text())
    db.ParticleFilter(zoo["ricker"](), particles=50).run(smooth=True)  # loads or compiles the loops
    print_table(
        row(name, zoo[name], references[name], options.seeds) for name in options.models or references
    )

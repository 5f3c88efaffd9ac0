"""A local level with both scales unknown, over a long stream.

python benchmarks/filter_long.py accuracy   # 20,000 calls of step, and 200,000, beside exact answers
python benchmarks/filter_long.py memory     # up to a million
python benchmarks/filter_long.py overhead   # building and loading at 100,000 steps, and run beside step
"""

import argparse
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
import psutil
import pymc as pm
from markdown_table import print_table
from scipy.special import softmax

import driftbayes as db

SCALES = {"drift": 0.3, "noise": 1.0}


def series(steps, seed):
    rng = np.random.default_rng(seed)
    return rng.normal(0, SCALES["drift"], steps).cumsum() + rng.normal(0, SCALES["noise"], steps)


def declare(y, known=False):
    with pm.Model(coords={"time": range(len(y))}) as model:
        drift, noise = SCALES.values() if known else map(pm.HalfNormal, SCALES)
        level = pm.GaussianRandomWalk("level", sigma=drift, init_dist=pm.Normal.dist(), dims="time")
        pm.Normal("y", level, noise, observed=y, dims="time")
    return model


def exact(y):
    """Return the two scales' posterior means and SDs."""
    offsets = np.linspace(-8, 8, 41) / np.sqrt(len(y))
    scales = np.reshape(np.meshgrid(*(value + offsets for value in SCALES.values())), (2, -1))
    mean, variance, height, (step, noise) = 0.0, 1.0, -(scales**2).sum(axis=0) / 2, scales**2
    for value in y:
        total = variance + noise
        height -= (np.log(total) + (value - mean) ** 2 / total) / 2
        mean, variance = mean + variance / total * (value - mean), variance * noise / total + step
    centre = scales @ softmax(height)
    return centre, np.sqrt((scales - centre[:, None]) ** 2 @ softmax(height))


def accuracy():
    for steps in 20_000, 200_000:
        errors, ratios, seconds, warned = [], [], [], 0
        for seed in range(3):
            y = series(steps, seed)
            pf, began = (
                db.ParticleFilter(declare(y[:2]), random_seed=seed),
                time.process_time(),
            )
            with warnings.catch_warnings(record=True, action="always") as caught:
                for value in y:
                    pf.step(y=value)
            seconds.append(time.process_time() - began)
            centre, sd = exact(y)
            errors.append(([pf.mean(name) for name in SCALES] - centre) / sd)
            ratios.append([pf.sd(name) for name in SCALES] / sd)
            warned += bool(caught)
        yield {
            "Steps": f"{steps:,}",
            "Worst mean, in SDs": f"{np.abs(errors).max():.2f}",
            "SD ratios": f"{np.min(ratios):.2g} to {np.max(ratios):.3g}",
            "Warned": f"{warned} of 3",
            "CPU microseconds a step": f"{1e6 * np.mean(seconds) / steps:.0f}",
        }


def memory():
    pf = db.ParticleFilter(declare(series(2, 0)), random_seed=0)
    for value in series(1_000_000, 0):
        pf.step(y=value)
        if pf.steps in (100_000, 300_000, 1_000_000):
            yield {"Steps": f"{pf.steps:,}", "Resident MB": f"{psutil.Process().memory_info().rss / 1e6:.0f}"}


def timed(function):
    began = time.process_time()
    return function(), time.process_time() - began


def overhead():
    db.ParticleFilter(declare(series(5, 0))).run()  # imports and compiled code
    for name, known, options in (
        ("Known scales", True, {}),
        ("Unknown scales", False, {}),
        ("Bootstrap", True, {"proposal": "bootstrap"}),
    ):
        y = series(100_000, 0)
        model = declare(y, known)
        pf, building = timed(
            lambda model=model, options=options: db.ParticleFilter(model, random_seed=0, **options)
        )
        stepping = timed(lambda pf=pf, y=y: [pf.step(y=value) for value in y])[1]
        running = timed(lambda pf=pf: pf.run(predictive=False))[1]
        with tempfile.TemporaryDirectory() as folder:
            pf.save(path := Path(folder, "filter.ckpt"))
            loading = timed(lambda model=model, path=path: db.load(path, model=model))[1]
        seconds = {"Building": building, "Loading": loading, "A loop over `step`": stepping}
        yield (
            {"Filter": name}
            | {k: f"{x:.1f} s" for k, x in seconds.items()}
            | {"`run`": f"{running / stepping:.2f} times that"}
        )


if __name__ == "__main__":
    parts = {"accuracy": accuracy, "memory": memory, "overhead": overhead}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("part", choices=parts)
    warnings.simplefilter("ignore", db.CollapseWarning)
    print_table(parts[parser.parse_args().part]())

"""How well the filter learns static parameters as particles are added, beside the exact posterior.

    python benchmarks/filter_static.py

A level wanders by an unknown ``drift``, and is raised by an unknown ``lift`` on one day in five. Given the
drift the model is linear and Gaussian, so a grid of Kalman filters gives the exact posterior.
"""

import warnings

import numpy as np
import pymc as pm
from markdown_table import print_table
from scipy.special import softmax

import driftbayes as db

DAYS, DATA_SETS, NOISE = 60, 100, 0.08
NAMES = "drift", "lift", "level"
PROMOTED = 1.0 * (np.random.default_rng(0).random(DAYS) < 0.2)


def declare(y):
    with pm.Model(coords={"time": range(DAYS)}) as model:
        drift = pm.LogNormal("drift", np.log(0.1), 0.7)
        lift = pm.Normal("lift", 0, 0.5)
        level = pm.GaussianRandomWalk("level", sigma=drift, init_dist=pm.Normal.dist(), dims="time")
        promoted = pm.Data("promoted", PROMOTED, dims="time")
        pm.Normal("y", level + lift * promoted, NOISE, observed=y, dims="time")
    return model


def exact(y):
    """Return the posterior means and SDs of ``NAMES`` at the last step."""
    scores = np.linspace(-5, 5, 400)
    drift, log_weights = 0.1 * np.exp(0.7 * scores), -(scores**2) / 2
    mean, covariance = np.zeros((len(drift), 2)), np.tile(np.diag([0.25, 1.0]), (len(drift), 1, 1))
    for value, promoted in zip(y, PROMOTED, strict=True):
        loading = np.array([promoted, 1.0])
        cross = covariance @ loading
        error, variance = value - mean @ loading, cross @ loading + NOISE**2
        log_weights -= (np.log(variance) + error**2 / variance) / 2
        gain = cross / variance[:, None]
        mean += gain * error[:, None]
        covariance -= gain[:, :, None] * cross[:, None]
        spread = covariance.diagonal(axis1=1, axis2=2).copy()
        covariance[:, 1, 1] += drift**2
    weights, means = softmax(log_weights), np.c_[drift, mean]
    centre = weights @ means
    return centre, np.sqrt(weights @ ((means - centre) ** 2 + np.pad(spread, [(0, 0), (1, 0)])))


def row(particles, data):
    errors, ratios = [], []
    for seed, y in enumerate(data):
        pf = db.ParticleFilter(declare(y), particles=particles, random_seed=seed)
        pf.run()
        centre, sd = exact(y)
        errors.append(([float(pf.mean(name)) for name in NAMES] - centre) / sd)
        ratios.append([float(pf.sd(name)) for name in NAMES] / sd)
    cells = zip(NAMES, np.sqrt(np.square(errors).mean(axis=0)), np.mean(ratios, axis=0), strict=True)
    return {"Particles": f"{particles:,}"} | {f"`{name}`": f"{a:.2f}; {b:.2f}" for name, a, b in cells}


if __name__ == "__main__":
    warnings.simplefilter("ignore", db.CollapseWarning)
    simulated = pm.draw(declare(np.zeros(DAYS))["y"], DATA_SETS, random_seed=0)
    print_table(row(particles, simulated) for particles in (1000, 5000, 20_000))

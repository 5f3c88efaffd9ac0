"""What ten times the units, parameters or dimensions cost: CPU seconds to build a filter and fit it.

python benchmarks/filter_scaling.py
"""

import time
import warnings

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
from markdown_table import print_table

import driftbayes as db

STEPS = 30


def panel(units):
    """Independent local levels, which share two scales"""
    rng, dims = np.random.default_rng(0), ("unit", "time")
    y = rng.normal(0, 0.3, (units, STEPS)).cumsum(axis=1) + rng.normal(size=(units, STEPS))
    start = pm.Normal.dist(shape=units)
    level = pm.GaussianRandomWalk("level", sigma=pm.HalfNormal("drift"), init_dist=start, dims=dims)
    pm.Normal("y", level, pm.HalfNormal("noise"), observed=y, dims=dims)


def hierarchy(units):
    """Centred effects on counts"""
    rng = np.random.default_rng(0)
    y = rng.poisson(np.exp(rng.normal(0, 0.5, units)), (STEPS, units))
    effect = pm.Normal("effect", pm.Normal("centre"), pm.HalfNormal("spread"), dims="unit")
    pm.Poisson("y", pt.exp(effect), observed=y, dims=("time", "unit"))


def regression(units):
    """Drifting coefficients, which one Kalman filter holds"""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(units, STEPS))
    y = (x * rng.normal(0, 0.3, x.shape).cumsum(axis=1)).sum(axis=0) + rng.normal(size=STEPS)
    start, dims = pm.Normal.dist(shape=units), ("unit", "time")
    slope = pm.GaussianRandomWalk("slope", sigma=pm.HalfNormal("drift"), init_dist=start, dims=dims)
    mean = (slope * pm.Data("x", x, dims=dims)).sum(axis=0)
    pm.Normal("y", mean, pm.HalfNormal("noise"), observed=y, dims="time")


def recapture(units):
    """Animals that share a survival rate at each step"""
    rng, dims = np.random.default_rng(0), ("time", "unit")
    seen = (rng.random((STEPS, units)) < 0.95).cumprod(axis=0) * (rng.random((STEPS, units)) < 0.5)

    def step(survival, alive):
        now = pm.Bernoulli.dist(p=survival * alive)
        return now, pm.pytensorf.collect_default_updates([now])

    def lives(survival, size):
        return pytensor.scan(step, sequences=[survival], outputs_info=[pt.ones(units, dtype="int64")])[0]

    logit = pm.Normal("mean", 2) + pm.HalfNormal("spread", 0.5) * pm.Normal("effect", dims="time")
    alive = pm.CustomDist("alive", pm.math.invlogit(logit), dist=lives, dims=dims, dtype="int64")
    pm.Bernoulli("seen", pm.Beta("capture", 1, 1) * alive, observed=seen, dims=dims)


def seconds(declare, units):
    with pm.Model(coords={"time": range(STEPS), "unit": range(units)}) as model:
        declare(units)
    start = time.process_time()
    db.ParticleFilter(model, threads=1, random_seed=0).fit()
    return time.process_time() - start


def measure(declare, units):
    seconds(declare, units)  # loads the compiled loops
    few, many = seconds(declare, units), seconds(declare, 10 * units)
    return {
        "Model": declare.__doc__,
        "Sizes": f"{units} and {10 * units}",
        "Seconds": f"{few:.1f} and {many:.1f}",
        "Ratio": f"{many / few:.1f}",
    }


if __name__ == "__main__":
    warnings.simplefilter("ignore", DeprecationWarning)
    warnings.simplefilter("error", db.CollapseWarning)
    print_table(measure(*case) for case in ((panel, 50), (hierarchy, 100), (regression, 10), (recapture, 50)))

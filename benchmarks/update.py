"""``fit`` and ``update`` beside nutpie's default refit, on simulated tables that grow and are revised.

Usage: python benchmarks/update.py [MODEL ...] [--chart FILE]
"""

import argparse
import logging
import time
import warnings

import arviz as az
import numpy as np
import nutpie
import pymc as pm
import pytensor.tensor as pt
from markdown_table import print_table

import driftbayes as db

DAYS = 4  # the first warms the caches, and the others are timed


def stores(day):
    """Weekly counts in 30 stores about a common level. Stores open, and last week's counts are revised."""
    rng, weeks, shops = np.random.default_rng(0), 48 + day, 26 + day
    sales = rng.poisson(np.exp(2 + rng.normal(0, 0.1, (52, 1)).cumsum(axis=0) + rng.normal(0, 0.5, 30)))
    sales = sales[:weeks, :shops]
    sales[-1] = rng.binomial(sales[-1], 0.9)
    with pm.Model(coords={"time": range(weeks), "store": range(shops)}) as model:
        shocks = pm.HalfNormal("drift", 0.2) * pm.Normal("shocks", dims="time")
        level = pm.Deterministic("level", pm.Normal("start", 2, 1) + shocks.cumsum(), dims="time")
        effect = pm.ZeroSumNormal("effect", pm.HalfNormal("spread"), dims="store")
        pm.Poisson("sales", pt.exp(level[:, None] + effect), observed=sales, dims=("time", "store"))
    return model


def exam(day):
    """Item response: 20 questions, and ten more candidates each day."""
    rng, people = np.random.default_rng(1), 160 + 10 * day
    odds = rng.lognormal(0, 0.3, 20) * (rng.normal(size=(200, 1)) - rng.normal(size=20))
    right = (rng.logistic(size=odds.shape) < odds)[:people]
    with pm.Model(coords={"person": range(people), "item": range(20)}) as model:
        gap = pm.Normal("ability", dims="person")[:, None] - pm.Normal("difficulty", 0, 2, dims="item")
        slope = pm.LogNormal("slope", 0, 0.5, dims="item")
        pm.Bernoulli("right", logit_p=slope * gap, observed=right, dims=("person", "item"))
    return model


def sensor(day):
    """A level and a slope under noise, with a day of new readings."""
    rng, hours = np.random.default_rng(2), 408 + 24 * day
    y = (rng.normal(0, 0.02, 504).cumsum() + rng.normal(0, 0.5, 504)).cumsum() + rng.normal(size=504)
    with pm.Model(coords={"time": range(hours)}) as model:
        slope = (pm.HalfNormal("bend", 0.05) * pm.Normal("turns", dims="time")).cumsum()
        changes = slope + pm.HalfNormal("drift") * pm.Normal("shocks", dims="time")
        level = pm.Deterministic("level", changes.cumsum(), dims="time")
        pm.Normal("y", level, pm.HalfNormal("noise", 2), observed=y[:hours], dims="time")
    return model


def field(day):
    """Counts at scattered places under a dense Gaussian process, which has no steps."""
    rng, sites = np.random.default_rng(3), 48 + 4 * day
    places = rng.uniform(0, 5, (64, 2))
    counts = rng.poisson(np.exp(1 + np.sin(places).sum(axis=1) / 2))[:sites]
    with pm.Model(coords={"site": range(sites)}) as model:
        kernel = pm.HalfNormal("size") ** 2 * pm.gp.cov.Matern52(2, pm.LogNormal("length", 0.5, 0.4))
        f = pm.gp.Latent(cov_func=kernel).prior("f", X=places[:sites], dims="site")
        pm.Poisson("counts", pt.exp(pm.Normal("base", 1, 1) + f), observed=counts, dims="site")
    return model


MODELS = {build.__name__: build for build in (stores, exam, sensor, field)}


def timed(call):
    start = time.process_time()
    return call(), time.process_time() - start


def refit(model):
    """Return the draws, and the CPU seconds of compiling and of sampling."""
    compiled, compiling = timed(lambda: nutpie.compile_pymc_model(model))
    trace, sampling = timed(lambda: nutpie.sample(compiled, chains=4, cores=1, progress_bar=False, seed=0))
    return trace["posterior"], compiling, sampling


def measure(name):
    build, options = MODELS[name], {"threads": 1, "random_seed": 0}
    nutpie.compile_pymc_model(build(DAYS - 1))
    pf = db.ParticleFilter(build(0), **options)
    pf.fit()
    models = [build(day) for day in range(1, DAYS + 1)]
    updates = [timed(lambda model=model: pf.update(model, progressbar=False)) for model in models]
    ours, update = updates[-1][0]["posterior"], np.mean([seconds for _, seconds in updates[1:]])
    fit = timed(lambda: db.ParticleFilter(models[-1], **options).fit())[1]
    theirs, compiling, sampling = refit(models[-1])
    draws = "chain", "draw"
    gaps = [
        abs(ours[x].mean(draws).values - theirs[x].mean(draws).values) / theirs[x].std(draws).values
        for x in ours.data_vars
    ]
    return {
        "Model": f"`{name}`",
        "Unknowns": sum(x.size for x in models[-1].initial_point().values()),
        "NUTS: compiling": round(compiling, 1),
        "NUTS: sampling": round(sampling, 1),
        "`fit`": round(fit, 1),
        "`update`": round(update, 2),
        "Refit over update": round((compiling + sampling) / update),
        "Sampling over update": round(sampling / update, 1),
        "Worst mean, in SDs": round(max(np.max(gap) for gap in gaps), 2),
        "NUTS: least ESS": round(min(float(x.min()) for x in az.ess(theirs.to_dataset()).values())),
    }


def chart(rows, path):
    import matplotlib.pyplot as plt

    figure, axes = plt.subplots(figsize=(7, 3), layout="constrained")
    places = np.arange(len(rows))
    bars = {
        "NUTS refit": ("#9a9a9a", [row["NUTS: compiling"] + row["NUTS: sampling"] for row in rows]),
        "fit": ("#7fb2d9", [row["`fit`"] for row in rows]),
        "update": ("#0b5394", [row["`update`"] for row in rows]),
    }
    for k, (label, (colour, seconds)) in enumerate(bars.items()):
        drawn = axes.barh(places + 0.27 * (k - 1), seconds, 0.25, color=colour, label=label)
        axes.bar_label(drawn, fmt="%.1f", padding=3, fontsize=8)
    axes.set_yticks(places, [row["Model"].strip("`") for row in rows])
    axes.set_xlabel("CPU seconds")
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(frameon=False, loc="outside upper center", ncols=3)
    figure.savefig(path, dpi=120)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(MODELS))
    parser.add_argument("--chart", help="where to save a chart of the times")
    arguments = parser.parse_args()
    logging.disable()
    warnings.simplefilter("ignore", UserWarning)
    warnings.simplefilter("error", db.CollapseWarning)
    print_table(rows := [measure(name) for name in arguments.models])
    if arguments.chart:
        chart(rows, arguments.chart)

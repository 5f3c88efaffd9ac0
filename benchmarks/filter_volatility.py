"""Stochastic volatility with Student-t returns beside NUTS, and a seasonal likelihood beside statsmodels.

    python benchmarks/filter_volatility.py nuts|steps|threads|seasonal

The returns are 2,500 simulated days. Times are of the CPU on one thread, except under ``threads``.
"""

import sys
import time

import numpy as np
import nutpie
import pymc as pm
import pytensor
import pytensor.tensor as pt
from statsmodels.tsa.statespace.structural import UnobservedComponents

import driftbayes as db

DAYS = 2500


def timed(function, clock=time.process_time):
    start = clock()
    return function(), clock() - start


def returns():
    rng = np.random.default_rng(0)
    return np.exp(-4.5 + 0.05 * rng.normal(size=DAYS).cumsum()) * rng.standard_t(8, DAYS)


def volatility(y):
    with pm.Model(coords={"time": range(len(y))}) as model:
        drift, nu = pm.Exponential("drift", 10), pm.Exponential("nu", 0.1)
        log_sd = pm.GaussianRandomWalk("log_sd", sigma=drift, init_dist=pm.Normal.dist(0, 100), dims="time")
        pm.StudentT("y", nu=nu, sigma=pt.exp(log_sd), observed=y, dims="time")
    return model


def new_filter(y, threads=1):
    return db.ParticleFilter(volatility(y), threads=threads, random_seed=0)


def nuts():
    y = returns()
    new_filter(y[:40]).fit()  # loads the compiled loops
    compiled = nutpie.compile_pymc_model(volatility(y))
    reference, sampling = timed(
        lambda: nutpie.sample(compiled, chains=4, cores=1, seed=0, progress_bar=False)
    )
    print(f"NUTS: {sampling:.0f} s of sampling")
    methods = {"fit": lambda: new_filter(y).fit(), "run": lambda: new_filter(y).run(smooth=True, draws=1000)}
    for method, function in methods.items():
        result, seconds = timed(function)
        gaps = []
        for name in "drift", "nu", "log_sd":
            ours, theirs = result["posterior"][name], reference["posterior"][name]
            gap = (ours.mean(("chain", "draw")) - theirs.mean(("chain", "draw"))) / theirs.std(
                ("chain", "draw")
            )
            gaps.append(f"{name} {float(abs(gap).max()):.2f}")
        print(
            f"{method}: {seconds:.1f} s, {sampling / seconds:.1f} times as fast; SDs off: {', '.join(gaps)}"
        )


def steps():
    y = returns()
    new_filter(y[:40]).run()
    pf = new_filter(y[:2])
    seconds = [timed(lambda value=value: pf.step(y=value))[1] for value in y]
    print(f"All steps take {sum(seconds):.0f} s, the median {1000 * np.median(seconds):.1f} ms")
    print(f"The worst takes {max(seconds):.2f} s")


def threads():
    y = returns()
    new_filter(y).fit()
    one, two = (timed(new_filter(y, count).fit, time.perf_counter)[1] for count in (1, 2))
    print(f"A fit takes {one:.1f} s on one thread and {two:.1f} s on two: {one / two:.2f} times as fast")


def seasonal(months=257):
    rng, move = np.random.default_rng(0), np.zeros((13, 13))
    move[0, :2] = move[1, 1] = move[np.arange(3, 13), np.arange(2, 12)] = 1
    move[2, 2:] = -1
    y = 0.02 * rng.normal(size=months).cumsum() + 0.1 * np.sin(np.arange(months) * np.pi / 6)
    with pm.Model(coords={"time": range(months)}) as model:
        drift, noise = pm.HalfNormal("drift", shape=3), pm.HalfNormal("noise")
        first, shocks = pm.Normal("first", shape=13), pm.Normal("shocks", shape=(months - 1, 3))
        later = pytensor.scan(
            lambda shock, x, drift: pt.as_tensor(move) @ x + pt.concatenate([shock * drift, pt.zeros(10)]),
            sequences=[shocks], outputs_info=[first], non_sequences=[drift], return_updates=False,
        )  # fmt: skip
        states = pt.concatenate([first[None], later])
        pm.Normal("y", states[:, 0] + states[:, 2], noise, observed=y, dims="time")
    pf, sds = db.ParticleFilter(model, threads=1), np.array([0.004, 0.02, 0.001, 0.007])
    peer = UnobservedComponents(y, "local linear trend", seasonal=12, loglikelihood_burn=0)
    peer.initialize_known(np.zeros(13), np.eye(13))
    both = lambda: pf.log_likelihood(noise=sds[0], drift=sds[1:]), lambda: peer.loglike(sds**2)
    np.testing.assert_allclose(both[0](), both[1](), rtol=1e-6)
    ours, theirs = (min(timed(function)[1] for _ in range(50)) for function in both)
    print(f"One likelihood takes {1000 * ours:.2f} ms, and statsmodels' {1000 * theirs:.2f} ms")


if __name__ == "__main__":
    {"nuts": nuts, "steps": steps, "threads": threads, "seasonal": seasonal}[sys.argv[1]]()

"""Speed on stochastic volatility, beside `particles`, cuthbert and NumPy written for that one model.

Every filter takes the observations one at a time, in float64, and resamples systematically below half the
ESS. The peers need environments of their own, since `particles` pins an old NumPy:

    python -m venv ../particles && ../particles/bin/pip install particles
    python -m venv ../cuthbert && ../cuthbert/bin/pip install cuthbert
    python benchmarks/filter_speed.py --particles ../particles/bin/python --cuthbert ../cuthbert/bin/python
"""

import argparse
import json
import subprocess
import sys
import time
from functools import partial

import numpy as np

MEAN, PERSISTENCE, SCALE = -1.0, 0.97, 0.2
START_SD = SCALE / np.sqrt(1 - PERSISTENCE**2)
STEPS = {1_000: 400, 10_000: 200, 100_000: 50}
REPEATS = 3
CLOCKS = {"cpu": time.process_time, "wall": time.perf_counter}


def simulate(steps):
    rng = np.random.default_rng(0)
    h, y = rng.normal(MEAN, START_SD), []
    for _ in range(steps):
        y.append(float(np.exp(h / 2) * rng.normal()))
        h = MEAN + PERSISTENCE * (h - MEAN) + SCALE * rng.normal()
    return y


def volatility_model(y):
    import pymc as pm

    with pm.Model(coords={"time": range(len(y))}) as model:
        rho, start = [MEAN * (1 - PERSISTENCE), PERSISTENCE], pm.Normal.dist(MEAN, START_SD)
        h = pm.AR("h", rho, sigma=SCALE, constant=True, init_dist=start, dims="time")
        pm.Normal("y", 0, pm.math.exp(h / 2), observed=np.array(y), dims="time")
    return model


def ours(y, count, **options):
    import driftbayes as db

    pf = db.ParticleFilter(volatility_model(y[:2]), particles=count, random_seed=0, **options)

    def run():  # the stream goes on, so the evidence is the series' own only on the first pass
        for value in y:
            pf.step(y=value)
        return pf.log_evidence

    return run


def numpy_by_hand(y, count):
    def run():
        rng, evidence = np.random.default_rng(0), 0.0
        h, log_weights, log_total = rng.normal(MEAN, START_SD, count), np.zeros(count), np.log(count)
        for value in y:
            log_weights -= 0.5 * (h + value * value * np.exp(-h))
            top = log_weights.max()
            weights = np.exp(log_weights - top)
            total = weights.sum()
            evidence += top + np.log(total) - log_total - 0.5 * np.log(2 * np.pi)
            log_total = top + np.log(total)
            if total * total < count / 2 * (weights @ weights):
                points = (np.arange(count) + rng.random()) * (total / count)
                h = h[np.searchsorted(weights.cumsum()[:-1], points)]
                log_weights[:], log_total = 0.0, np.log(count)
            h *= PERSISTENCE
            h += rng.normal(MEAN * (1 - PERSISTENCE), SCALE, count)
        return evidence

    return run


def peer_particles(y, count):
    import particles
    from particles import state_space_models

    model = state_space_models.StochVol(mu=MEAN, rho=PERSISTENCE, sigma=SCALE)

    def run():
        smc = particles.SMC(state_space_models.Bootstrap(model, y), N=count, collect="off")
        for _ in y:
            next(smc)
        return smc.logLt

    return run


def peer_cuthbert(y, count, *, scan):
    import jax

    jax.config.update("jax_enable_x64", True)
    from cuthbert.smc.particle_filter import build_filter
    from cuthbertlib.resampling import adaptive, systematic

    peer = build_filter(
        lambda key: MEAN + START_SD * jax.random.normal(key),
        lambda key, h, _: MEAN + PERSISTENCE * (h - MEAN) + SCALE * jax.random.normal(key),
        lambda _, h, value: jax.scipy.stats.norm.logpdf(value, 0, jax.numpy.exp(h / 2)),
        count,
        adaptive.ess_decorator(systematic.resampling, 0.5),
    )

    @jax.jit
    def step(state, value):
        return peer.filter_combine(
            state, peer.filter_prepare(value, key=jax.random.fold_in(state.key, count + 1))
        )

    whole = jax.jit(lambda state, values: jax.lax.scan(lambda s, v: (step(s, v), None), state, values)[0])
    first, rest = step(peer.init_prepare(key=jax.random.key(0)), np.float64(y[0])), np.array(y[1:])

    def run():
        state = whole(first, rest) if scan else first
        for value in () if scan else rest:
            state = step(state, value)
        return float(state.log_normalizing_constant)

    return run


FILTERS = {
    "driftbayes": {
        "driftbayes": ours,
        "driftbayes, one thread": partial(ours, threads=1),
        "NumPy by hand": numpy_by_hand,
    },
    "particles": {"particles": peer_particles},
    "cuthbert": {
        "cuthbert": partial(peer_cuthbert, scan=False),
        "cuthbert, lax.scan": partial(peer_cuthbert, scan=True),
    },
}


def measure(group, clock):
    """Return each filter's best rate, in millions of particle-steps a second, and its log evidence."""
    results = {name: {} for name in FILTERS[group]}
    for count, steps in STEPS.items():
        for name, build in FILTERS[group].items():
            run, seconds = build(simulate(steps), count), []
            evidence = run()  # which also compiles
            for _ in range(REPEATS):
                start = clock()
                run()
                seconds.append(clock() - start)
            results[name][count] = count * steps / min(seconds) / 1e6, float(evidence)
    return results


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--particles", metavar="PYTHON")
    parser.add_argument("--cuthbert", metavar="PYTHON")
    parser.add_argument("--clock", choices=CLOCKS, default="cpu", help="wall needs an idle machine")
    parser.add_argument("--measure", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.measure:
        print(json.dumps(measure(options.measure, CLOCKS[options.clock])))
        return
    results = {}
    for group, python in (
        ("driftbayes", sys.executable),
        ("particles", options.particles),
        ("cuthbert", options.cuthbert),
    ):
        if python:
            command = [python, __file__, "--measure", group, "--clock", options.clock]
            results |= json.loads(subprocess.check_output(command))
    print("Million particle-steps a second (driftbayes's multiple of it), and log evidence")
    for name, row in results.items():
        cells = [
            f"{rate:.1f} ({results['driftbayes'][n][0] / rate:.1f}x), {z:.2f}" for n, (rate, z) in row.items()
        ]
        print(f"| {name} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()

"""The filter on drifting Gaussians: its ESS, its distance from NUTS, and its cost in CPU time.

python benchmarks/filter_drift.py ess        # guided beside bootstrap, over several streams
python benchmarks/filter_drift.py nuts       # validate_filter, and one update beside a refit
python benchmarks/filter_drift.py compile    # from a model to its first steps, in new processes
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
import warnings

import numpy as np

import driftbayes as db

PARTICLES = 5000


def drift_model(seed=0):
    """Two classes, two features, 30 steps of 100 rows, labels at step 0 only, and unknown drift scales."""
    stream = db.simulate.rotating(steps=30, rows_per_class=50, random_seed=seed)
    return db.models.drifting_gaussians(stream.batches())


def ess():
    for proposal in "auto", "bootstrap":
        medians, seconds = [], []
        for seed in range(3):
            pf = db.ParticleFilter(
                drift_model(seed), particles=PARTICLES, proposal=proposal, random_seed=seed
            )
            start = time.process_time()
            medians.append(float(pf.run()["filter_stats"]["ess"].median()) / PARTICLES)
            seconds.append((time.process_time() - start) / pf.steps)
        print(f"{proposal}: median ESS share {np.round(medians, 3)}; {1e3 * min(seconds):.0f} ms a step")


def nuts():
    names = ["mean", "log_variance", "mean_drift", "variance_drift"]
    report = db.validate_filter(
        drift_model(), particles=PARTICLES, steps=[9], var_names=names, draws=600, tune=300, random_seed=0
    )
    print(report)
    filtered = report.table.query("kind == 'filtered'")
    print(filtered[["variable", "entry", "step", "difference_sd", "sd_ratio", "noise_sd"]].round(2))
    for step, tree in report.references.items():
        print(step, tree.attrs)
    pf = db.ParticleFilter(drift_model(), particles=PARTICLES, random_seed=0)
    start = time.process_time()
    pf.run()
    update, refit = (time.process_time() - start) / pf.steps, report.references[29].attrs["sampling_time"]
    print(f"An update takes {update:.3f} s and a refit {refit:.0f} s, {refit / update:.0f} times as long.")


def first_steps(name):
    from filter_speed import simulate, volatility_model

    model = volatility_model(simulate(3)) if name == "volatility" else drift_model()
    particle_filter, start = db.ParticleFilter, time.process_time()
    pf = particle_filter(model, random_seed=0)
    built = time.process_time()
    for _ in range(3):
        pf.step(**{"y": 4.0} if name == "volatility" else {"dt": 1, "x": [[3, 0]], "label": [0]})
    print(f"{built - start:.1f} s to derive and check, {time.process_time() - built:.1f} s for three steps")


def compile_times():
    for name in "volatility", "drift":
        with tempfile.TemporaryDirectory() as empty:
            caches = {"NUMBA_CACHE_DIR": empty, "PYTENSOR_FLAGS": f"base_compiledir={empty}"}
            for state in "cold", "cached":
                print(f"{name}, {state}: ", end="", flush=True)
                subprocess.run([sys.executable, __file__, name], env=os.environ | caches, check=True)


if __name__ == "__main__":
    parts = {"ess": ess, "nuts": nuts, "compile": compile_times}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("part", choices=[*parts, "volatility", "drift"], metavar="{ess,nuts,compile}")
    part = parser.parse_args().part
    warnings.simplefilter("ignore", db.CollapseWarning)
    parts[part]() if part in parts else first_steps(part)

"""The filter on drifting Gaussians: its distance from NUTS, and its cost in CPU time.

python benchmarks/filter_drift.py nuts       # validate_filter, and one update beside a refit
python benchmarks/filter_drift.py wide       # the same with 3 classes and 4 features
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


def drift_model(seed=0):
    """Two classes, two features, 30 steps of 100 rows, labels at step 0 only, and unknown drift scales."""
    stream = db.simulate.rotating(steps=30, rows_per_class=50, random_seed=seed)
    return db.models.drifting_gaussians(stream.batches())


def wide_model(seed=0):
    """Three classes that wander in four features, over 25 steps of 120 rows, with labels at step 0 only."""
    rng, labels = np.random.default_rng(seed), np.arange(120) % 3
    means = 3 * np.eye(3, 4) + rng.normal(0, 0.15, (25, 3, 4)).cumsum(axis=0)
    sds = np.exp(rng.normal(0, 0.05, (25, 3, 4)).cumsum(axis=0) / 2)
    first, *later = rng.normal(means[:, labels], sds[:, labels])
    return db.models.drifting_gaussians([(first, labels), *later])


def nuts(model, steps):
    names, start = ["mean", "log_variance", "mean_drift", "variance_drift"], time.process_time()
    with warnings.catch_warnings(record=True, action="always") as caught:
        least = (
            db.ParticleFilter(model, random_seed=0).run(predictive=False)["filter_stats"]["ess"].min().item()
        )
    seconds = time.process_time() - start
    print(
        f"One filter takes {seconds:.0f} s. Its least ESS is {least:.0f}, and it gave {len(caught)} "
        "warnings.",
        flush=True,
    )
    report = db.validate_filter(
        model, steps=steps, var_names=names, replicates=4, draws=600, tune=300, random_seed=0
    )
    print(report, *(f"{step}: {tree.attrs}" for step, tree in report.references.items()), sep="\n")
    last = max(report.references)
    update, refit = seconds / (last + 1), report.references[last].attrs["sampling_time"]
    print(
        f"An update takes {update:.2f} s on average and a refit {refit:.0f} s, {refit / update:.0f} "
        "times as long."
    )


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
    parts = {
        "nuts": lambda: nuts(drift_model(), [9]),
        "wide": lambda: nuts(wide_model(), []),
        "compile": compile_times,
    }
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("part", choices=[*parts, "volatility", "drift"], metavar="{nuts,wide,compile}")
    part = parser.parse_args().part
    warnings.simplefilter("ignore", db.CollapseWarning)
    parts[part]() if part in parts else first_steps(part)

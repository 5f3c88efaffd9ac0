"""How far DriftClassifier's fast update is from the general particle filter and NUTS, on the same PyMC model.

    python benchmarks/drift_approximation.py

The classifier is pinned to one hypothesis, and all three are compared at the last of eight steps of 100 rows.
"""

import warnings

import numpy as np
from drift_speed import PINNED
from markdown_table import print_table

import driftbayes as db

CASES = {"4.2 SDs apart": 180, "2.7 SDs apart": 80}  # the angle between the classes


def compare(degrees, seed):
    stream = db.simulate.rotating(
        steps=8, rows_per_class=50, phase=np.radians(degrees), rotation=0.6, random_seed=seed
    )
    classifier = db.DriftClassifier(random_state=seed, cautious=False, **PINNED).fit(stream.X[0], stream.y[0])
    for X in stream.X[1:]:
        classifier.partial_fit(X)
    fast, model = classifier.to_datatree()["filtered"].isel(time=-1), classifier.to_pymc(stream.batches())
    nuts = db.sample_reference(model, draws=500, tune=400, random_seed=seed)
    filtered = db.ParticleFilter(model, particles=5000, random_seed=seed).run(replicates=2)
    for name, tree in (("NUTS", nuts), ("`ParticleFilter`", filtered)):
        draws, row = tree["posterior"].isel(time=-1), {"Beside": name}
        for variable in ("mean", "log_variance"):
            centre, sd = draws[variable].mean(["chain", "draw"]), draws[variable].std(["chain", "draw"])
            gap, ratio = np.abs(fast[variable] - centre) / sd, fast[f"{variable}_sd"] / sd
            text = f"{gap.mean():.2f} (worst {gap.max():.2f}); {ratio.min():.2f} to {ratio.max():.2f}"
            row[f"`{variable}`: gap in SDs; SD ratio"] = text
        yield row


if __name__ == "__main__":
    warnings.simplefilter("ignore", db.DriftWarning)
    print_table({"Classes": name} | row for name, case in CASES.items() for row in compare(case, seed=1000))

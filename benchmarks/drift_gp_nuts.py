"""DriftGPClassifier against NUTS on the PyMC model that it filters.

    python benchmarks/drift_gp_nuts.py [--classes 2 3] [--particles 16 400] [--seeds 5]

The classes take turns along one feature, and slide along it over four unevenly spaced batches of 30 rows.
Each method gives class probabilities for the last batch, after its labels. The kernel is given, and both
drift rates are unknown. The feature takes six values, so that every seed has the same inducing points, and
therefore the same model.
"""

import argparse

import numpy as np
from scipy.special import softmax

import driftbayes as db
from driftbayes.models import kernels


def sliding(classes, rng):
    x = np.linspace(-2, 2, 6).repeat(5)[:, None]
    for step, dt in enumerate([1.0, 1.0, 2.0, 0.5]):
        truth = softmax(2 * np.cos(x + 0.4 * step + 2 * np.arange(classes)), axis=1)
        yield x, rng.multinomial(1, truth).argmax(axis=1), dt


def filtered(batches, particles, seed):
    """Return the classifier, and the last batch's probabilities."""
    classifier = db.DriftGPClassifier(
        4 * kernels.named("matern52", 1),
        learn_kernel=False,
        n_inducing=6,
        particles=particles,
        random_state=seed,
    )
    return classifier, [classifier.update(*batch) for batch in batches][-1]


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--classes", nargs="+", type=int, default=[2, 3])
    parser.add_argument("--particles", nargs="+", type=int, default=[16, 400])
    parser.add_argument("--seeds", type=int, default=5)
    options = parser.parse_args()

    print("| Classes | Particles | Total variation | Worst seed | R-hat | Bulk ESS | Divergences |")
    print("|---" * 7 + "|")
    for classes in options.classes:
        batches = list(sliding(classes, np.random.default_rng(0)))
        model = filtered(batches, 16, 0)[0].to_pymc(batches)
        tree = db.sample_reference(model, draws=1500, tune=400, chains=2, random_seed=0)
        exact = tree["posterior"]["probability"].mean(("chain", "draw")).to_numpy()[-30:]
        checks = "{max_r_hat:.3f} | {min_ess_bulk:.0f} | {divergences}".format(**tree.attrs)
        for particles in options.particles:
            distances = [
                np.abs(filtered(batches, particles, seed)[1] - exact).sum(axis=1).mean() / 2
                for seed in range(options.seeds)
            ]
            row = f"{classes} | {particles} | {np.mean(distances):.3f} | {max(distances):.3f} | {checks}"
            print(f"| {row} |", flush=True)


if __name__ == "__main__":
    main()

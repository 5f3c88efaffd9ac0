"""The filter beside exact answers on long series: the Kalman filter, and integration on a grid.

python benchmarks/filter_exact.py
"""

import numpy as np
import pymc as pm
from scipy import special, stats

import driftbayes as db

STEPS, PARTICLES, REPLICATES = 300, 5000, 16
PERSISTENCE, SCALE = 0.95, 0.3

# Each likelihood, given the state, in SciPy and in PyMC.
LIKELIHOODS = {
    "Gaussian": (lambda h: stats.norm(h), lambda h, **seen: pm.Normal("y", h, **seen)),
    "Volatility": (
        lambda h: stats.norm(0, np.exp(h / 2)),
        lambda h, **seen: pm.Normal("y", 0, pm.math.exp(h / 2), **seen),
    ),
    "Poisson": (
        lambda h: stats.poisson(np.exp(h)),
        lambda h, **seen: pm.Poisson("y", pm.math.exp(h), **seen),
    ),
}


def kalman(y, scales):
    """Return the filtered means and SDs and the log evidence, with the scale averaged over equal odds."""
    mean, variance, evidence, moments = np.zeros_like(scales), np.ones_like(scales), 0.0, []
    for value in y:
        evidence += stats.norm.logpdf(value, mean, np.sqrt(variance + 1))
        mean, variance = (mean + variance * value) / (variance + 1), variance / (variance + 1)
        odds = special.softmax(evidence)
        moments.append((odds @ mean, np.sqrt(odds @ (variance + (mean - odds @ mean) ** 2))))
        mean, variance = PERSISTENCE * mean, PERSISTENCE**2 * variance + scales**2
    return *np.transpose(moments), special.logsumexp(evidence) - np.log(len(scales))


def on_a_grid(y, given):
    grid, width = np.linspace(-7, 7, 701, retstep=True)
    mass, move = (
        width * stats.norm.pdf(grid),
        width * stats.norm.pdf(grid[:, None], PERSISTENCE * grid, SCALE),
    )
    likelihood, evidence, moments = given(grid), 0.0, []
    for value in y:
        mass *= likelihood.pmf(value) if y.dtype.kind == "i" else likelihood.pdf(value)
        evidence += np.log(mass.sum())
        mass /= mass.sum()
        moments.append((grid @ mass, np.sqrt((grid - grid @ mass) ** 2 @ mass)))
        mass = move @ mass
    return *np.transpose(moments), evidence


def compare(name, declare, y, exact, scale=lambda: SCALE):
    means, sds, evidence = exact
    with pm.Model(coords={"time": range(STEPS)}) as model:
        h = pm.AR("h", [PERSISTENCE], sigma=scale(), init_dist=pm.Normal.dist(), dims="time")
        declare(h, observed=y, dims="time")
    result = db.ParticleFilter(model, particles=PARTICLES, random_seed=0).run(replicates=REPLICATES, draws=1)
    mean, sd, error = result["summary"]["h"].sel(statistic=["mean", "sd", "mcse_mean"]).to_numpy()
    found = result["filter_stats"]["log_evidence"].to_numpy() - evidence
    print(
        f"| {name} | {np.abs((mean - means) / sds).max():.3f} | {np.std((mean - means) / error):.2f} "
        f"| {(sd / sds).min():.3f} to {(sd / sds).max():.3f} | {found.mean():+.2f} ± {stats.sem(found):.2f} |"
    )


def main():
    rng = np.random.default_rng(0)
    path = [rng.normal()]
    for _ in range(STEPS - 1):
        path.append(PERSISTENCE * path[-1] + SCALE * rng.normal())
    print(
        "| Model | Worst mean, in SDs | Spread of the means, in MCSEs | SD ratios | Log evidence less exact |"
    )
    for name, (given, declare) in LIKELIHOODS.items():
        y = given(np.array(path)).rvs(random_state=rng)
        compare(name, declare, y, kalman(y, np.array([SCALE])) if name == "Gaussian" else on_a_grid(y, given))
        if name == "Gaussian":
            scales = stats.lognorm(0.7, scale=np.exp(-1)).ppf((np.arange(2000) + 0.5) / 2000)
            compare(
                "Gaussian, scale learned", declare, y, kalman(y, scales), lambda: pm.LogNormal("s", -1, 0.7)
            )


if __name__ == "__main__":
    main()

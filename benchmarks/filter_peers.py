"""Learning static parameters beside other libraries, in CPU time.

    python benchmarks/filter_peers.py particles PYTHON   # SMC² and PMMH; see filter_speed.py for that Python
    python benchmarks/filter_peers.py nuts               # effective draws a second, on linear-Gaussian models

Beside `particles`, the model is stochastic volatility with two unknown parameters, and the numbers of
particles, moves and iterations are equal. NUTS's times leave out its compiling; ours include deriving the
model.
"""

import argparse
import json
import logging
import subprocess
import time
import warnings

import numpy as np
from filter_speed import PERSISTENCE, simulate
from markdown_table import print_table

STEPS, OUTER, INNER, ITERATIONS = 100, 200, 64, 2000


def timed(function):
    began = time.process_time()
    return function(), time.process_time() - began


def theirs(moves):
    import particles
    from particles import distributions, mcmc, smc_samplers, state_space_models

    class Volatility(state_space_models.StateSpaceModel):
        def PX0(self):
            return distributions.Normal(self.mean, 1.0)

        def PX(self, t, xp):
            return distributions.Normal(self.mean + PERSISTENCE * (xp - self.mean), np.exp(self.log_scale))

        def PY(self, t, xp, x):
            return distributions.Normal(0.0, np.exp(x / 2))

    prior = distributions.StructDist(
        {"mean": distributions.Normal(-1, 1), "log_scale": distributions.Normal(-1.5, 0.5)}
    )
    given = {"ssm_cls": Volatility, "prior": prior, "data": simulate(STEPS)}
    nested = smc_samplers.SMC2(**given, init_Nx=INNER, len_chain=moves + 1, wastefree=False)
    chain = mcmc.PMMH(**given, Nx=INNER, niter=ITERATIONS)
    particles.SMC(
        fk=smc_samplers.SMC2(**given | {"data": simulate(5)}, wastefree=False), N=10
    ).run()  # compiles
    print(json.dumps([timed(particles.SMC(fk=nested, N=OUTER).run)[1], timed(chain.run)[1]]))


def beside_particles(python):
    import pymc as pm

    import driftbayes as db
    from driftbayes.inference import reference, smc
    from driftbayes.inference.smc import effort, moves, nested

    with pm.Model(coords={"time": range(STEPS)}) as model:
        mean, scale = pm.Normal("mean", -1, 1), pm.math.exp(pm.Normal("log_scale", -1.5, 0.5))
        h = pm.AR("h", [PERSISTENCE], sigma=scale, init_dist=pm.Normal.dist(), dims="time")
        pm.Normal("y", 0, pm.math.exp((mean + h) / 2), observed=np.array(simulate(STEPS)), dims="time")
    effort.MOST_PARTICLES, sweeps = INNER, []

    def counted(*given):
        moved = moves.rejuvenate(*given)
        sweeps.append(moved.sweeps)
        return moved

    nested.rejuvenate = counted
    pf = db.ParticleFilter(model, particles=OUTER, proposal="bootstrap", threads=1, random_seed=0)
    pf.run()
    seconds = [timed(lambda: pf.run(predictive=False))[1]]
    each, space = int(np.mean(sweeps)), pf._known.stream.sampler.space  # rounded in the peer's favour
    chains = reference.Chains.tuned(space, STEPS, INNER, 0, 1, lambda _: None)
    assert isinstance(chains.sampler, smc.NestedSampler)
    chains.sample(0, tune=1, draws=10, thin=1, threads=1)
    seconds.append(timed(lambda: chains.sample(0, tune=200, draws=ITERATIONS - 200, thin=1, threads=1))[1])
    peer = json.loads(subprocess.check_output([python, __file__, "theirs", str(each)]).splitlines()[-1])
    names = (
        f"SMC², {OUTER} by {INNER} particles and {each} moves",
        f"PMMH, {ITERATIONS:,} iterations of {INNER} particles",
    )
    for name, own, other in zip(names, seconds, peer, strict=True):
        yield {
            "Method": name,
            "driftbayes": f"{own:.2f} s",
            "`particles`": f"{other:.0f} s",
            "Ratio": f"{other / own:.0f}",
        }


def beside_nuts():
    import arviz as az
    import nutpie
    import pandas as pd
    import pymc as pm
    import pytensor.tensor as pt
    from filter_long import SCALES, declare, series
    from pymc_extras.statespace import structural

    import driftbayes as db

    def marginalised(y):
        structure = (
            structural.LevelTrend(order=1, name="level") + structural.MeasurementError(name="noise")
        ).build(verbose=False)
        with pm.Model(coords=structure.coords) as model:
            pm.Deterministic("P0", pt.eye(1), dims=structure.param_dims["P0"])
            pm.Deterministic("initial_level", pt.zeros(1), dims=structure.param_dims["initial_level"])
            pm.Deterministic(
                "sigma_level", pm.HalfNormal("drift")[None], dims=structure.param_dims["sigma_level"]
            )
            pm.Deterministic("sigma_noise", pm.HalfNormal("noise"))
            structure.build_statespace_graph(
                pd.DataFrame({"y": y}, index=pd.date_range("2020", periods=len(y)))
            )
        return model

    def rate(sample):
        trace, seconds = timed(sample)
        return (
            min(float(size) for size in az.ess(trace["posterior"].to_dataset()[list(SCALES)]).values())
            / seconds
        )

    def by_nuts(model):
        compiled = nutpie.compile_pymc_model(model, var_names=list(SCALES))
        return rate(lambda: nutpie.sample(compiled, chains=4, tune=500, cores=1, seed=0, progress_bar=False))

    def by_filter(model, replicates=40):
        """A filter's effective draws are the posterior's variance over that of its mean between seeds."""
        result, seconds = timed(
            lambda: db.ParticleFilter(model, threads=1, random_seed=0).run(
                replicates=replicates, draws=1, predictive=False
            )
        )
        last = result["summary"].to_dataset()[list(SCALES)].isel(time=-1, drop=True).to_pandas()
        return float(((last.loc["sd"] / last.loc["mcse_mean"]) ** 2).min()) / seconds

    db.sample_particle_mcmc(declare(series(5, 0)))
    for steps in 100, 1000:
        y = series(steps, 0)
        model = declare(y)
        ours = (
            by_filter(model),
            rate(lambda model=model: db.sample_particle_mcmc(model, draws=5000, threads=1, random_seed=0)),
        )
        peers = {"NUTS": by_nuts(model), "NUTS through pymc-extras": by_nuts(marginalised(y))}
        cells = {name: f"{x:.0f} ({ours[0] / x:.0f}×, {ours[1] / x:.0f}×)" for name, x in peers.items()}  # noqa: RUF001
        yield {
            "Steps": steps,
            "The filter": f"{ours[0]:.0f}",
            "`sample_particle_mcmc`": f"{ours[1]:.0f}",
        } | cells


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("part", choices=["particles", "nuts", "theirs"], metavar="{particles,nuts}")
    parser.add_argument("python", nargs="?")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    if options.part == "theirs":
        theirs(int(options.python))
    else:
        print_table(beside_particles(options.python) if options.part == "particles" else beside_nuts())

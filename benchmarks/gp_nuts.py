"""How far GPClassifier lies from NUTS on the PyMC model, in total variation over test rows.

NUTS samples every hyperparameter of every feature, and takes nothing from the fit that it judges.
"""

import argparse

import arviz_stats
import numpy as np
import pymc as pm
from gp_data import load

import driftbayes as db
from driftbayes.estimators.inputs import Scaling
from driftbayes.inference import gp
from driftbayes.models import kernels, softmax_gp


def nuts_probabilities(X, y, queries, draws, chains):
    scaling = Scaling.of(X)
    model, form = softmax_gp(scaling(X), y), kernels.KernelForm.of(None, X.shape[1])
    trace = pm.sample(
        draws,
        tune=500,
        chains=chains,
        cores=1,
        target_accept=0.9,
        model=model,
        random_seed=0,
        progressbar=False,
    )
    for names in (["latent"], ["amplitude", "typical_relevance", "relevance", "parameters"]):
        summary = arviz_stats.summary(trace, var_names=names, kind="diagnostics", round_to="none")
        print(
            f"  {', '.join(names)}: R-hat {summary['r_hat'].max():.3f}, ESS {summary['ess_bulk'].min():.0f}"
        )
    print(f"  {int(trace['sample_stats']['diverging'].sum())} divergences in {chains * draws} draws")
    posterior = gp.from_nuts(trace, gp.Hyperparameters.as_given(form), scaling(X), np.random.default_rng(0))
    return posterior.probabilities(gp.Covariance.of(form), scaling(queries))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("problems", nargs="+", choices=["iris", "wine"])
    parser.add_argument("--seed", type=int, default=0, help="of the split")
    parser.add_argument("--draws", type=int, default=5000, help="for each chain")
    parser.add_argument("--chains", type=int, default=4)
    parser.add_argument("--rows", type=int, help="train on only this many; NUTS costs their cube")
    arguments = parser.parse_args()
    for problem in arguments.problems:
        print(problem)
        X, queries, y, _ = load(problem, arguments.seed)
        X, y = X[: arguments.rows], y[: arguments.rows]
        expected = nuts_probabilities(X, y, queries, arguments.draws, arguments.chains)
        for inference in ("auto", "laplace"):
            found = db.GPClassifier(inference=inference, random_state=0).fit(X, y).predict_proba(queries)
            print(
                f"  {inference}: distance {np.abs(found - expected).sum(axis=1).mean() / 2:.4f}", flush=True
            )

"""How far each way of inferring lies from NUTS on the same PyMC model, in total variation over test rows."""

import argparse
import time

import arviz_stats
import numpy as np
from gp_data import load

import driftbayes as db

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("problems", nargs="+", choices=["iris", "wine"])
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    for problem in arguments.problems:
        X, queries, y, _ = load(problem, arguments.seed)
        began = time.process_time()
        reference = db.GPClassifier(inference="nuts", random_state=0).fit(X, y)
        seconds, expected, trace = (
            time.process_time() - began,
            reference.predict_proba(queries),
            reference.to_datatree(),
        )
        summary = arviz_stats.summary(trace, kind="diagnostics", round_to="none")
        print(
            f"{problem}: NUTS kept {np.count_nonzero(reference.relevance_)} of {X.shape[1]} features "
            f"and took {seconds:.0f} CPU seconds; R-hat <= {summary['r_hat'].max():.3f}, "
            f"ESS >= {summary['ess_bulk'].min():.0f}, "
            f"{int(trace['sample_stats']['diverging'].sum())} divergences"
        )
        for inference in ("auto", "laplace"):
            began = time.process_time()
            fitted = db.GPClassifier(inference=inference, random_state=0).fit(X, y)
            seconds = time.process_time() - began
            distance = np.abs(fitted.predict_proba(queries) - expected).sum(axis=1).mean() / 2
            print(f"  {inference}: distance {distance:.4f}, {seconds:.2f} CPU seconds", flush=True)

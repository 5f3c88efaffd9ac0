"""Between the PyMC model and the fast fit: where NUTS starts, and how its draws predict."""

import numpy as np
import pymc as pm
import xarray as xr

from driftbayes.models import kernels

from ..numerics.arrays import Array
from .covariance import Hyperparameters
from .posterior import Posterior


def start_at(model: pm.Model, at: Hyperparameters) -> None:
    """Make samplers of a :func:`driftbayes.models.softmax_gp` model start from these hyperparameters."""
    for variable in model.free_RVs:
        if hasattr(at, variable.name):
            model.set_initval(variable, np.maximum(getattr(at, variable.name), 1e-12))


def from_nuts(trace: xr.DataTree, given: Hyperparameters, X: Array, rng: np.random.Generator) -> Posterior:
    """Turn draws of the PyMC model into a posterior that predicts. What was fixed stays as ``given``."""
    posterior = trace["posterior"].to_dataset()
    draws = {str(name): values.values.reshape(-1, *values.shape[2:]) for name, values in posterior.items()}
    weights = draws["whitened"].astype(np.float32)
    hyperparameters = [given]
    if "amplitude" in draws:
        hyperparameters = [
            Hyperparameters(
                given.columns,
                draws["relevance"][index],
                float(draws["typical_relevance"][index]),
                float(draws["amplitude"][index]),
                draws["parameters"][index] if "parameters" in draws else given.parameters,
            )
            for index in range(len(weights))
        ]
    noise = rng.standard_normal((len(weights), weights.shape[2]), dtype=np.float32)
    order = posterior["ordered_row"].values.astype(np.int64)
    return Posterior(
        points=X[np.ix_(order, given.columns)],
        point_rows=order,
        hyperparameters=hyperparameters,
        weights=weights,
        noise=noise,
        n_chains=posterior.sizes["chain"],
        jitter=kernels.JITTER,
        one_vs_rest=False,
    )

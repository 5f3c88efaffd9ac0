"""The transformed variance model of Khan, Bouaynaya and Polikar (eqs. 6 to 10)."""

import numpy as np
import pymc as pm
from numpy.typing import ArrayLike


def log_variance_walk(
    residuals: ArrayLike,
    *,
    walk_variance: float = 3e-4,
    initial_mean: float = 0.0,
    initial_variance: float = 10.0,
) -> pm.Model:
    """Declare a drifting variance, seen through pairs of zero-mean Gaussian values.

    ::

        z[m] = log((x[2m-1]² + x[2m]²) / 2)                          eqs. 6 and 7
        log_variance[m] ~ Normal(log_variance[m-1], walk_variance)   eq. 9
        z[m] = log_variance[m] + minimum-Gumbel noise                eqs. 8 and 10

    PyMC's Gumbel is that of a maximum, so the observed variable is ``minus_z``.

    Parameters
    ----------
    residuals : array-like of shape (values,)
        One feature of one class, less its mean. An odd last value is left out.
    walk_variance : float, default 3e-4
        The variance of a step between pairs. The paper's is 1.
    initial_mean, initial_variance : float, default 0 and 10
        The prior of the first pair's log-variance.

    Returns
    -------
    pm.Model
        With ``log_variance`` along the dimension ``time``, one step for each pair.

    Examples
    --------
    >>> model = db.models.log_variance_walk(np.random.default_rng(0).normal(0, 2, size=200))
    """
    values = np.asarray(residuals, dtype=float)
    if values.ndim != 1 or values.size < 4 or not np.isfinite(values).all():
        raise ValueError("residuals must be a vector of at least four finite numbers.")
    if not (walk_variance > 0 and initial_variance > 0):
        raise ValueError("walk_variance and initial_variance must be positive.")
    pairs = values[: values.size // 2 * 2].reshape(-1, 2)
    # Far below the variance, z only shifts the log density by a constant, so a floor makes a zero safe.
    z = np.log(np.maximum((pairs**2).mean(axis=1), np.finfo(float).tiny))

    with pm.Model(coords={"time": np.arange(len(z))}) as model:
        log_variance = pm.GaussianRandomWalk(
            "log_variance",
            sigma=np.sqrt(walk_variance),
            init_dist=pm.Normal.dist(initial_mean, np.sqrt(initial_variance)),
            dims="time",
        )
        pm.Gumbel("minus_z", mu=-log_variance, beta=1.0, observed=-z, dims="time")
    return model

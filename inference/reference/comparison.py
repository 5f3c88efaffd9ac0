"""Replicate filters beside a reference posterior, entry by entry."""

import arviz as az
import numpy as np
import pandas as pd
import xarray as xr
from scipy import stats

from ..numerics.arrays import Array

ALLOWED_ERRORS = 3.0
"""How many Monte Carlo standard errors a difference may have on top of the tolerance."""
LARGEST_NOISE = 0.5
"""A filter whose mean moves from seed to seed by more posterior SDs than this is too noisy to pass."""
_HEAVY_TAILS = 30.0  # a kurtosis


def compare(
    means: Array, sds: Array, particles: Array, reference: xr.DataArray, tolerance: float
) -> pd.DataFrame:
    """Return one row for each entry of a variable that the reference does not find constant.

    Where a few draws carry an entry's variance, it is compared by its normal scores among the reference's
    draws (Vehtari and others, 2021).

    Parameters
    ----------
    means, sds : arrays of shape (replicates, ...)
        Each filter's own. Pooling their draws would hide that each is too narrow.
    particles : array of shape (replicates, ..., draws)
        Of equal weight. They stand in for those where the tails are too heavy for moments.
    reference : DataArray of shape (chain, draw, ...)
    tolerance : float
    """
    replicates, draws = len(means), reference.to_numpy().astype(float)
    draws = draws.reshape(*draws.shape[:2], -1)
    varies = draws.std(axis=(0, 1)) > 1e-12 * np.abs(draws).max(axis=(0, 1))
    draws, means, sds = (
        draws[..., varies],
        means.reshape(replicates, -1)[:, varies],
        sds.reshape(replicates, -1)[:, varies],
    )
    if not varies.any():
        return pd.DataFrame()
    moments = {"filter_mean": means.mean(axis=0), "reference_mean": draws.mean(axis=(0, 1))}
    moments["reference_sd"] = draws.std(axis=(0, 1), ddof=1)
    particles = particles.reshape(replicates, len(varies), -1)[:, varies]
    for entry in np.flatnonzero(stats.kurtosis(draws, axis=(0, 1), fisher=False) > _HEAVY_TAILS):
        values = np.unique(draws[..., entry])
        if len(values) > draws[..., entry].size / 2:  # a rare whole number has no tail
            scores = stats.norm.ppf((np.arange(len(values)) + 0.5) / len(values))
            draws[..., entry], own = (
                np.interp(x, values, scores) for x in (draws[..., entry], particles[:, entry])
            )
            means[:, entry], sds[:, entry] = own.mean(axis=1), own.std(axis=1)
    mean, sd = draws.mean(axis=(0, 1)), draws.std(axis=(0, 1), ddof=1)
    mean_error, sd_error = (
        az.mcse(draws, method=method, chain_axis=0, draw_axis=1) / sd for method in ("mean", "sd")
    )

    difference, noise = (means.mean(axis=0) - mean) / sd, means.std(axis=0, ddof=1) / sd
    difference_error = np.hypot(mean_error, noise / np.sqrt(replicates))
    ratio = sds.mean(axis=0) / sd
    ratio_error = np.hypot(ratio * sd_error, sds.std(axis=0, ddof=1) / sd / np.sqrt(replicates))
    entries = [
        ", ".join(str(reference[dim].values[i]) for dim, i in zip(reference.dims[2:], index, strict=True))
        for index in np.ndindex(reference.shape[2:])
    ]
    return pd.DataFrame(
        {
            "entry": np.array(entries, dtype=object)[varies],
            **moments,
            "difference_sd": difference,
            "difference_mcse": difference / difference_error,
            "sd_ratio": ratio,
            "noise_sd": noise,
            "passed": (np.abs(difference) <= tolerance + ALLOWED_ERRORS * difference_error)
            & (np.abs(ratio - 1) <= tolerance + ALLOWED_ERRORS * ratio_error)
            & (noise <= LARGEST_NOISE),
        }
    )

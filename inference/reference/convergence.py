"""Whether chains have converged."""

import warnings
from typing import Any

import arviz as az
import numpy as np
import xarray as xr

LARGEST_R_HAT = 1.02
"""Of hundreds of well-mixed quantities, the worst is often above the usual 1.01 by chance."""
LEAST_ESS = 400
LARGEST_DIVERGENT_SHARE = 0.001


def diagnose(tree: xr.DataTree, names: list[str]) -> dict[str, Any]:
    """Return the worst R-hat and bulk ESS of the named variables, the divergences, and what is wrong."""
    posterior, stats = tree["posterior"].to_dataset()[names], tree["sample_stats"]
    diverging = stats["diverging"] if "diverging" in stats else np.zeros(1)
    if "diverging" not in stats and stats["moved"].any("draw").all() | (stats["lp"].std() == 0):
        # An entry may be certain, or nearly, as a first value or a regime often is. That is no fault of the
        # chains.
        varying = {name: _varying(values) for name, values in posterior.items()}
        posterior = xr.Dataset({name: values for name, values in varying.items() if values.size})
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # a stuck chain has no variance
        r_hats = {name: float(x.fillna(np.inf).max()) for name, x in az.rhat(posterior).items()}
        sizes = {name: float(x.fillna(0).min()) for name, x in az.ess(posterior, method="bulk").items()}
    r_hats, sizes = r_hats or {"": 1.0}, sizes or {"": float(stats["lp"].size)}
    slowest, scarcest = max(r_hats, key=r_hats.__getitem__), min(sizes, key=sizes.__getitem__)
    checks = {
        f"R-hat is {r_hats[slowest]:.3f} for {slowest!r}": r_hats[slowest] <= LARGEST_R_HAT,
        f"the bulk ESS is {sizes[scarcest]:.0f} for {scarcest!r}": sizes[scarcest] >= LEAST_ESS,
        f"{int(diverging.sum())} transitions diverged": diverging.mean() <= LARGEST_DIVERGENT_SHARE,
    }
    problems = [problem for problem, fine in checks.items() if not fine]
    return {
        "converged": int(not problems),  # netCDF has no booleans
        "problems": "; ".join(problems),
        "max_r_hat": r_hats[slowest],
        "min_ess_bulk": sizes[scarcest],
        "divergences": int(diverging.sum()),
    }


def _varying(values: xr.DataArray) -> xr.DataArray:
    draws = values.to_numpy().reshape(*values.shape[:2], -1).astype(float)
    unusual = ~np.isclose(draws, np.median(draws, axis=(0, 1)), rtol=1e-9, atol=0)
    return xr.DataArray(
        draws[..., unusual.mean(axis=(0, 1)) > 0.01], dims=("chain", "draw", f"{values.name} entry")
    )

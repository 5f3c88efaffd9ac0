"""The bounded record of a stream's recent steps, and its form for ArviZ."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    import xarray as xr

type Record = dict[str, Any]
"""One step's summaries: numbers, and arrays whose dimensions the classifier declares.

An entry named after a dimension (``class``, ``feature``) holds the positions that this step covers.
"""

TRACK_DIMS = dict.fromkeys(("mean", "mean_sd", "log_variance", "log_variance_sd"), ("class", "feature"))
"""The arrays of a classifier that tracks each class's moments."""


def summarise_probabilities(probabilities: NDArray[np.float64]) -> Record:
    """Return each class's expected ``share`` of a batch, and the mean probability of the predictions."""
    rows, classes = probabilities.shape
    if not rows:
        return {"share": np.full(classes, np.nan), "confidence": np.nan}
    by_class = np.ascontiguousarray(probabilities.T)  # NumPy is slow to reduce over a short last axis
    return {"share": by_class.sum(axis=1) / rows, "confidence": by_class.max(axis=0).sum() / rows}


def stack_records(
    records: Sequence[Record], dims: Mapping[str, tuple[str, ...]], coords: Mapping[str, Sequence[Any]]
) -> "xr.Dataset":
    """Stack the arrays named in ``dims`` along ``time``, with NaN where a step did not cover an entry."""
    import xarray as xr

    used = {dim for names in dims.values() for dim in names}
    covered = {dim: np.unique(np.concatenate([record[dim] for record in records])) for dim in used}
    variables = {}
    for name, names in dims.items():
        values = np.full([len(records)] + [len(covered[dim]) for dim in names], np.nan)
        for row, record in zip(values, records, strict=True):
            row[np.ix_(*(np.searchsorted(covered[dim], record[dim]) for dim in names))] = record[name]
        variables[name] = (("time", *names), values)
    labels = {dim: np.asarray(coords[dim])[covered[dim]] for dim in used}
    steps = {"time": [record["time"] for record in records], "step": ("time", [r["step"] for r in records])}
    return xr.Dataset(variables, coords=labels | steps)


def draw_posterior(filtered: "xr.Dataset", draws: int, rng: np.random.Generator) -> "xr.Dataset":
    """Draw every ``name`` that has a ``name_sd`` from its Gaussian marginal, each entry on its own."""
    import xarray as xr

    variables = {}
    for name, mean in filtered.items():
        if f"{name}_sd" in filtered:
            noise = rng.standard_normal((1, draws, *mean.shape))
            values = mean.to_numpy() + filtered[f"{name}_sd"].to_numpy() * noise
            variables[name] = (("chain", "draw", *mean.dims), values)
    return xr.Dataset(variables, coords={"chain": [0], "draw": np.arange(draws), **filtered.coords})

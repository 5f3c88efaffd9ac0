"""Values of a model's static parameters as users give them: in batches, or in a posterior."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from driftbayes.inference import numerics, state_space


def batch_of_values(
    space: state_space.StateSpace, given: Mapping[str, Any]
) -> tuple[tuple[int, ...], dict[str, numerics.Array]]:
    """Return the batch's shape, and each value with the batch flattened along a last axis."""
    parameters, values, batches = {p.name: p for p in space.prior.parameters}, {}, {}
    for name, value in given.items():
        if name not in parameters:
            raise ValueError(f"The model has no static parameter {name!r}. It has {list(parameters)}.")
        if isinstance(value, pd.Series | pd.DataFrame | xr.DataArray):
            axes = [(dim, tuple(space.coords.get(dim, ()))) for dim in space.variables[name].dims]
            value = state_space.in_order(name, value, axes)
        try:
            values[name], shape = np.asarray(value, dtype=float), parameters[name].shape
        except (TypeError, ValueError) as error:
            raise ValueError(f"{name!r} must be numeric: {error}.") from error
        batches[name] = values[name].shape[: max(values[name].ndim - len(shape), 0)]
        if values[name].shape != (*batches[name], *shape) or not values[name].size:
            raise ValueError(
                f"{name!r} has shape {values[name].shape}, which must end in its own shape, {shape}."
            )
    try:
        batch = np.broadcast_shapes(*batches.values())
    except ValueError as error:
        raise ValueError(f"The batches of values do not broadcast against each other: {batches}.") from error
    shapes = {name: parameters[name].shape for name in values}
    flat = {
        name: np.broadcast_to(x, (*batch, *shapes[name])).reshape(-1, *shapes[name])
        for name, x in values.items()
    }
    return batch, {name: np.moveaxis(x, 0, -1) for name, x in flat.items()}


def posterior_draws(
    space: state_space.StateSpace, trace: Any, names: Sequence[str]
) -> dict[str, numerics.Array]:
    """Return the named parameters' draws from all chains, along a last axis."""
    if isinstance(trace, xr.DataTree) and "posterior" in trace.children:
        trace = trace["posterior"]
    if not isinstance(trace, xr.DataTree | xr.Dataset) or not {"chain", "draw"} <= set(trace.dims):
        raise ValueError("trace must be a DataTree with a posterior group, as pm.sample returns.")
    if missing := [name for name in names if name not in trace.data_vars]:
        raise ValueError(f"The trace has no draws of {missing}. Fit it to this model.")
    return batch_of_values(space, {name: trace[name].transpose("chain", "draw", ...) for name in names})[1]

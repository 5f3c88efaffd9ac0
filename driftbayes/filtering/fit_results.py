"""A fit as the tree that ``pm.sample`` would return."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
import xarray as xr
from pymc.backends.arviz import find_constants, find_observations

from driftbayes.inference import joint, numerics

from . import results
from .coordinates import coordinate
from .fitting import Fitted

_CHAINS = 4


def table_tree(fitted: Fitted, model: pm.Model) -> xr.DataTree:
    """Return the result for a model's own data."""
    known, fit = fitted.known, fitted.known.fit
    with numerics.one_blas_thread():
        outcomes = joint.outcomes_of(
            model, fitted.values, known.settings.rng(0), known.density.cost if fit else 0
        )
    if fit is not None:
        fit.reported = outcomes.posterior
    groups = {
        "posterior": _dataset(model, outcomes.posterior, draws=True),
        "log_likelihood": _dataset(model, outcomes.log_likelihood, draws=True),
        "sample_stats": _statistics(fitted),
        "observed_data": _dataset(model, find_observations(model), draws=False),
        "constant_data": _dataset(model, find_constants(model), draws=False),
    }
    return xr.DataTree.from_dict({name: group for name, group in groups.items() if group.data_vars})


def stream_tree(fitted: Fitted) -> xr.DataTree:
    """Return the result for steps that were given one by one, whose times are their numbers."""
    space, steps = fitted.known.stream.sampler.space, fitted.known.steps
    values = {name: x for name, x in fitted.values.items() if name in space.reported}
    lengths = [
        x.shape[axis] for name, x in values.items() if (axis := space.variables[name].time_axis) is not None
    ]
    chains = [
        {name: np.moveaxis(_as_chains(x)[k], 0, -1) for name, x in values.items()}
        for k in range(_count_chains(fitted.known.settings.particles))
    ]
    tree = results.posterior_tree(space, chains, pd.RangeIndex(steps - max(lengths, default=steps), steps))
    if (statistics := _statistics(fitted)).data_vars:
        tree["sample_stats"] = statistics
    return tree


def _count_chains(draws: int) -> int:
    return 1 if draws % _CHAINS else _CHAINS


def _as_chains(values: numerics.Array) -> numerics.Array:
    """Each of these chains is several short ones, end to end."""
    chains = _count_chains(values.shape[-1])
    return np.moveaxis(values, -1, 0).reshape(chains, values.shape[-1] // chains, *values.shape[:-1])


def _statistics(fitted: Fitted) -> xr.Dataset:
    fit = fitted.known.fit
    found = {"diverging": fitted.diverged, "lp": fit.log_density if fit else None}
    return _dataset(None, {name: x for name, x in found.items() if x is not None}, draws=True)


def _dataset(model: Any, arrays: Mapping[str, Any], draws: bool) -> xr.Dataset:
    variables, coords = {}, dict[str, Any]()
    for name, given in arrays.items():
        values = _as_chains(given).copy() if draws else np.array(given)
        dims = ["chain", "draw"] * draws
        coords |= {dim: np.arange(length) for dim, length in zip(dims, values.shape, strict=False)}
        named = model.named_vars_to_dims.get(name, ()) if model else ()
        for axis, length in enumerate(values.shape[len(dims) :]):
            dim = named[axis] if axis < len(named) else None
            labels = model.coords.get(dim) if dim else None
            if (
                dim is None
                or dim in dims
                or len(coords.get(dim, range(length) if labels is None else labels)) != length
            ):
                dim, labels = f"{name}_dim_{axis}", None
            if dim not in coords:
                coords[dim] = (
                    np.arange(length)
                    if labels is None
                    else coordinate(dim, pd.Index(list(labels), tupleize_cols=False))
                )
            dims.append(dim)
        variables[name] = dims, values
    return xr.Dataset(variables, coords)

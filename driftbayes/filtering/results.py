"""Filters' results as labelled arrays that ArviZ reads."""

import math
import sys
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from driftbayes.inference import numerics, smc, state_space

from .coordinates import coordinate

INTERVAL = {"eti89_lb": 0.055, "eti89_ub": 0.945}

_LARGEST_DETERMINISTIC = 2 * 2**30  # bytes
_STOP = "constant_data/last_step_only"
_NOT_FOR_PYMC = (
    "This posterior holds only the last step of each path, and PyMC needs them whole. "
    "Pass smooth=True to run()."
)

type Draws = Mapping[str, numerics.Array]
"""Named variables with the model's own axes, and then draws."""


class LastStep(xr.DataTree):
    """A result whose posterior holds only the last step of each path.

    PyMC would take that step for every step, and give wrong predictions without a word. So the posterior
    refuses PyMC by name, and xarray passes the class on to selections and copies. A file keeps no class.
    There the empty group ``_STOP`` stops PyMC, which expects only arrays in ``constant_data``.
    """

    __slots__ = ()

    def _refuse_pymc(self) -> None:
        caller = sys._getframe(2).f_globals.get("__name__")
        if caller in ("pymc.sampling.forward", "pymc.stats.log_density"):
            raise ValueError(_NOT_FOR_PYMC)

    @property
    def dataset(self) -> Any:
        self._refuse_pymc()
        return super().dataset

    @dataset.setter
    def dataset(self, data: Any) -> None:
        xr.DataTree.dataset.fset(self, data)  # type: ignore[attr-defined]

    def to_dataset(self, *args: Any, **kwargs: Any) -> xr.Dataset:
        self._refuse_pymc()
        return super().to_dataset(*args, **kwargs)

    def items(self) -> Any:
        self._refuse_pymc()
        return super().items()

    def __getitem__(self, key: Any) -> Any:
        self._refuse_pymc()
        return super().__getitem__(key)


def posterior_tree(space: state_space.StateSpace, chains: Sequence[Draws], times: Any) -> xr.DataTree:
    """Return a tree with the group ``posterior``, at the given times."""
    dataset = draws_dataset(space, chains, times)
    static = {name for name in space.reported if space.variables[name].time_axis is None}
    has_paths = not static.issuperset(space.free)
    if has_paths and len(times) == 1 < space.steps:
        return LastStep.from_dict({"posterior": dataset, _STOP: xr.Dataset(attrs={"note": _NOT_FOR_PYMC})})
    return xr.DataTree.from_dict({"posterior": dataset})


def whole_paths_tree(space: state_space.StateSpace, chains: Sequence[Draws]) -> xr.DataTree:
    """Return a ``posterior`` of whole paths, with the ``Deterministic``s that no single step reports."""
    variables, completed = dict(space.variables), [dict(chain) for chain in chains]
    draws = sum(next(iter(chain.values()), np.empty(0)).shape[-1] for chain in chains)
    for name, (description, function) in (space.of_whole_paths or {}).items():
        if (size := 8 * draws * math.prod(description.shape)) > _LARGEST_DETERMINISTIC:
            message = f"{name!r} would take {size / 2**30:.0f} GiB, so it is left out. Ask for fewer draws."
            warnings.warn(message, stacklevel=4)
        elif draws and chains[0].keys() >= set(function.inputs):
            variables[name] = description
            for chain in completed:
                chain[name] = function(chain)
    return xr.DataTree.from_dict({"posterior": draws_dataset(replace(space, variables=variables), completed)})


def _as_declared(values: numerics.Array, dtype: str) -> numerics.Array:
    """Return counts as integers, unless some are missing."""
    is_counts = np.dtype(dtype).kind in "iu" and values.dtype.kind == "f"
    return values.astype(np.int64) if is_counts and (np.abs(values) < 2**62).all() else values


def draws_dataset(space: state_space.StateSpace, chains: Sequence[Draws], times: Any = None) -> xr.Dataset:
    """Label one mapping for each chain. Without ``times``, they cover the model's own steps and rows."""
    variables = {
        name: (
            ("chain", "draw", *space.variables[name].dims),
            _as_declared(_stacked([chain[name] for chain in chains]), space.variables[name].dtype),
        )
        for name in chains[0]
    }
    return labelled(space, xr.Dataset(variables), times)


def _stacked(chains: list[numerics.Array]) -> numerics.Array:
    """Put chains and draws first. One chain is not copied, since it may be large."""
    return np.moveaxis(chains[0][None] if len(chains) == 1 else np.stack(chains), -1, 1)


def labelled(space: state_space.StateSpace, dataset: xr.Dataset, times: Any = None) -> xr.Dataset:
    """Give a dataset the model's coordinates, or other ``times`` and so no labels for any rows."""
    coords: dict[str, Any] = {space.time_dim: pd.RangeIndex(space.steps)} | space.coords
    if times is not None:
        rows = {one.dims[one.time_axis] for one in space.variables.values() if one.time_axis is not None}
        coords = {dim: labels for dim, labels in coords.items() if dim not in rows} | {space.time_dim: times}
    coords |= {dim: pd.RangeIndex(dataset.sizes.get(dim, 0)) for dim in ("chain", "draw")}
    return dataset.assign_coords(
        {dim: coordinate(dim, labels) for dim, labels in coords.items() if dim in dataset.dims}
    )


def run_tree(
    space: state_space.StateSpace, runs: Sequence[smc.Run], settings: smc.FilterSettings, smooth: bool
) -> xr.DataTree:
    """Gather replicate runs, each as one chain."""
    time, filtered, summary = space.time_dim, xr.Dataset(), xr.Dataset()
    for name in space.reported:
        dims, draws = (time, *space.variables[name].other_dims), [run.filtered[name] for run in runs]
        means, sds = np.stack([run.means[name] for run in runs]), np.stack([run.sds[name] for run in runs])
        with np.errstate(all="ignore"):  # a vague prior's first draws may overflow
            error = (
                means.std(axis=0, ddof=1) / np.sqrt(len(runs))
                if runs[1:]
                else np.full(means.shape[1:], np.nan)
            )
            sd = np.sqrt((sds**2).mean(axis=0) + means.var(axis=0))
            summary[name] = ("statistic", *dims), np.stack([means.mean(axis=0), sd, *_interval(draws), error])
        filtered[name] = ("chain", "draw", *dims), _stacked(draws)
    by_field = zip(
        smc.StepInfo._fields, zip(*(zip(*run.infos, strict=True) for run in runs), strict=True), strict=True
    )
    stats = xr.Dataset({field: (("chain", time), np.array(values)) for field, values in by_field})
    stats["log_evidence"] = "chain", [run.past[-1].log_evidence for run in runs]

    times = space.coords.get(time, pd.RangeIndex(space.steps))
    posteriors = [run.posterior for run in runs]
    tree = whole_paths_tree(space, posteriors) if smooth else posterior_tree(space, posteriors, times[-1:])
    tree["filtered"], tree["filter_stats"] = labelled(space, filtered), labelled(space, stats)
    tree["summary"] = labelled(space, summary).assign_coords(
        statistic=coordinate("statistic", ["mean", "sd", *INTERVAL, "mcse_mean"])
    )
    if runs[0].predictive:
        tree["one_step_predictive"] = draws_dataset(space, [run.predictive for run in runs])
    tree.attrs = {"inference_library": "driftbayes", "time_dim": time, **asdict(settings)}
    return with_data(space, tree)


def _interval(chains: list[numerics.Array]) -> list[numerics.Array]:
    """Sorting in single precision is much faster than NumPy's quantiles, and as accurate as the draws."""
    count, bounds = sum(chain.shape[-1] for chain in chains), []
    places = np.array(list(INTERVAL.values())) * (count - 1)
    for start in range(0, len(chains[0]), size := max(2**18 // (count * chains[0][0, ..., 0].size or 1), 1)):
        draws = np.concatenate([chain[start : start + size] for chain in chains], axis=-1, dtype=float)
        centre = draws[..., :1]
        ordered = np.sort((draws - centre).astype(np.float32), axis=-1)
        low, high = ordered[..., places.astype(int)], ordered[..., np.ceil(places).astype(int)]
        bounds.append(centre + low + (high - low) * (places % 1))
    return list(np.moveaxis(np.concatenate(bounds), -1, 0))


def with_data(space: state_space.StateSpace, tree: xr.DataTree) -> xr.DataTree:
    """Add the groups ``observed_data`` and ``constant_data``."""
    observed = {
        name: (
            variable.dims,
            _as_declared(
                np.moveaxis(space.feeds.by_name[name].values, 0, variable.time_axis).copy(), variable.dtype
            ),
        )
        for name, variable in space.variables.items()
        if name in space.feeds.by_name and variable.time_axis is not None
    }
    steps = {
        f"{name}_step": (dims[space.variables[name].time_axis or 0], space.feeds.steps_of(name))
        for name, (dims, _) in observed.items()
        if space.time_dim not in dims
    }
    tree["observed_data"] = labelled(space, xr.Dataset(observed)).assign_coords(steps)
    if space.constant_data:
        data = labelled(space, space.constant_data.copy(deep=True))
        below = tree["constant_data"].children if "constant_data" in tree else {}
        tree["constant_data"] = xr.DataTree(data, below)
    return tree

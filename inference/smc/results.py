"""Filters' results as labelled arrays that ArviZ reads."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import xarray as xr

from ..numerics.arrays import Array
from ..state_space.space import StateSpace
from .smoothing import equal_weight, sample_paths
from .stepping import EXPORT, FilterState, Settings, StepInfo, initial_state, step

INTERVAL = {"eti89_lb": 0.055, "eti89_ub": 0.945}


def moments(values: Array, weights: Array) -> tuple[Array, Array]:
    """Return the weighted mean and standard deviation along the last axis."""
    if not weights.all():  # a dead particle may hold NaN
        values, weights = values[..., weights > 0], weights[weights > 0]
    mean = np.einsum("...p,p", values, weights)  # not BLAS, whose sums depend on the number of threads
    return mean, np.sqrt(np.einsum("...p,p", (values - mean[..., None]) ** 2, weights))


def export_rng(settings: Settings, state: FilterState) -> np.random.Generator:
    """Return a generator for drawing results, which leaves the filter's own random numbers alone."""
    return np.random.default_rng(settings.key(state.steps, EXPORT) % 2**64)


def path_values(space: StateSpace, history: Sequence[FilterState], path: Sequence[Array]) -> dict[str, Array]:
    """Return the named variables along a path, in the model's own shapes with draws last."""
    values = {}
    for name in space.reported:
        axis = space.variables[name].time_axis
        first = len(path) - 1 if axis is None else 0
        by_step = [
            space.report(name, s.steps - 1, part, s.recent)
            for s, part in zip(history[first:], path[first:], strict=True)
        ]
        values[name] = by_step[0] if axis is None else np.stack(by_step, axis=axis)
    return values


def draws_dataset(space: StateSpace, chains: Sequence[Mapping[str, Array]], times: Any) -> xr.Dataset:
    """Label arrays that have the model's own axes and then draws, one mapping for each chain."""
    dataset = xr.Dataset(
        {
            name: (
                ("chain", "draw", *space.variables[name].dims),
                np.stack([np.moveaxis(c[name], -1, 0) for c in chains]),
            )
            for name in chains[0]
        }
    )
    return _with_coords(space, dataset, times)


def _with_coords(space: StateSpace, dataset: xr.Dataset, times: Any) -> xr.Dataset:
    rows = {
        variable.dims[variable.time_axis]
        for variable in space.variables.values()
        if variable.time_axis is not None
    }
    coords = {dim: labels for dim, labels in space.coords.items() if dim not in rows}
    coords |= {dim: np.arange(dataset.sizes.get(dim, 0)) for dim in ("chain", "draw")} | {
        space.time_dim: times
    }
    return dataset.assign_coords({dim: labels for dim, labels in coords.items() if dim in dataset.dims})


@dataclass(frozen=True)
class Run:
    """One filter's pass through the model's own data. Filtered arrays have time first, and draws last."""

    history: list[FilterState]  # the last states
    infos: list[StepInfo]
    means: dict[str, Array]
    sds: dict[str, Array]
    filtered: dict[str, Array]
    posterior: dict[str, Array]


def run_filter(
    space: StateSpace, settings: Settings, *, draws: int, smooth: bool, keep: int = 1, threads: int = 1
) -> Run:
    """Filter the model's own data, keeping the last ``keep`` states."""
    state, history, infos = initial_state(settings), [], []
    rng, names = export_rng(settings, state), space.reported
    summaries: dict[str, list[tuple[Array, Array, Array]]] = {name: [] for name in names}
    for now in range(space.steps):
        state, info = step(space, settings, state, space.feeds.own(now), threads)
        infos.append(info)
        history.append(state)
        if not smooth:
            del history[: -max(keep, 1)]
        weights = state.weights
        chosen = equal_weight(weights, draws, rng)
        for name in names:
            values = space.report(name, now, state.particles, state.recent)
            summaries[name].append((*moments(values, weights), values[..., chosen]))
    means, sds, filtered = (
        {name: np.stack([row[i] for row in summaries[name]]) for name in names} for i in range(3)
    )
    through = history if smooth else history[-1:]
    posterior = path_values(space, through, sample_paths(space, through, draws, rng))
    return Run(history[len(history) - min(keep, len(history)) :], infos, means, sds, filtered, posterior)


def disagreements(runs: Sequence[Run]) -> dict[str, float]:
    """Return how far each variable's last mean differs between replicates, in their own posterior SDs."""
    found = {}
    for name in runs[0].means if len(runs) > 1 else ():
        means, sds = np.stack([(run.means[name][-1], run.sds[name][-1]) for run in runs], axis=1)
        rounding = 1e-12 * np.abs(means).max(axis=0) + np.finfo(float).tiny
        found[name] = float(np.max(means.std(axis=0, ddof=1) / (sds.mean(axis=0) + rounding), initial=0.0))
    return found


def to_datatree(space: StateSpace, runs: Sequence[Run], settings: Settings, smooth: bool) -> xr.DataTree:
    """Gather replicate runs, each as one chain."""
    time = space.time_dim
    times = space.coords.get(time, np.arange(space.steps))
    filtered, summary = xr.Dataset(), xr.Dataset()
    for name in space.reported:
        dims = (time, *space.variables[name].other_dims)
        draws = np.stack([np.moveaxis(run.filtered[name], -1, 0) for run in runs])
        means, sds = np.stack([run.means[name] for run in runs]), np.stack([run.sds[name] for run in runs])
        error = (
            means.std(axis=0, ddof=1) / np.sqrt(len(runs))
            if len(runs) > 1
            else np.full(means.shape[1:], np.nan)
        )
        interval = np.quantile(draws.astype(float), list(INTERVAL.values()), axis=(0, 1))
        sd = np.sqrt((sds**2).mean(axis=0) + means.var(axis=0))
        filtered[name] = ("chain", "draw", *dims), draws
        summary[name] = ("statistic", *dims), np.stack([means.mean(axis=0), sd, *interval, error])
    stats = xr.Dataset(
        {
            field: (("chain", time), [[getattr(info, field) for info in run.infos] for run in runs])
            for field in StepInfo._fields
        }
    )
    stats["log_evidence"] = stats["log_evidence_increment"].sum(time)
    groups = {
        "posterior": draws_dataset(space, [run.posterior for run in runs], times if smooth else times[-1:]),
        "filtered": _with_coords(space, filtered, times),
        "summary": _with_coords(space, summary, times).assign_coords(
            statistic=["mean", "sd", *INTERVAL, "mcse_mean"]
        ),
        "filter_stats": _with_coords(space, stats, times),
        "observed_data": _observed_data(space),
    }
    if space.constant_data:
        groups["constant_data"] = _with_own_coords(space, space.constant_data.copy(deep=True))
    tree = xr.DataTree.from_dict(groups)
    tree.attrs = {"inference_library": "driftbayes", **vars(settings)}
    return tree


def _observed_data(space: StateSpace) -> xr.Dataset:
    dataset = xr.Dataset(
        {
            name: (variable.dims, np.moveaxis(space.feeds.by_name[name].values, 0, variable.time_axis))
            for name, variable in space.variables.items()
            if name in space.feeds.by_name and variable.time_axis is not None
        }
    )
    return _with_own_coords(space, dataset)


def _with_own_coords(space: StateSpace, dataset: xr.Dataset) -> xr.Dataset:
    return dataset.assign_coords({dim: space.coords[dim] for dim in space.coords if dim in dataset.dims})

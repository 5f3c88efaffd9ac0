"""NUTS through nutpie, started where the filter is, with its convergence checked."""

import math
import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import arviz as az
import numpy as np
import nutpie
import pymc as pm
import xarray as xr
from pymc.backends.arviz import coords_and_dims_for_inferencedata, find_observations

from ..smc.derive.concrete import Concrete
from ..smc.errors import ImpossibleObservationError
from ..smc.smoothing import sample_paths
from ..smc.stage import Array
from ..smc.state_space import StateSpace
from ..smc.stepper import Settings, initial_state, step

LARGEST_R_HAT = 1.02
"""Of hundreds of well-mixed quantities, the worst is often above the usual 1.01 by chance."""
LEAST_ESS = 400
LARGEST_DIVERGENT_SHARE = 0.001


def filtered_starts(space: StateSpace, seed: int) -> dict[str, Array]:
    """Return some paths of a small filter as values of the free variables, of shape (..., paths).

    A filter meets the data in order, so unlike a path that starts flat it keeps classes apart as they move.
    """
    settings = Settings(500, "auto", "systematic", 0.5, seed)
    history = [initial_state(settings)]
    try:
        for now in range(space.steps):
            history.append(step(space, settings, history[-1], space.feeds.own(now))[0])
    except ImpossibleObservationError:
        return {}
    return space.free_values(
        sample_paths(space, history[1:], 32, np.random.default_rng(seed), backward=False)
    )


def sample_nuts(
    model: pm.Model,
    starts: Mapping[str, Array],
    *,
    draws: int,
    tune: int,
    chains: int,
    target_accept: float,
    seed: int,
) -> xr.DataTree:
    """Sample, and once more with smaller steps and three times the draws if the checks fail.

    ``starts`` may be longer along any axis than the model's variables. The result's ``attrs`` hold the checks.
    """
    if discrete := [variable.name for variable in model.discrete_value_vars]:
        raise ValueError(
            f"NUTS cannot sample the discrete variables {discrete}. Sum them out with a mixture."
        )
    compiled = nutpie.compile_pymc_model(model, jitter_rvs=set())
    points = _starting_points(model, compiled.initial_point_func(seed), starts)

    def start(chain_seed: int) -> Array:
        # The usual jitter of 1 can carry one class's path over to another's.
        rng = np.random.default_rng(chain_seed)
        return points[rng.integers(len(points))] + rng.uniform(-0.01, 0.01, points.shape[1])

    compiled = replace(compiled, initial_point_func=start)
    for length, accept in (draws, target_accept), (3 * draws, (3 + target_accept) / 4):
        tree = nutpie.sample(
            compiled, draws=length, tune=tune, chains=chains, seed=seed, target_accept=accept,
            save_warmup=False, progress_bar=False,
        )  # fmt: skip
        tree.attrs |= diagnose(tree, [variable.name for variable in model.free_RVs])
        if tree.attrs["converged"]:
            break
    coords, dims = coords_and_dims_for_inferencedata(model)
    tree["observed_data"] = az.dict_to_dataset(
        find_observations(model), coords=coords, dims=dims, sample_dims=[]
    )
    return tree


def _starting_points(model: pm.Model, default: Array, starts: Mapping[str, Array]) -> Array:
    """Return unconstrained points, of shape (points, size): ``starts`` where the model sets no ``initval``."""
    shapes = Concrete()
    count = max((start.shape[-1] for start in starts.values()), default=1)
    points, position = np.tile(default, (count, 1)), 0
    known = {
        variable: starts[variable.name][tuple(map(slice, shapes.shape(variable)))]
        for variable in model.free_RVs
        if variable.name in starts
    }
    for variable in model.free_RVs:
        transform = model.rvs_to_transforms.get(variable)
        moved = variable if transform is None else transform.forward(variable, *variable.owner.inputs)
        part = slice(position, position := position + math.prod(shapes.shape(moved)))
        if variable in known and model.rvs_to_initial_values.get(variable) is None:
            for path in range(count):
                values = (
                    Concrete({other: start[..., path] for other, start in known.items()}).value(moved).ravel()
                )
                points[path, part] = np.where(np.isfinite(values), values, default[part])
    return points


def diagnose(tree: xr.DataTree, names: list[str]) -> dict[str, Any]:
    """Return the worst R-hat and bulk ESS of the named variables, the divergences, and what is wrong."""
    posterior, diverging = tree["posterior"].to_dataset()[names], tree["sample_stats"]["diverging"]
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # a stuck chain has no variance
        r_hats = {name: float(x.fillna(np.inf).max()) for name, x in az.rhat(posterior).items()}
        sizes = {name: float(x.fillna(0).min()) for name, x in az.ess(posterior, method="bulk").items()}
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

"""NUTS through nutpie, started where the filter is, with its convergence checked."""

import math
import time
import warnings
from collections import deque
from collections.abc import Mapping
from functools import cache
from itertools import accumulate, pairwise
from typing import Any

import arviz as az
import numpy as np
import nutpie
import pymc as pm
import pytensor.tensor as pt
import xarray as xr
from nutpie.compiled_pyfunc import from_pyfunc
from pymc.backends.arviz import coords_and_dims_for_inferencedata, find_constants, find_observations
from pymc.pytensorf import rewrite_pregrad
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.gradient import NullTypeGradError
from pytensor.graph.traversal import ancestors

from ..errors import ImpossibleObservationError
from ..graph.concrete import Concrete
from ..graph.interpreter import BatchedFunction
from ..graph.nodes import is_tensor
from ..numerics.arrays import Array
from ..smc.cloud import CloudSampler
from ..smc.nested import NestedSampler
from ..smc.routes import choose_sampler
from ..smc.sampler import FilterSettings
from ..state_space.observations import NO_DENSITY
from ..state_space.space import StateSpace
from .convergence import diagnose


def filtered_starts(space: StateSpace, seed: int) -> dict[str, Array]:
    """Return some paths of a small filter as values of the free variables, of shape (..., paths).

    A filter meets the data in order, so unlike a path that starts flat it keeps classes apart as they move.
    """
    if len(space.free) == len(space.prior.parameters):  # with no paths, PyMC's own start is as good
        return {}
    sampler = choose_sampler(space, FilterSettings(300, "auto", "systematic", 0.5, seed))
    if isinstance(sampler, NestedSampler) and sampler.inner.sampled:  # whose exactness a start does not need
        sampler = CloudSampler(space, sampler.settings)
    sampler = sampler.with_settings(sampler.settings, space.steps)
    past = deque([sampler.start()], maxlen=sampler.memory(space.steps))
    try:
        for now in range(space.steps):
            past.append(sampler.step(past[-1], space.feeds.own(now))[0])
    except ImpossibleObservationError:
        return {}
    return space.free_values(sampler.paths(past, space.steps, 32, np.random.default_rng(seed))[0])


def nuts_can_run(model: pm.Model) -> bool:
    """Whether the model has a density with a gradient."""
    if model.discrete_value_vars or not model.value_vars:
        return False
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "Random variables detected")
            pt.grad(rewrite_pregrad(model.logp()), model.value_vars, disconnected_inputs="ignore")
    except (*NO_DENSITY, NullTypeGradError):
        return False
    return True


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

    ``starts`` may be longer along any axis than the model's variables. The checks go in ``attrs``.
    """
    if discrete := [variable.name for variable in model.discrete_value_vars]:
        raise ValueError(
            f"NUTS cannot sample the discrete variables {discrete}. Sum them out with a mixture, or "
            "give the model a time axis for particle MCMC."
        )
    points = _starting_points(model, starts, seed)
    shapes = [part.shape[:-1] for part in points]
    compiled = _compile(model, shapes, np.concatenate([part.reshape(-1, part.shape[-1]) for part in points]))
    for length, accept in (draws, target_accept), (3 * draws, (3 + target_accept) / 4):
        began = time.perf_counter()
        sampled = nutpie.sample(
            compiled, draws=length, tune=tune, chains=chains, seed=seed, target_accept=accept,
            cores=1, save_warmup=False, progress_bar=False,
        )  # fmt: skip
        seconds = time.perf_counter() - began
        drawn = sampled["posterior"].get("point")
        if drawn is None or drawn.shape[:2] != (chains, length) or drawn.isnull().any():
            raise KeyboardInterrupt  # which nutpie has caught, to return the draws so far
        tree = _label(model, sampled, shapes)
        tree.attrs.update(sampler="NUTS", sampling_time=seconds)
        tree.attrs.update(diagnose(tree, [variable.name for variable in model.free_RVs]).items())
        if tree.attrs["converged"]:
            break
    return tree


def _starting_points(model: pm.Model, starts: Mapping[str, Array], seed: int) -> list[Array]:
    """Return each variable's unconstrained starts, of shape (..., points), honouring any ``initval``."""
    shapes, count = Concrete(), max((start.shape[-1] for start in starts.values()), default=1)
    known = {
        v: starts[v.name][tuple(map(slice, shapes.shape(v)))] for v in model.free_RVs if v.name in starts
    }
    paths = [
        Concrete({variable: start[..., path] for variable, start in known.items()}) for path in range(count)
    ]
    default = cache(lambda: model.initial_point(random_seed=seed))
    points = []
    for variable in model.free_RVs:
        transform = model.rvs_to_transforms.get(variable)
        moved = variable if transform is None else transform.forward(variable, *variable.owner.inputs)
        if variable in known and model.rvs_to_initial_values.get(variable) is None:
            values = np.stack([path.value(moved) for path in paths], axis=-1)
            if np.isfinite(values).all():
                points.append(values)
                continue
        points.append(np.stack([default()[model.rvs_to_values[variable].name]] * count, axis=-1))
    return points


def _parts(shapes: list[tuple[int, ...]]) -> list[tuple[slice, tuple[int, ...]]]:
    """Return where each variable lies in a flat point, with its shape."""
    ends = pairwise(accumulate(map(math.prod, shapes), initial=0))
    return [(slice(*end), shape) for end, shape in zip(ends, shapes, strict=True)]


def _compile(model: pm.Model, shapes: list[tuple[int, ...]], points: Array) -> Any:
    """Compile the density and its gradient, and nothing else.

    nutpie's own route writes the lengths of the variables into what it compiles, so validation would wait for
    the compiler again at every step that it compares. This one is the same for all lengths.
    """
    log_density = rewrite_pregrad(model.logp())
    slopes = pt.grad(log_density, model.value_vars, disconnected_inputs="ignore")
    outputs = [log_density, pt.concatenate([slope.ravel() for slope in slopes])]
    function = pm.compile(model.value_vars, outputs, trust_input=True, on_unused_input="ignore")

    parts = _parts(shapes)

    def density(flat: Array) -> tuple[float, Array]:
        value, gradient = function(*[flat[part].reshape(shape) for part, shape in parts])
        return float(value), gradient

    density(points[:, 0].copy())  # Numba compiles at the first call, which is no part of the sampling time

    def start(chain_seed: int) -> Array:
        # The usual jitter of 1 can carry one class's path over to another's.
        rng = np.random.default_rng(chain_seed)
        return rng.choice(points, axis=1) + rng.uniform(-0.01, 0.01, len(points))

    return from_pyfunc(
        len(points),
        make_logp_fn=lambda: density,
        make_expand_fn=lambda *_: lambda flat: {"point": flat.copy()},
        expanded_dtypes=[np.dtype(float)],
        expanded_shapes=[(len(points),)],
        expanded_names=["point"],
        make_initial_point_fn=start,
    )


def _label(model: pm.Model, sampled: xr.DataTree, shapes: list[tuple[int, ...]]) -> xr.DataTree:
    """Turn draws of the unconstrained point into the model's named variables."""
    points, named = sampled["posterior"]["point"].to_numpy(), model.unobserved_RVs
    graphs = model.replace_rvs_by_values(named)
    data = [
        variable
        for variable in ancestors(graphs)
        if isinstance(variable, SharedVariable) and is_tensor(variable)
    ]
    flat = points.reshape(-1, points.shape[-1]).T
    values = BatchedFunction(model.value_vars, data, graphs)(
        *(flat[part].reshape(*shape, flat.shape[1]) for part, shape in _parts(shapes)),
        *(shared.get_value() for shared in data),
    )
    posterior = {
        variable.name: np.moveaxis(value, -1, 0).reshape(*points.shape[:2], *value.shape[:-1]).copy()
        for variable, value in zip(named, values, strict=True)
    }
    coords, dims = coords_and_dims_for_inferencedata(model)
    groups = {
        "posterior": posterior,
        "observed_data": find_observations(model),
        "constant_data": find_constants(model),
    }
    tree = az.from_dict(
        {group: arrays for group, arrays in groups.items() if arrays}, coords=coords, dims=dims
    )
    tree["sample_stats"] = sampled["sample_stats"].to_dataset()
    return tree

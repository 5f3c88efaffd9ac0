"""Simulation-based calibration: if data come from the model, the truth's posterior rank is uniform."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
import xarray as xr
from scipy import stats

from ..errors import ImpossibleObservationError
from ..numerics.arrays import Array
from ..smc.handover import step_on
from ..smc.sampler import FilterSettings, Sampler
from ..state_space.observations import restricting_transforms


def check_simulable(model: pm.Model) -> None:
    """Refuse a model whose forward draws are not from its own prior."""
    if model.potentials:
        raise ValueError(
            "Calibration draws data from the model, and draws ignore the Potential "
            f"{model.potentials[0].name!r}. Write it as a distribution, or use validate_filter."
        )
    if restricted := [variable.name for variable in restricting_transforms(model)]:
        raise ValueError(
            "Calibration draws data from the model, and draws ignore the transform that restricts "
            f"{restricted[0]!r}. Use a distribution with that support, or validate_filter."
        )


def simulate_from_prior(
    model: pm.Model, names: Sequence[str], simulations: int, seed: int
) -> list[dict[str, Array]]:
    """Draw the named variables with PyMC's own sampler, which shares nothing with the filter's."""
    try:
        draws = pm.draw(
            [model[name] for name in names], draws=simulations, random_seed=seed, mode="FAST_COMPILE"
        )
    except NotImplementedError as error:
        raise ValueError(
            "Calibration draws data from the model. Give its CustomDist a `random` or `dist`."
        ) from error
    return [
        {name: values[run] for name, values in zip(names, draws, strict=True)} for run in range(simulations)
    ]


def ranks_of_truth(
    sampler: Sampler[Any], names: Sequence[str], job: tuple[FilterSettings, Mapping[str, Array]]
) -> dict[str, Array]:
    """Filter one simulated data set, and return the posterior mass below each true value at the last step."""
    settings, truth = job
    space, sampler = sampler.space, sampler.with_settings(settings)
    feeds = dict(space.feeds.by_name)
    for name in feeds.keys() & truth.keys():
        simulated = np.moveaxis(truth[name], feeds[name].axis, 0)
        feeds[name] = replace(feeds[name], values=np.where(np.isnan(feeds[name].values), np.nan, simulated))
    data, state = replace(space.feeds, by_name=feeds), sampler.start()
    try:
        for now in range(space.steps):
            sampler, state, _ = step_on(sampler, state, data.own(now))
    except ImpossibleObservationError as error:
        raise ImpossibleObservationError(
            f"No particle can explain step {now} of a data set drawn from the prior. Try more particles, or "
            "narrower priors if these give absurd data."
        ) from error
    ranks, weights, rng = {}, sampler.weights(state), settings.rng(state.steps)
    particles, segment = sampler.particles([state])[0], space.stage(space.steps - 1).segment(state.recent)
    for name in names:
        axis = space.variables[name].time_axis
        true = np.asarray(truth[name] if axis is None else truth[name].take(-1, axis=axis))[..., None]
        values = space.report(name, space.steps - 1, particles, segment)
        # Ties are split at random, so that discrete and constant variables have uniform ranks too.
        tied = np.isclose(values, true, rtol=1e-9, atol=0)
        ranks[name] = (np.where(tied, rng.random(true.shape), values < true) * weights).sum(axis=-1)
    return ranks


def rank_table(ranks: xr.Dataset) -> pd.DataFrame:
    """Test each entry's ranks, along the dimension ``simulation``, for uniformity."""
    rows = []
    for name, values in ranks.items():
        for index in np.ndindex(values.shape[1:]):
            own = values[(slice(None), *index)]
            entry = ", ".join(
                str(own[dim].item() if dim in own.coords else i)
                for dim, i in zip(values.dims[1:], index, strict=True)
            )
            # Folding the ranks about a half turns a posterior that is too narrow or too wide into a shift.
            p_values = [
                stats.kstest(u, "uniform").pvalue for u in (own.to_numpy(), np.abs(2 * own.to_numpy() - 1))
            ]
            rows.append((name, entry, float((np.abs(own - 0.5) < 0.445).mean()), min(2 * min(p_values), 1.0)))
    return pd.DataFrame(rows, columns=["variable", "entry", "coverage_89", "p_value"])

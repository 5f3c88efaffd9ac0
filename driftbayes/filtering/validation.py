"""Evidence that a filter computes its model's posterior: NUTS on the same model, and calibration."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import pandas as pd
import xarray as xr

from driftbayes.filtering.particle_filter import ParticleFilter, check_count, draw_seed
from driftbayes.inference import errors, reference, smc, state_space
from driftbayes.parallel import map_in_order

if TYPE_CHECKING:
    from matplotlib.figure import Figure

FALSE_ALARM_RATE = 0.01
"""The chance that calibration rejects an exact filter, over all entries together."""


class ReferenceWarning(UserWarning):
    """NUTS has not converged, so its draws are no reference."""


def sample_reference(
    model: Any,
    *,
    time_dim: str = "time",
    draws: int = 1000,
    tune: int = 1000,
    chains: int = 4,
    target_accept: float = 0.9,
    random_seed: Any = None,
) -> xr.DataTree:
    """Sample a model with NUTS, and check that the chains have converged.

    Chains start at the model's ``initval`` where it sets one. Otherwise they start on a particle filter's
    paths, which keeps classes from swapping, or at PyMC's default point if the model cannot be filtered. If
    R-hat is above 1.02, a bulk ESS is below 400 or more than 0.1% of transitions diverge, it samples once
    more, with smaller steps and three times the draws.

    Parameters
    ----------
    model : pm.Model
    time_dim : str
    draws, tune, chains, target_accept
        As for ``pm.sample``.
    random_seed : int or numpy.random.Generator, optional

    Returns
    -------
    xarray.DataTree
        Its ``attrs`` hold ``converged``, ``problems``, ``max_r_hat``, ``min_ess_bulk`` and ``divergences``.

    Warns
    -----
    ReferenceWarning
        If the checks still fail.

    Examples
    --------
    >>> trace = db.sample_reference(model, random_seed=0)
    >>> az.summary(trace)
    """
    sample = _sampler(draws, tune, chains, target_accept, seed := draw_seed(random_seed))
    try:
        starts = reference.filtered_starts(state_space.StateSpace.from_model(model, time_dim), seed)
    except errors.UnfilterableModelError:
        starts = {}
    tree = sample(model, starts)
    if not tree.attrs["converged"]:
        message = (
            f"NUTS has not converged: {tree.attrs['problems']}. Try more draws, or another parameterisation."
        )
        warnings.warn(message, ReferenceWarning, stacklevel=2)
    return tree


def _sampler(
    draws: int, tune: int, chains: int, target_accept: float, seed: int
) -> Callable[..., xr.DataTree]:
    check_count("draws", draws, least=4)
    check_count("tune", tune)
    check_count("chains", chains, least=2)
    if not 0 < target_accept < 1:
        raise ValueError(f"target_accept must lie between 0 and 1, not {target_accept!r}.")
    return partial(
        reference.sample_nuts, draws=draws, tune=tune, chains=chains, target_accept=target_accept, seed=seed
    )


@dataclass(frozen=True, repr=False, eq=False)
class ValidationReport:
    """How a filter compares with NUTS.

    Attributes
    ----------
    table : DataFrame
        One row for each entry of each variable at each step compared. ``kind`` is "filtered" or "smoothed".
        ``difference_sd`` and ``difference_mcse`` are the replicates' mean less that of NUTS, in posterior
        standard deviations and in Monte Carlo errors. ``sd_ratio`` is a single filter's SD over that of NUTS,
        and ``noise_sd`` is how far a single filter's mean moves between seeds, in posterior SDs.
    references : dict from step to DataTree
        NUTS on the data up to each step compared.
    filtered : DataTree
        The replicate filters, as from :meth:`ParticleFilter.run`.
    tolerance : float
    """

    table: pd.DataFrame
    references: dict[int, xr.DataTree]
    filtered: xr.DataTree
    tolerance: float

    @property
    def verdict(self) -> Literal["passed", "failed", "reference not converged"]:
        """A filter fails only against a reference that has converged, and passes only if all have."""
        converged = [step for step, tree in self.references.items() if tree.attrs["converged"]]
        used = self.table["step"].where(self.table["kind"] == "filtered", max(self.references))
        if not self.table["passed"][used.isin(converged)].all():
            return "failed"
        return "passed" if len(converged) == len(self.references) else "reference not converged"

    @property
    def passed(self) -> bool:
        """Whether the verdict is "passed"."""
        return self.verdict == "passed"

    def summary(self) -> pd.DataFrame:
        """Return the worst figures for each variable, filtered and smoothed."""
        sizes = self.table.assign(
            size=self.table["difference_sd"].abs(), errors=self.table["difference_mcse"].abs()
        )
        return sizes.groupby(["kind", "variable"], sort=False).agg(
            difference_sd=("size", "max"),
            difference_mcse=("errors", "max"),
            least_sd_ratio=("sd_ratio", "min"),
            most_sd_ratio=("sd_ratio", "max"),
            noise_sd=("noise_sd", "max"),
            failed=("passed", lambda passed: int((~passed).sum())),
        )

    def plot(self) -> "Figure":
        """Draw every difference and SD ratio by step."""
        from driftbayes.plots.validation import plot_validation

        return plot_validation(self)

    def __repr__(self) -> str:
        problems = [
            f"NUTS up to step {n}: {t.attrs['problems']}"
            for n, t in self.references.items()
            if t.attrs["problems"]
        ]
        return "\n".join([f"Verdict: {self.verdict}", *problems, self.summary().round(2).to_string()])


def validate_filter(
    model: Any,
    *,
    steps: Sequence[int] | None = None,
    var_names: Sequence[str] | None = None,
    replicates: int = 8,
    tolerance: float = 0.15,
    against: Any = None,
    draws: int = 1000,
    tune: int = 1000,
    chains: int = 4,
    target_accept: float = 0.9,
    workers: int | None = None,
    scheduler: Any = None,
    random_seed: Any = None,
    **options: Any,
) -> ValidationReport:
    """Compare a filter with NUTS on the data up to several steps, and its smoothed paths on all the data.

    An entry passes if its mean is within ``tolerance`` posterior SDs of that of NUTS and its SD ratio is
    within ``tolerance`` of 1, each give or take three Monte Carlo errors, and a single filter's noise is at
    most half a posterior SD.

    Parameters
    ----------
    model : pm.Model
    steps : sequence of int, optional
        Counting from 0; by default a third and two thirds of the way. The last step is always compared.
    var_names : sequence of str, optional
        By default all that the filter reports.
    replicates : int
        Independent filters, whose spread gives the filter's Monte Carlo error.
    tolerance : float
    against : pm.Model, optional
        The model for NUTS, if it is to differ from the filter's: to see whether a simplification matters.
    draws, tune, chains, target_accept
        For NUTS; see :func:`sample_reference`.
    workers, scheduler
        For the replicates; see :meth:`ParticleFilter.run`.
    random_seed : int or numpy.random.Generator, optional
    **options
        For :class:`ParticleFilter`, such as ``particles`` and ``time_dim``.

    Examples
    --------
    >>> report = db.validate_filter(model, particles=5000, random_seed=0)
    >>> report.verdict
    'passed'
    """
    sample = _sampler(draws, tune, chains, target_accept, seed := draw_seed(random_seed))
    check_count("replicates", replicates, least=4)
    if not tolerance >= 0:
        raise ValueError(f"tolerance must be zero or more, not {tolerance!r}.")
    pf = ParticleFilter(model, random_seed=seed, **options)
    space, last = pf._space, pf._space.steps - 1
    steps = (last // 3, 2 * last // 3) if steps is None else steps
    if not all(isinstance(step, int | np.integer) and 0 <= step <= last for step in steps):
        raise ValueError(f"steps must be whole numbers from 0 to {last}, not {list(steps)}.")
    target, target_space = (
        (model, space)
        if against is None
        else (against, state_space.StateSpace.from_model(against, space.time_dim))
    )
    names = _chosen(var_names, space, target_space)

    runs = pf._replicate(500, replicates, True, workers, scheduler)
    starts, references, parts = reference.filtered_starts(target_space, seed), {}, []
    for step in sorted({*map(int, steps), last}):
        references[step] = sample(reference.up_to(target, target_space, step), starts)
        for name in names:
            means, sds = (
                np.stack([getattr(run, part)[name][step] for run in runs]) for part in ("means", "sds")
            )
            table = reference.compare(means, sds, _at(references[step], name, space, step), tolerance)
            parts.append(table.assign(kind="filtered", variable=name, step=step))
    for name in names:
        if (axis := space.variables[name].time_axis) is not None:
            paths = np.stack([np.moveaxis(run.posterior[name], axis, 0) for run in runs], axis=1)
            for step, draws_then in enumerate(paths):
                nuts = _at(references[last], name, space, step)
                table = reference.compare(draws_then.mean(axis=-1), draws_then.std(axis=-1), nuts, tolerance)
                parts.append(table.assign(kind="smoothed", variable=name, step=step))
    table = pd.concat([part for part in parts if len(part)], ignore_index=True)
    first = ["kind", "variable", "entry", "step"]
    table = table[[*first, *table.columns.drop(first)]]
    return ValidationReport(table, references, smc.to_datatree(space, runs, pf._settings, True), tolerance)


def _at(tree: xr.DataTree, name: str, space: state_space.StateSpace, step: int) -> xr.DataArray:
    values, axis = tree["posterior"].to_dataset()[name], space.variables[name].time_axis
    return values if axis is None else values.isel({values.dims[2 + axis]: step})


def _chosen(
    var_names: Sequence[str] | None, space: state_space.StateSpace, other: state_space.StateSpace
) -> list[str]:
    shared = [n for n in space.reported if n in other.reported and space.variables[n] == other.variables[n]]
    names = shared if var_names is None else [var_names] if isinstance(var_names, str) else list(var_names)
    if space.steps != other.steps or not shared:
        raise ValueError(
            "The two models must have the same steps, and a variable of the same name and shape."
        )
    if not names or not set(names) <= set(shared):
        raise ValueError(f"var_names must be among {shared}, not {names}.")
    return names


@dataclass(frozen=True, eq=False)
class CalibrationReport:
    """Where the truth fell in the filter's posterior, over many simulated data sets.

    Attributes
    ----------
    ranks : Dataset
        The posterior mass below the true value at the last step, by ``simulation``.
    table : DataFrame
        For each entry, how often the 89% interval held the truth, and a p-value for uniform ranks.
    """

    ranks: xr.Dataset = field(repr=False)
    table: pd.DataFrame

    @property
    def passed(self) -> bool:
        """Whether no entry's ranks are further from uniform than chance explains."""
        return bool(self.table["p_value"].min() * len(self.table) > FALSE_ALARM_RATE)

    def plot(self) -> "Figure":
        """Draw each variable's ranks."""
        from driftbayes.plots.validation import plot_calibration

        return plot_calibration(self)


def calibrate_filter(
    model: Any,
    *,
    simulations: int = 200,
    var_names: Sequence[str] | None = None,
    against: Any = None,
    workers: int | None = None,
    scheduler: Any = None,
    random_seed: Any = None,
    **options: Any,
) -> CalibrationReport:
    """Simulate data sets from the model's prior, filter each, and rank the truth at the last step.

    This needs no NUTS, so it serves for models with discrete variables too.

    Parameters
    ----------
    model : pm.Model
        Its covariates and its pattern of missing values are kept.
    simulations : int
    var_names : sequence of str, optional
    against : pm.Model, optional
        The model to simulate from, if it is to differ from the filter's.
    workers, scheduler
        For the simulations; see :meth:`ParticleFilter.run`.
    random_seed : int or numpy.random.Generator, optional
    **options
        For :class:`ParticleFilter`.

    Examples
    --------
    >>> db.calibrate_filter(model, particles=1000, random_seed=0).passed
    True
    """
    check_count("simulations", simulations, least=10)
    pf = ParticleFilter(model, random_seed=(seed := draw_seed(random_seed)), **options)
    space = pf._space
    names = _chosen(
        var_names,
        space,
        space if against is None else state_space.StateSpace.from_model(against, space.time_dim),
    )
    observed = [name for name in space.variables if name in space.feeds.by_name]
    truths = reference.simulate_from_prior(
        model if against is None else against, names + observed, simulations, seed
    )
    jobs = [(pf._settings.replicate(number), truth) for number, truth in enumerate(truths)]
    workers = 1 if workers is None and scheduler is None else workers
    found = list(
        map_in_order(
            partial(reference.ranks_of_truth, space, names), jobs, workers=workers, scheduler=scheduler
        )
    )
    ranks = xr.Dataset(
        {
            name: (("simulation", *space.variables[name].other_dims), np.stack([run[name] for run in found]))
            for name in names
        }
    )
    ranks = ranks.assign_coords({dim: labels for dim, labels in space.coords.items() if dim in ranks.dims})
    return CalibrationReport(ranks, reference.rank_table(ranks))

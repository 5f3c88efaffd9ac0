"""Evidence that a filter computes its model's posterior: MCMC on the same model."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import pandas as pd
import xarray as xr

from driftbayes.inference import reference, state_space

from . import results
from .arguments import build_sampler, check_count, draw_seed
from .references import reference_sampler
from .running import run_replicates

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True, repr=False, eq=False)
class ValidationReport:
    """How a filter compares with its reference: NUTS or, where that cannot run, particle MCMC.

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
        As given to :func:`validate_filter`.

    Examples
    --------
    >>> with pm.Model(coords={"time": range(4)}) as model:
    ...     wet = pm.Bernoulli("wet", 0.3, dims="time")
    ...     y = pm.Normal("y", 2 * wet, 1.0, observed=[0.1, 2.4, 1.2, 0.9], dims="time")
    >>> report = db.validate_filter(model, steps=[], random_seed=0)
    >>> report.passed
    True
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
        """Return the worst figures for each variable, filtered and smoothed.

        Returns
        -------
        pandas.DataFrame
            The largest differences, the range of SD ratios, the noise, and how many entries failed.

        Examples
        --------
        >>> with pm.Model(coords={"time": range(4)}) as model:
        ...     wet = pm.Bernoulli("wet", 0.3, dims="time")
        ...     y = pm.Normal("y", 2 * wet, 1.0, observed=[0.1, 2.4, 1.2, 0.9], dims="time")
        >>> report = db.validate_filter(model, steps=[], random_seed=0)
        >>> int(report.summary()["failed"].sum())
        0
        """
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
        """Draw every difference and SD ratio by step.

        Returns
        -------
        matplotlib.figure.Figure
            With the tolerances as bands.

        Examples
        --------
        >>> with pm.Model(coords={"time": range(4)}) as model:
        ...     wet = pm.Bernoulli("wet", 0.3, dims="time")
        ...     y = pm.Normal("y", 2 * wet, 1.0, observed=[0.1, 2.4, 1.2, 0.9], dims="time")
        >>> report = db.validate_filter(model, steps=[], random_seed=0)
        >>> figure = report.plot()
        """
        from driftbayes.plots.validation import plot_validation

        return plot_validation(self)

    def __repr__(self) -> str:
        problems = [
            f"{t.attrs.get('sampler', 'NUTS')} up to step {n}: {t.attrs['problems']}"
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
        If NUTS cannot sample it, the reference is :func:`sample_particle_mcmc`.
    steps : sequence of int, optional
        Counting from 0; by default a third and two thirds of the way. The last step is always compared.
    var_names : sequence of str, optional
        By default all that the filter reports.
    replicates : int, default 8
        Independent filters, whose spread gives the filter's Monte Carlo error.
    tolerance : float, default 0.15
        In posterior SDs.
    against : pm.Model, optional
        The model for NUTS, if it is to differ from the filter's: to see whether a simplification matters.
    draws, tune : int, default 1000
        For each of the reference's chains.
    chains : int, default 4
        Of the reference.
    target_accept : float, default 0.9
        For NUTS.
    workers : int, optional
        Local processes for the replicates. By default they run in this one.
    scheduler : str or distributed.Client, optional
        A Dask cluster for the replicates.
    random_seed : int or numpy.random.Generator, optional
        One seed gives one result.
    **options
        For :class:`ParticleFilter`, such as ``particles`` and ``time_dim``.

    Returns
    -------
    ValidationReport
        With a verdict, and a row for each comparison.

    Examples
    --------
    >>> with pm.Model(coords={"time": range(4)}) as model:
    ...     wet = pm.Bernoulli("wet", 0.3, dims="time")
    ...     y = pm.Normal("y", 2 * wet, 1.0, observed=[0.1, 2.4, 1.2, 0.9], dims="time")
    >>> report = db.validate_filter(model, steps=[], random_seed=0)
    >>> report.verdict
    'passed'
    """
    reference_of = reference_sampler(draws, tune, chains, target_accept, seed := draw_seed(random_seed))
    check_count("replicates", replicates, least=4)
    if not tolerance >= 0:
        raise ValueError(f"tolerance must be zero or more, not {tolerance!r}.")
    sampler, threads = build_sampler(model, random_seed=seed, **options)
    space, last = sampler.space, sampler.space.steps - 1
    steps = (last // 3, 2 * last // 3) if steps is None else steps
    if not all(isinstance(step, int | np.integer) and 0 <= step <= last for step in steps):
        raise ValueError(f"steps must be whole numbers from 0 to {last}, not {list(steps)}.")
    target, target_space = (
        (model, space)
        if against is None
        else (against, state_space.StateSpace.from_model(against, options.get("time_dim", "time")))
    )
    names = chosen_variables(var_names, space, target_space)

    runs = run_replicates(
        sampler,
        draws=500,
        replicates=replicates,
        smooth=True,
        threads=threads,
        workers=workers,
        scheduler=scheduler,
    )
    sample, references, parts = reference_of(target, target_space), {}, []
    for step in sorted({*map(int, steps), last}):
        references[step] = sample(step)
        for name in names:
            means, sds, particles = (
                np.stack([getattr(run, part)[name][step] for run in runs])
                for part in ("means", "sds", "filtered")
            )
            table = reference.compare(
                means, sds, particles, _at(references[step], name, space, step), tolerance
            )
            parts.append(table.assign(kind="filtered", variable=name, step=step))
    for name in names:
        if (axis := space.variables[name].time_axis) is not None:
            paths = np.stack([np.moveaxis(run.posterior[name], axis, 0) for run in runs], axis=1)
            for step, draws_then in enumerate(paths):
                nuts = _at(references[last], name, space, step)
                means, sds = draws_then.mean(axis=-1), draws_then.std(axis=-1)
                table = reference.compare(means, sds, draws_then, nuts, tolerance)
                parts.append(table.assign(kind="smoothed", variable=name, step=step))
    table = pd.concat([part for part in parts if len(part)], ignore_index=True)
    first = ["kind", "variable", "entry", "step"]
    table = table[[*first, *table.columns.drop(first)]]
    return ValidationReport(
        table, references, results.run_tree(space, runs, sampler.settings, True), tolerance
    )


def _at(tree: xr.DataTree, name: str, space: state_space.StateSpace, step: int) -> xr.DataArray:
    values, axis = tree["posterior"].to_dataset()[name], space.variables[name].time_axis
    return values if axis is None else values.isel({values.dims[2 + axis]: step})


def chosen_variables(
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

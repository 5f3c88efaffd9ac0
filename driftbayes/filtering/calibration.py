"""Evidence that a filter computes its model's posterior: calibration on data drawn from it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import xarray as xr

from driftbayes.inference import reference, state_space
from driftbayes.parallel import map_in_order

from .arguments import build_sampler, check_count, draw_seed
from .coordinates import coordinate
from .validation import chosen_variables

if TYPE_CHECKING:
    from matplotlib.figure import Figure

FALSE_ALARM_RATE = 0.01
"""The chance that calibration rejects an exact filter, over all entries together."""


@dataclass(frozen=True, eq=False)
class CalibrationReport:
    """Where the truth fell in the filter's posterior, over many simulated data sets.

    Attributes
    ----------
    ranks : Dataset
        The posterior mass below the true value at the last step, by ``simulation``.
    table : DataFrame
        For each entry, how often the 89% interval held the truth, and a p-value for uniform ranks.

    Examples
    --------
    >>> with pm.Model(coords={"time": range(4)}) as model:
    ...     wet = pm.Bernoulli("wet", 0.3, dims="time")
    ...     y = pm.Normal("y", 2 * wet, 1.0, observed=[0.1, 2.4, 1.2, 0.9], dims="time")
    >>> report = db.calibrate_filter(model, simulations=50, random_seed=0)
    >>> report.ranks["wet"].shape
    (50,)
    """

    ranks: xr.Dataset = field(repr=False)
    table: pd.DataFrame

    @property
    def passed(self) -> bool:
        """Whether no entry's ranks are further from uniform than chance explains."""
        return bool(self.table["p_value"].min() * len(self.table) > FALSE_ALARM_RATE)

    def plot(self) -> "Figure":
        """Draw each variable's ranks.

        Returns
        -------
        matplotlib.figure.Figure
            With the band that uniform ranks would keep to.

        Examples
        --------
        >>> with pm.Model(coords={"time": range(4)}) as model:
        ...     wet = pm.Bernoulli("wet", 0.3, dims="time")
        ...     y = pm.Normal("y", 2 * wet, 1.0, observed=[0.1, 2.4, 1.2, 0.9], dims="time")
        >>> report = db.calibrate_filter(model, simulations=50, random_seed=0)
        >>> figure = report.plot()
        """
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
    simulations : int, default 200
        Data sets to draw.
    var_names : sequence of str, optional
        By default all that the filter reports.
    against : pm.Model, optional
        The model to simulate from, if it is to differ from the filter's.
    workers : int, optional
        Local processes for the simulations. By default they run in this one.
    scheduler : str or distributed.Client, optional
        A Dask cluster for the simulations.
    random_seed : int or numpy.random.Generator, optional
        One seed gives one result.
    **options
        For :class:`ParticleFilter`.

    Returns
    -------
    CalibrationReport
        With the ranks, and tests of their uniformity.

    Raises
    ------
    ValueError
        If the model has a ``Potential`` or a restricting transform, which its draws would ignore.

    Examples
    --------
    >>> with pm.Model(coords={"time": range(4)}) as model:
    ...     wet = pm.Bernoulli("wet", 0.3, dims="time")
    ...     y = pm.Normal("y", 2 * wet, 1.0, observed=[0.1, 2.4, 1.2, 0.9], dims="time")
    >>> report = db.calibrate_filter(model, simulations=50, random_seed=0)
    >>> report.passed
    True
    """
    check_count("simulations", simulations, least=10)
    sampler, _ = build_sampler(model, random_seed=(seed := draw_seed(random_seed)), **options)
    space, source = sampler.space, state_space.without_named_tensors(model if against is None else against)
    reference.check_simulable(source)
    names = chosen_variables(
        var_names,
        space,
        space
        if against is None
        else state_space.StateSpace.from_model(against, options.get("time_dim", "time")),
    )
    observed = [name for name in space.variables if name in space.feeds.by_name]
    truths = reference.simulate_from_prior(source, names + observed, simulations, seed)
    jobs = [(sampler.settings.replicate(number), truth) for number, truth in enumerate(truths)]
    workers = 1 if workers is None and scheduler is None else workers
    found = list(
        map_in_order(
            partial(reference.ranks_of_truth, sampler, names), jobs, workers=workers, scheduler=scheduler
        )
    )
    ranks = xr.Dataset(
        {
            name: (("simulation", *space.variables[name].other_dims), np.stack([run[name] for run in found]))
            for name in names
        }
    )
    ranks = ranks.assign_coords(
        {dim: coordinate(dim, labels) for dim, labels in space.coords.items() if dim in ranks.dims}
    )
    return CalibrationReport(ranks, reference.rank_table(ranks))

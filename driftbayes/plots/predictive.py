"""Checks of a filter's one-step predictions against what then happened."""

from typing import Any

import matplotlib.dates as mdates
import matplotlib.pyplot as plt
import numpy as np
import xarray as xr
from matplotlib.figure import Figure
from numpy.typing import NDArray
from scipy import stats

from .text import literal

_BINS, _LAGS = 10, 20


def pit(result: xr.DataTree, name: str | None = None) -> xr.DataArray:
    """Return each observation's probability integral transform: where it fell among its own predictions.

    Under the true model these are uniform, and independent from step to step. Ties are split at random, so
    that holds for counts too.

    Parameters
    ----------
    result : xarray.DataTree
        From :meth:`ParticleFilter.run`.
    name : str, optional
        The observed variable, if there are several.

    Returns
    -------
    xarray.DataArray
        Shaped like the observations, and NaN where they are missing.

    Examples
    --------
    >>> with pm.Model() as model:
    ...     level = pm.GaussianRandomWalk("level", sigma=0.5, init_dist=pm.Normal.dist(), shape=3)
    ...     y = pm.Normal("y", level, 0.5, observed=[0.1, -0.4, 9.0])
    >>> float(db.plots.pit(db.ParticleFilter(model, random_seed=0).run())[-1]) > 0.99
    True
    """
    if not isinstance(result, xr.DataTree) or "one_step_predictive" not in result.children:
        raise ValueError(
            "The result has no one_step_predictive. Pass what ParticleFilter.run() returns, with "
            "predictive=True, for a model whose observations can be drawn."
        )
    names = list(result["one_step_predictive"].data_vars)
    if name not in names and (name is not None or len(names) > 1):
        raise ValueError(f"name must be one of {names}, not {name!r}.")
    draws, observed = (
        result[group].to_dataset()[name or names[0]] for group in ("one_step_predictive", "observed_data")
    )
    below, tied, count = (
        x.sum(("chain", "draw")) for x in (draws < observed, draws == observed, draws.notnull())
    )
    share = np.random.default_rng(0).random(observed.shape)
    return (
        ((below + (tied + 1) * observed.copy(data=share)) / (count + 1))
        .where(observed.notnull())
        .transpose(*observed.dims)
    )


def plot_pit(result: xr.DataTree, name: str | None = None) -> Figure:
    """Draw a histogram of the :func:`pit` values, with the 99% band of a uniform bin.

    A U shape means that the predictions are too sure, a hump that they are too unsure, and a slope that they
    are biased.

    Parameters
    ----------
    result : xarray.DataTree
        From :meth:`ParticleFilter.run`.
    name : str, optional
        The observed variable, if there are several.

    Returns
    -------
    matplotlib.figure.Figure
        With the share of observations inside their 89% intervals in its title.

    Examples
    --------
    >>> with pm.Model() as model:
    ...     level = pm.GaussianRandomWalk("level", sigma=0.5, init_dist=pm.Normal.dist(), shape=3)
    ...     y = pm.Normal("y", level, 0.5, observed=[0.1, -0.4, 1.2])
    >>> figure = db.plots.plot_pit(db.ParticleFilter(model, random_seed=0).run())
    """
    found = pit(result, name)
    values, edges = _present(found), np.linspace(0, 1, _BINS + 1)
    figure, ax = plt.subplots(figsize=(6, 3.6), layout="constrained")
    ax.axhspan(*stats.binom.interval(0.99, len(values), 1 / _BINS), color="0.9", label="99% band if uniform")
    ax.stairs(np.histogram(values, edges)[0], edges, linewidth=2, label="observations")
    ax.set(
        xlim=(0, 1), ylim=(0, None), xlabel="Predicted probability of a smaller value", ylabel="Observations"
    )
    ax.set_title(
        f"{literal(found.name)}: {np.mean(np.abs(values - 0.5) < 0.445):.0%} fell inside their 89% intervals"
    )
    figure.legend(loc="outside lower center", ncols=2, frameon=False)
    return figure


def plot_residuals(result: xr.DataTree, name: str | None = None) -> Figure:
    """Draw the quantile residuals in order, and their autocorrelation.

    A quantile residual is the normal score of a :func:`pit` value, so under the true model they are
    independent standard normals, whatever the likelihood.

    Parameters
    ----------
    result : xarray.DataTree
        From :meth:`ParticleFilter.run`.
    name : str, optional
        The observed variable, if there are several.

    Returns
    -------
    matplotlib.figure.Figure
        With 95% bands. Several series are drawn together, and their autocorrelations pooled.

    Examples
    --------
    >>> with pm.Model() as model:
    ...     level = pm.GaussianRandomWalk("level", sigma=0.5, init_dist=pm.Normal.dist(), shape=3)
    ...     y = pm.Normal("y", level, 0.5, observed=[0.1, -0.4, 1.2])
    >>> figure = db.plots.plot_residuals(db.ParticleFilter(model, random_seed=0).run())
    """
    found = pit(result, name)
    count, time = len(_present(found)), result.attrs.get("time_dim", "time")
    steps = found.coords.get(f"{found.name}_step")
    along = steps.dims[0] if steps is not None else time if time in found.dims else found.dims[0]
    scores = stats.norm.ppf(found.transpose(along, ...).to_numpy()).reshape(found.sizes[along], -1)
    places = found[along] if steps is None else result["filter_stats"][time][steps.to_numpy()]
    labels: Any = places.to_numpy()
    if labels.dtype.kind not in "iufM":
        labels = np.arange(len(labels)) if steps is None else steps.to_numpy()
    figure, (left, right) = plt.subplots(1, 2, figsize=(10, 3.4), width_ratios=(2.2, 1), layout="constrained")
    left.axhspan(-1.96, 1.96, color="0.9")
    left.plot(labels, scores, ".", color="C0", markersize=4 if count < 600 else 2)
    if labels.dtype.kind == "M":
        left.xaxis.set_major_formatter(mdates.ConciseDateFormatter(left.xaxis.get_major_locator()))
    left.set(
        xlabel=literal(places.name),
        ylabel="Quantile residual",
        title=f"{literal(found.name)}: one step ahead",
    )

    centred, lags = np.nan_to_num(scores - np.nanmean(scores)), np.arange(1, min(_LAGS, len(scores) - 1) + 1)
    right.axhspan(-1.96 / count**0.5, 1.96 / count**0.5, color="0.9")
    right.bar(lags, [(centred[lag:] * centred[:-lag]).sum() / (centred**2).sum() for lag in lags], width=0.4)
    right.xaxis.get_major_locator().set_params(integer=True)
    right.set(xlabel="Lag", title="Autocorrelation")
    return figure


def _present(values: xr.DataArray) -> NDArray[np.float64]:
    present = values.to_numpy()[values.notnull().to_numpy()]
    if not present.size:
        raise ValueError(f"Every value of {values.name!r} is missing, so there is nothing to check.")
    return present

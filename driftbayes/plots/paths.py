"""A filter's paths through time, and its forecasts, with their bands and the data."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import matplotlib.dates as mdates
import matplotlib.pyplot as plt
import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from numpy.typing import NDArray

from .text import literal

_MOST_PANELS = 8
_BAND = 0.89
_FAN = {0.97: 0.15, 0.89: 0.3, 0.5: 0.55}  # each interval's probability, and how dark it is drawn
_LEAST_HISTORY = 40  # steps


class _Series(NamedTuple):
    """One entry of a variable through time."""

    name: str
    entry: str  # its coordinates, as text
    steps: NDArray[np.int64]
    values: NDArray[np.float64]  # (steps, draws)

    @property
    def title(self) -> str:
        return literal(f"{self.name}[{self.entry}]" if self.entry else self.name)


def plot_states(
    result: xr.DataTree,
    var_names: str | Sequence[str] | None = None,
    *,
    coords: Mapping[str, Any] | None = None,
) -> Figure:
    """Draw the filtered and the smoothed paths, as medians with 89% bands, and the data.

    A filtered value is given the data up to its step, and a smoothed one all the data. Each is drawn if the
    result has it. Data that follow a path in its own units are drawn over it, and others in their own panel.

    Parameters
    ----------
    result : xarray.DataTree
        From :meth:`ParticleFilter.run`, with ``smooth=True`` for smoothed paths, or any posterior of paths.
    var_names : str or sequence of str, optional
        By default, the variables in time. A static parameter shows how it was learned.
    coords : mapping, optional
        The labels to draw along other dimensions, as in ``{"store": ["north"]}``.

    Returns
    -------
    matplotlib.figure.Figure
        With a panel for each entry of each variable, up to eight, and then those of the data.

    Examples
    --------
    >>> with pm.Model() as model:
    ...     level = pm.GaussianRandomWalk("level", sigma=0.5, init_dist=pm.Normal.dist(), shape=3)
    ...     y = pm.Normal("y", level, 0.5, observed=[0.1, -0.4, 1.2])
    >>> figure = db.plots.plot_states(db.ParticleFilter(model, random_seed=0).run(smooth=True))
    """
    filtered, posterior, observed = (_group(result, x) for x in ("filtered", "posterior", "observed_data"))
    time = _time_dim(result)
    labels = _times(result, time)
    paths = [str(name) for name, x in posterior.items() if time in x.dims]
    is_whole = posterior.sizes.get(time, 0) == len(labels) > 1
    available = [str(name) for name in filtered] or (paths if is_whole else [])
    if not available:
        raise ValueError("The result has no paths. Pass what ParticleFilter.run() returns.")
    names = _chosen(var_names, available, [name for name in paths if name in available] or available)
    _check_coords(coords, [filtered, posterior, observed])
    layers = {"filtered": _all_series(filtered, names, time, coords)}
    layers["smoothed"] = _all_series(posterior, [n for n in names if is_whole and n in paths], time, coords)
    every = list(dict.fromkeys(one.title for layer in layers.values() for one in layer))
    titles = every[:_MOST_PANELS]
    shown = [one for layer in layers.values() for one in layer if one.title in titles]
    data = [(_followed(one, shown), one) for one in _all_series(observed, list(observed), time, coords)]
    entries = {one.entry for one in shown}
    apart = sorted((one for title, one in data if title == one.title), key=lambda x: x.entry not in entries)
    titles += [one.title for one in apart[: _MOST_PANELS // 2]]

    figure, panels = _panels(titles, len(every) + len(apart))
    places = _places(labels)
    for color, (label, layer) in zip(("C1", "C0"), layers.items(), strict=True):
        for one in (one for one in layer if one.title in panels):
            _draw_band(panels[one.title], places[one.steps], one, {_BAND: 0.25}, color, label)
    for title, one in data:
        if title in panels:
            _draw_data(panels[title], places[one.steps], one)
    for title, ax in panels.items():
        if others := [one.title for followed, one in data if followed == title != one.title]:
            ax.set_title(f"{title}, with {', '.join(others[:3])}", loc="left", fontsize="medium")
    return _finished(figure, time, places)


def plot_forecast(
    forecast: xr.DataTree,
    result: xr.DataTree | None = None,
    var_names: str | Sequence[str] | None = None,
    *,
    coords: Mapping[str, Any] | None = None,
    history: int | None = None,
) -> Figure:
    """Draw a fan chart: a forecast's median and its 50%, 89% and 97% intervals, after the latest data.

    Parameters
    ----------
    forecast : xarray.DataTree
        From :meth:`ParticleFilter.forecast`.
    result : xarray.DataTree, optional
        From :meth:`ParticleFilter.run`, for the data and the paths before the forecast.
    var_names : str or sequence of str, optional
        By default the observed variables, or all of them if there is no ``result``.
    coords : mapping, optional
        The labels to draw along other dimensions, as in ``{"store": ["north"]}``.
    history : int, optional
        How many of the result's steps to draw. By default four times the forecast's, and at least 40.

    Returns
    -------
    matplotlib.figure.Figure
        With a panel for each entry of each variable, up to eight. Several rows at one step are pooled.

    Examples
    --------
    >>> with pm.Model() as model:
    ...     level = pm.GaussianRandomWalk("level", sigma=0.5, init_dist=pm.Normal.dist(), shape=3)
    ...     y = pm.Normal("y", level, 0.5, observed=[0.1, -0.4, 1.2])
    >>> pf = db.ParticleFilter(model, random_seed=0)
    >>> result = pf.run()
    >>> figure = db.plots.plot_forecast(pf.forecast(5), result)
    """
    predictions = _group(forecast, "predictions")
    available = [str(name) for name, x in predictions.items() if x.size]
    if not available:
        raise ValueError("The forecast has no predictions. Pass what ParticleFilter.forecast() returns.")
    if history is not None and not (isinstance(history, int | np.integer) and history >= 0):
        raise ValueError(f"history must be a whole number, 0 or more, not {history!r}.")
    result = xr.DataTree() if result is None else result
    time, first = _time_dim(forecast), int(forecast.attrs.get("first_step", 0))
    observed, past = (
        _group(result, "observed_data"),
        _group(result, "filtered") or _group(result, "posterior"),
    )
    names = _chosen(var_names, available, [name for name in available if name in observed] or available)
    _check_coords(coords, [predictions])
    ahead = _all_series(predictions, names, time, coords, first)
    last = max(int(one.steps.max()) for one in ahead)
    labels = _times(result, time)
    since = len(labels) - (max(4 * (last + 1 - first), _LEAST_HISTORY) if history is None else history)
    places, axis = _continued(labels, predictions.coords.get("date"), first, last, time)

    figure, panels = _panels([one.title for one in ahead[:_MOST_PANELS]], len(ahead))
    paths = [name for name in names if name in past and past.sizes.get(time) == len(labels)]
    for one in _all_series(past, paths, time, coords):
        if one.title in panels and len((one := _since(one, since)).steps):
            _draw_band(panels[one.title], places[one.steps], one, {_BAND: 0.25}, "0.4", "estimate")
    for one in _all_series(observed, [name for name in names if name in observed], time, coords):
        if one.title in panels:
            one = _since(one, since)
            _draw_data(panels[one.title], places[one.steps], one)
    for one in ahead[:_MOST_PANELS]:
        _draw_band(panels[one.title], places[one.steps], one, _FAN, "C0", "forecast")
    return _finished(figure, axis, places)


# Reading results


def _group(tree: Any, name: str) -> xr.Dataset:
    if not isinstance(tree, xr.DataTree):
        raise ValueError(f"Expected a DataTree, as a ParticleFilter returns, not a {type(tree).__name__}.")
    return tree[name].to_dataset() if name in tree.children else xr.Dataset()


def _time_dim(tree: xr.DataTree) -> str:
    return str(tree.attrs.get("time_dim", "time"))


def _times(result: xr.DataTree, time: str) -> NDArray[Any]:
    """Return the labels of all the steps that a result has."""
    groups = [node for node in result.children.values() if time in node.dims]
    return max((node.to_dataset()[time].to_numpy() for node in groups), key=len, default=np.arange(0))


def _chosen(asked: str | Sequence[str] | None, available: list[str], default: list[str]) -> list[str]:
    names = default if asked is None else [asked] if isinstance(asked, str) else list(asked)
    if not names or not set(names) <= set(available):
        raise ValueError(f"var_names must be among {available}, not {asked!r}.")
    return names


def _check_coords(coords: Mapping[str, Any] | None, groups: Sequence[xr.Dataset]) -> None:
    for dim, wanted in (coords or {}).items():
        labels = next((group[dim].to_numpy().tolist() for group in groups if dim in group.dims), None)
        if labels is None:
            raise ValueError(f"coords names {dim!r}, which is no dimension of the result.")
        if not np.size(wanted) or not set(np.atleast_1d(wanted).tolist()) <= set(labels):
            raise ValueError(f"coords[{dim!r}] must be among {labels}, not {wanted!r}.")


def _all_series(
    group: xr.Dataset, names: Sequence[Any], time: str, coords: Mapping[str, Any] | None, first: int = 0
) -> list[_Series]:
    return [one for name in names if name in group for one in _series(group[name], time, coords or {}, first)]


def _series(variable: xr.DataArray, time: str, coords: Mapping[str, Any], first: int) -> Iterator[_Series]:
    if (by_row := f"{variable.name}_step") not in variable.coords:
        if time not in variable.dims:
            return
        variable = variable.assign_coords({by_row: (time, first + np.arange(variable.sizes[time]))})
    variable = variable.sel({dim: np.atleast_1d(x) for dim, x in coords.items() if dim in variable.dims})
    along, steps = variable[by_row].dims[0], variable[by_row].to_numpy()
    others = [dim for dim in variable.dims if dim not in (along, "chain", "draw")]
    values = variable.transpose(*others, along, ...).to_numpy()
    labels = [variable[dim].to_numpy() for dim in others]
    for place in np.ndindex(values.shape[: len(others)]):
        entry = ", ".join(str(names[k]) for names, k in zip(labels, place, strict=True))
        yield _Series(str(variable.name), entry, steps, values[place].reshape(len(steps), -1))


def _since(series: _Series, step: int) -> _Series:
    kept = series.steps >= step
    return series._replace(steps=series.steps[kept], values=series.values[kept])


def _followed(data: _Series, paths: Sequence[_Series]) -> str:
    """Return the title of the path that the data lie nearest, or their own if their mean is nearer."""
    present = np.isfinite(data.values[:, 0])
    values, steps = data.values[present, 0], data.steps[present]
    errors = {data.title: float(values.var()) if len(values) else 0.0}
    for path in paths:
        if len(values) and path.entry == data.entry and np.isin(steps, path.steps).all():
            medians = np.median(path.values, axis=1)[np.searchsorted(path.steps, steps)]
            errors[path.title] = float(np.mean((values - medians) ** 2))
    return min(errors, key=errors.__getitem__)


def _places(labels: NDArray[Any]) -> NDArray[Any]:
    """Return where each step goes along the axis: at its label, if that is a number or a date."""
    return labels if labels.dtype.kind in "iufM" else np.arange(len(labels))


def _continued(
    labels: NDArray[Any], dates: xr.DataArray | None, first: int, last: int, time: str
) -> tuple[NDArray[Any], str]:
    """Return where the steps up to ``last`` go along the axis, and its name."""
    count = max(last + 1, len(labels))
    if dates is not None and dates.dtype.kind == "M" and (labels.dtype.kind == "M" or not len(labels)):
        places = np.full(count, np.datetime64("NaT", "us"))
        places[: len(labels)] = labels
        places[first : first + len(dates)] = dates.to_numpy()[: count - first]
        return places, time
    if labels.dtype.kind in "iuf" and len(labels) > 1 and np.allclose(np.diff(labels), labels[1] - labels[0]):
        return labels[0] + (labels[1] - labels[0]) * np.arange(count), time
    return np.arange(count), "step"


# Drawing


def _panels(titles: Sequence[str], wanted: int) -> tuple[Figure, dict[str, Axes]]:
    size = 9, 0.9 + len(titles) * (2.8 if len(titles) == 1 else 1.8)
    figure, axes = plt.subplots(len(titles), sharex=True, squeeze=False, figsize=size, layout="constrained")
    for ax, title in zip(axes[:, 0], titles, strict=True):
        ax.set_title(title, loc="left", fontsize="medium")
    if wanted > len(titles):
        figure.suptitle(f"{len(titles)} of {wanted} series. Choose others with var_names= and coords=.")
    return figure, dict(zip(titles, axes[:, 0], strict=True))


def _draw_band(
    ax: Axes, places: NDArray[Any], series: _Series, bands: Mapping[float, float], color: str, label: str
) -> None:
    """Draw the median and central intervals at each step. A lone step gets bars."""
    steps, firsts = np.unique(series.steps, return_index=True)
    levels = [0.5, *((1 + side * band) / 2 for band in bands for side in (-1, 1))]
    if len(steps) == len(series.steps):
        median, *bounds = np.quantile(series.values[firsts].astype(float), levels, axis=1)
    else:
        pooled = [series.values[series.steps == step].astype(float) for step in steps]
        median, *bounds = np.transpose([np.quantile(values, levels) for values in pooled])
    ax.plot(places[firsts], median, "-" if len(steps) > 1 else "o", color=color, label=label, zorder=2.5)
    for (band, alpha), low, high in zip(bands.items(), bounds[::2], bounds[1::2], strict=True):
        style: dict[str, Any] = {"color": color, "alpha": alpha, "label": f"{label}, {band:.0%}"}
        if len(steps) > 1:
            ax.fill_between(places[firsts], low, high, linewidth=0, **style)
        else:
            ax.vlines(places[firsts], low, high, linewidth=8, **style)


def _draw_data(ax: Axes, places: NDArray[Any], series: _Series) -> None:
    size = 4 if len(places) < 600 else 2
    ax.plot(
        places,
        series.values[:, 0],
        ".",
        color="0.15",
        markersize=size,
        label="observed",
    )


def _finished(figure: Figure, axis: str, places: NDArray[Any]) -> Figure:
    bottom = figure.axes[-1]
    bottom.set_xlabel(literal(axis))
    if places.dtype.kind == "M":
        bottom.xaxis.set_major_formatter(mdates.ConciseDateFormatter(bottom.xaxis.get_major_locator()))
    elif places.dtype.kind in "iu":
        bottom.xaxis.set_major_locator(MaxNLocator(integer=True, steps=[1, 2, 5, 10]))
    entries = {
        label: handle
        for ax in figure.axes
        for handle, label in zip(*ax.get_legend_handles_labels(), strict=True)
    }
    figure.legend(
        entries.values(),
        entries.keys(),
        loc="outside lower center",
        ncols=min(len(entries), 5),
        frameon=False,
    )
    return figure

"""What :meth:`ParticleFilter.forecast` does: it reads the user's values, and dates and labels the draws."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import reduce
from itertools import product
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from driftbayes.inference import errors, numerics, smc, state_space

from .arguments import check_count, out_of_range
from .calendars import following
from .coordinates import as_dates, coordinate
from .results import draws_dataset

type Future = Sequence[state_space.StepData]


def forecast(
    sampler: smc.Sampler[Any], states: Sequence[Any], steps: int, draws: int, data: Mapping[str, Any]
) -> xr.DataTree:
    """Draw the ``steps`` that follow the last of the ``states``, given ``data`` for them."""
    check_count("steps", steps)
    check_count("draws", draws)
    space, times = sampler.space, range(states[-1].steps, states[-1].steps + steps)
    dates = _calendar_dates(space, times)
    data, misdated = _in_time_order(space, data, times, dates)
    future = [_parse(space, x, now) for x, now in zip(space.feeds.split(data, steps), times, strict=True)]
    _fill_copies(space, states[-1].recent, times, future)
    try:
        values, trouble = smc.forecast(sampler, states, future, draws)
    except IndexError as error:
        raise out_of_range(space, error) from error
    if trouble:
        warnings.warn(trouble, errors.CollapseWarning, stacklevel=3)
    dates = _after_gaps(space, times, future, dates)
    if dates is not None and any(len(x) != steps or not _naive(x).equals(_naive(dates)) for x in misdated):
        warnings.warn(
            f"The values that were given are dated from {misdated[0][0]} to {misdated[0][-1]}, and the "
            f"model's calendar goes on from {dates[0]} to {dates[-1]}. They were taken in order, one for "
            "each step, and the forecast has no dates.",
            stacklevel=3,
        )
        dates = None
    return _tree(space, values, times, future, dates)


# The user's values


def _in_time_order(
    space: state_space.StateSpace, data: Mapping[str, Any], times: range, dates: pd.DatetimeIndex | None
) -> tuple[dict[str, Any], list[pd.DatetimeIndex]]:
    """Put labelled values in the order of the steps. Also return dates that are only partly the steps'."""
    ordered, misdated = dict(data), []
    for key, value in data.items():
        feed = space.feeds.by_name.get(space.feeds.aliases.get(key, key))
        is_labelled = isinstance(value, pd.Series | pd.DataFrame | xr.DataArray)
        if feed is None or feed.index or not is_labelled or value.ndim != feed.values.ndim:
            continue
        if isinstance(value, xr.DataArray):
            others = [dim for dim in value.dims if dim not in dict(feed.axes)]
            dim = space.time_dim if space.time_dim in others else others[0]
            value = value.transpose(dim, ...)
            index = value.indexes.get(dim, pd.RangeIndex(len(value)))
        else:
            index = value.index
        rows, given = np.arange(len(index)), as_dates(index)
        if given is None:
            is_named = index.is_unique and not index.equals(pd.RangeIndex(len(index)))
            wanted = index.get_indexer(_labels(space, times)) if is_named else rows
            rows = wanted if (wanted >= 0).all() else rows
        elif dates is not None and given.is_unique and _naive(dates).isin(_naive(given)).all():
            rows = _naive(given).get_indexer(_naive(dates))
        else:
            rows = given.argsort(kind="stable")
            if dates is not None and _naive(dates).isin(_naive(given)).any():
                misdated.append(given[rows])
        ordered[key] = value[rows] if isinstance(value, xr.DataArray) else value.iloc[rows]
    return ordered, misdated


def _labels(space: state_space.StateSpace, times: range) -> pd.Index:
    """Return the steps' numbers, as the model counts them if it counts in whole numbers, such as years."""
    own = space.coords.get(space.time_dim)
    if own is None or own.dtype.kind != "i" or len(own) < 2 or len(set(np.diff(own))) > 1:
        return pd.Index(times)
    return pd.Index(own[0] + (own[1] - own[0]) * np.array(times))


def _naive(dates: pd.DatetimeIndex) -> pd.DatetimeIndex:
    """Zoned times are compared in UTC, which is how results hold them."""
    return (dates if dates.tz is None else dates.tz_convert(None)).as_unit("us")


def _parse(space: state_space.StateSpace, given: dict[str, Any], step: int) -> state_space.StepData:
    """Check one step's values. An observed variable that is left out is to be drawn."""
    feeds = space.fed_back.feeds
    given = _one_row_each(feeds, given, step) | given
    data = feeds.parse(given, step)
    feeds.check_unambiguous(given)
    for name, source in feeds.slices:
        if name in data and source in feeds.observed:
            if np.any(np.abs(data[name] - data[source]) > 0):
                raise ValueError(
                    f"{name!r} is a slice of {source!r}, but their values for step {step} differ."
                )
            data[name] = data[source] = np.where(np.isnan(data[name]), data[source], data[name])
    for echo in space.echoes:
        if echo.name not in space.stage(step).predictions and state_space.has_gap([echo], data):
            raise ValueError(
                f"Step {step} needs a value for {echo.source!r}: the model has no distribution for it yet."
            )
    for name in space.stage(step).predictions:
        missing = np.atleast_1d(np.isnan(data[name]))
        is_ragged = (missing.any(axis=-1) & ~missing.all(axis=-1)).any()
        if is_ragged and not state_space.can_complete(space.stage(step), name):
            raise ValueError(
                f"A row of {name!r} is partly given at step {step}. Of multivariate distributions, only an "
                "MvNormal's other entries can be drawn. Give the whole row or none of it."
            )
    return data


def _fill_copies(space: state_space.StateSpace, recent: Future, times: range, future: Future) -> None:
    """Complete the covariates that are copies of observations, as far as those are known and not drawn."""
    known = dict(zip(range(times.start - len(recent), times.stop), [*recent, *future], strict=True))
    for echo in space.echoes:
        # The model's own data can stand in for older steps, if they are what the filter has taken.
        checks = [
            np.array_equal(data.get(echo.name, 0), space.feeds.own(step).get(echo.name, 0), equal_nan=True)
            for step, data in known.items()
            if step < min(times.start, space.steps)
        ]
        own = range(space.steps if all(checks) and (checks or not recent) else 0)
        for (name, shift), now in product(echo.copies.items(), times):
            then = now - shift
            if name not in known[now]:
                continue
            values = [known[now][name], known.get(then, {}).get(echo.name, np.nan)]
            if then < times.start and now in own:
                values.append(space.feeds.own(now)[name])
            if then < times.start and then in own:
                values.append(space.feeds.own(then).get(echo.name, np.nan))
            known[now][name] = reduce(lambda first, other: np.where(np.isnan(first), other, first), values)
            if then < times.start and np.isnan(known[now][name]).any():
                raise ValueError(
                    f"Step {now} needs a value for {name!r}: the filter does not hold {echo.name!r} at "
                    f"step {then}. Give NaN for the steps at which it is a forecast."
                )


def _one_row_each(feeds: state_space.Feeds, given: Mapping[str, Any], step: int) -> dict[str, Any]:
    """Return a missing row for each variable whose rows need no data, as on a hold-out, if none is given."""
    rows: dict[str, Any] = {}
    named = {feeds.aliases.get(key, key) for key in given}
    for index in feeds.by_name.values():
        members = {name for name, feed in feeds.by_name.items() if feed.index == index.name != name}
        is_free = members <= feeds.observed - named and index.name not in {*named, *dict(feeds.fixed_rows)}
        if is_free and step >= index.first_step:
            rows |= {name: np.full((1, *feeds.by_name[name].values.shape[1:]), np.nan) for name in members}
    return rows


# Dates


def _own_dates(space: state_space.StateSpace) -> pd.DatetimeIndex | None:
    return as_dates(space.coords[space.time_dim]) if space.time_dim in space.coords else None


def _calendar_dates(space: state_space.StateSpace, times: range) -> pd.DatetimeIndex | None:
    if (own := _own_dates(space)) is None:
        return None
    if times.stop <= len(own):
        return own[times.start : times.stop]
    later = following(own, times.stop - len(own))
    return None if later is None else own.append(later)[times.start : times.stop]


def _after_gaps(
    space: state_space.StateSpace, times: range, future: Future, dates: pd.DatetimeIndex | None
) -> pd.DatetimeIndex | None:
    """Return the calendar's ``dates``, unless the model is told the time between steps and that differs."""
    own = _own_dates(space)
    if own is None or len(own) < 2 or times.stop <= len(own) or not (found := _gaps(space, own)):
        return dates
    name, unit = found
    given = np.array([data.get(name, 0.0) for data in future], dtype=float)
    if dates is not None:
        before = _calendar_dates(space, range(max(times.start - 1, 0), times.stop))
        gaps = np.diff(_clock(dates if before is None else before)) / unit
        if np.allclose(gaps, given[len(given) - len(gaps) :]):
            return dates
    if times.start != len(own):  # the gaps of the steps between are not kept
        return None
    later = own[-1].tz_localize(None) + pd.to_timedelta(np.round(unit * given.cumsum(), 6), unit="s")
    return later.tz_localize(own.tz, nonexistent="shift_forward", ambiguous=np.ones(len(later), bool))


def _clock(dates: pd.DatetimeIndex) -> numerics.Array:
    """Return seconds since the first date, by the local clock."""
    local = dates.tz_localize(None)
    return (local - local[0]).total_seconds().to_numpy()


def _gaps(space: state_space.StateSpace, own: pd.DatetimeIndex) -> tuple[str, float] | None:
    """Find data that are the times between the model's dates, and return their name and unit in seconds."""
    gaps = np.diff(_clock(own))
    for name, feed in space.feeds.by_name.items():
        if name in space.fed_back.feeds.observed or feed.index or feed.values.ndim > 1 or feed.first_step > 1:
            continue
        values = feed.values[-len(gaps) :]
        # Between even dates any constant would fit, so it must also be shaped or named like a gap.
        is_telling = np.ptp(gaps) > 0 or feed.first_step == 1 or name == "dt"
        if is_telling and (values > 0).all() and np.allclose(gaps / values, gaps[0] / values[0], rtol=1e-6):
            return name, gaps[0] / values[0]
    return None


# The result


def _tree(
    space: state_space.StateSpace,
    values: Mapping[str, numerics.Array],
    times: range,
    future: Future,
    dates: pd.DatetimeIndex | None,
) -> xr.DataTree:
    variables, coords = dict(space.variables), dict[str, Any]()
    for name in sorted(values.keys() & space.feeds.by_name.keys()):
        dims, axis = list(variables[name].dims), variables[name].time_axis or 0
        if index := space.feeds.by_name[name].index:
            coords[f"{name}_step"] = dims[axis], np.repeat(times, [len(data[index]) for data in future])
        else:  # even one that starts late has an entry for each step of a forecast
            dims[axis] = space.time_dim
            variables[name] = replace(variables[name], dims=tuple(dims))
    dataset = draws_dataset(replace(space, variables=variables), [values], pd.Index(times))
    if dates is not None and space.time_dim in dataset.dims:
        # Where the dimension itself is called "date", dates take the place of step numbers.
        coords["date"] = coordinate(space.time_dim, dates)
    tree = xr.DataTree.from_dict({"predictions": dataset.assign_coords(coords)})
    tree.attrs = {"inference_library": "driftbayes", "time_dim": space.time_dim, "first_step": times.start}
    return tree
